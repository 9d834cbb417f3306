"""What every type of weights provides, so that one set of loops serves them all.

encode(source, columns, target, slab_stride)
    Turns one row of float inputs into the form that `multiply` reads, a slab every `slab_stride` bytes.
multiply(weights, stride, rows, columns, sources, count, slab_stride, tile, panel, ahead)
    Fills `tile[token, row]` for up to TILE_ROWS rows of weights and the `count` encoded inputs whose addresses
    are listed at `sources`. `panel` is room to work in. The weights at `ahead` will be needed next.
"""

from experts.kernels.simd.ops import TARGET, VECTOR, clear_vector
from experts.kernels.simd.tracing import jit

ENCODE_SIGNATURE = f"void({', '.join(['int64'] * 4)})"
MULTIPLY_SIGNATURE = f"void({', '.join(['int64'] * 10)})"
VECTORS, TILE_ROWS = TARGET.tile_vectors, TARGET.tile_rows
TILE_BYTES = 4 * TILE_ROWS  # for each token


@jit
def clear_tile(tile: int, tokens: int) -> None:
    for at in range(tile, tile + tokens * TILE_BYTES, VECTOR):
        clear_vector(at)
