"""The arithmetic of attention over a prompt. Each lane holds one query, so a softmax never crosses lanes.

Both products are made in 16-bit integers, two to a lane, which is twice as fast as in floats. Queries and keys are
scaled to one length, and a tile's weights to one sum. That rules out overflow, and rounds about as finely as the
half-precision cache does.
"""

from collections.abc import Callable, Sequence
from functools import reduce

from experts.kernels.elements import widened
from experts.kernels.heads import capped
from experts.kernels.jobs import PREFILL_KEYS
from experts.kernels.simd.isa import add_pair_dot, pair_dot_total, zero_pair_dot
from experts.kernels.simd.ops import (
    LANES,
    LOG2_E,
    TARGET,
    VECTOR,
    exp2,
    filled,
    fma,
    high_half,
    load,
    load_columns,
    load_scalar,
    low_half,
    maximum,
    reduce_each,
    rounded,
    square_root,
    store,
    zero_vector,
)
from experts.kernels.simd.tracing import jit, traced
from experts.kernels.simd.values import F32, I16, I32, I64, Value, where

_VECTORS = TARGET.query_vectors
# A table has a line for each key or dimension, or for each pair of them, with some queries along the line.
LINE_QUERIES, LINE = LANES * _VECTORS, VECTOR * _VECTORS
TILE_LINES = 4
# A little under 2**15, to leave room for rounding.
_FULL_SCALE = 32000
Line = Sequence[Value]
Tile = Sequence[Line]

zero_line = traced(lambda: [filled(0)] * _VECTORS)
load_line = traced(lambda at: [load(at + VECTOR * i) for i in range(_VECTORS)])


@traced
def store_line(at: Value, line: Line) -> None:
    for i, vector in enumerate(line):
        store(at + VECTOR * i, vector)


@traced
def to_full_scale(size: Value) -> Value:
    return where(size > 1e-30, _FULL_SCALE / size, 0)


def _pair(low: Value, high: Value) -> Value:
    return rounded(low).to(I32) & 0xFFFF | rounded(high).to(I32) << 16


def _addresses(table: Value) -> list[Value]:
    return [load_scalar(table + 8 * lane, I64) for lane in range(LANES)]


def _query_columns(sources: Value, offset: Value) -> list[Value]:
    return [column.view(F32) for column in load_columns(_addresses(sources), offset)]


@traced
def _add_query_squares(total: Value, sources: Value, offset: Value) -> Value:
    return reduce(lambda total, column: fma(column, column, total), _query_columns(sources, offset), total)


@traced
def _start_queries(scales: Value, squares: Value, scale: Value) -> Value:
    store(scales, square_root(squares) * (scale * (LOG2_E / _FULL_SCALE)))
    return to_full_scale(square_root(squares))


@traced
def _store_query_pairs(lines: Value, sources: Value, offset: Value, factor: Value) -> None:
    a, b, c, d = (column * factor for column in _query_columns(sources, offset))
    store(lines, _pair(a, b))
    store(lines + LINE, _pair(c, d))


@jit
def encode_queries(lines: int, scales: int, sources: int, size: int, scale: float) -> None:
    """One vector of queries, whose addresses are listed at `sources`."""
    squares = zero_vector()
    for d in range(0, size, 4):
        squares = _add_query_squares(squares, sources, 4 * d)
    factor = _start_queries(scales, squares, scale)
    for d in range(0, size, 4):
        _store_query_pairs(lines + LINE * d // 2, sources, 4 * d, factor)


def _row(type_name: str, size: int, row: Value) -> list[Value]:
    return [widened(type_name, row, column) for column in range(0, size, LANES)]


def key_encoder(type_name: str, size: int) -> Callable[..., None]:
    @traced
    def encode_key(target: Value, scale: Value, row: Value) -> None:
        parts = _row(type_name, size, row)
        length = square_root(reduce_each([reduce(lambda total, part: fma(part, part, total), parts, filled(0))])[0])
        store(scale, length * (1 / _FULL_SCALE))
        for i, part in enumerate(parts):
            store(target + 2 * LANES * i, rounded(part * to_full_scale(length)).to(I32).to(I16))

    return encode_key


def value_encoders(type_name: str, size: int) -> tuple[Callable[..., Value], Callable[..., None]]:
    """The values of a tile share a scale: the first function finds their largest, the second pairs two rows."""

    @traced
    def encode_values(target: Value, first: Value, second: Value, factor: Value) -> None:
        for i, (low, high) in enumerate(zip(_row(type_name, size, first), _row(type_name, size, second), strict=True)):
            store(target + VECTOR * i, _pair(low * factor, high * factor))

    return traced(lambda top, row: maximum(reduce(maximum, map(abs, _row(type_name, size, row))), top)), encode_values


largest_lane = traced(lambda vector: reduce_each([vector], maximum))


def tile_product(line_stride: int, depth_stride: int, depth: int) -> Callable[..., Tile]:
    """tile[i] = sum over k of pairs[i, k] . lines[k]"""
    start = traced(lambda: [[zero_pair_dot()] * _VECTORS] * TILE_LINES)
    finish = traced(lambda tile: [[pair_dot_total(total).to(F32) for total in line] for line in tile])

    @traced
    def add(tile: Tile, pairs: Value, lines: Value) -> Tile:
        for k in range(4):
            line = load_line(lines + LINE * k)
            factors = (load_scalar(pairs + line_stride * i + depth_stride * k, I32) for i in range(TILE_LINES))
            tile = [
                [add_pair_dot(total, vector, factor.splat(LANES)) for total, vector in zip(sums, line, strict=True)]
                for factor, sums in zip(factors, tile, strict=True)
            ]
        return tile

    @jit
    def product(pairs: int, lines: int) -> Tile:
        tile = start()
        for k in range(0, depth, 4):
            tile = add(tile, pairs + depth_stride * k, lines + LINE * k)
        return finish(tile)

    return product


@traced
def store_scores(at: Value, tile: Tile, key_scales: Value, query_scales: Value) -> None:
    scales = load_line(query_scales)
    for i, line in enumerate(tile):
        key_scale = load_scalar(key_scales + 4 * i)
        store_line(at + LINE * i, [dot * key_scale * scale for dot, scale in zip(line, scales, strict=True)])


@traced
def add_values(at: Value, tile: Tile, fading: Line, gain: Line) -> None:
    for i, line in enumerate(tile):
        terms = zip(line, gain, load_line(at + LINE * i), fading, strict=True)
        store_line(at + LINE * i, [fma(new, factor, old * fade) for new, factor, old, fade in terms])


@traced
def add_mask(scores: Value, masks: Value, offset: Value) -> None:
    """For a vector of queries and eight keys."""
    columns = load_columns(_addresses(masks), offset)
    for key, bias in enumerate(half(pairs) for pairs in columns for half in (low_half, high_half)):
        store(scores + LINE * key, fma(bias, LOG2_E, load(scores + LINE * key)))


cap_line = traced(lambda at, softcap: store_line(at, [capped(vector, softcap) for vector in load_line(at)]))
_raise_to = traced(lambda largest, at: [maximum(*pair) for pair in zip(load_line(at), largest, strict=True)])
_factors = traced(lambda sums: [to_full_scale(total) for total in sums])


@traced
def _exponentiate(at: Value, largest: Line, sums: Line) -> Line:
    weights = [exp2(score - top) for score, top in zip(load_line(at), largest, strict=True)]
    store_line(at, weights)
    return [total + weight for total, weight in zip(sums, weights, strict=True)]


@traced
def _pair_weights(target: Value, source: Value, factors: Line) -> None:
    terms = zip(load_line(source), load_line(source + LINE), factors, strict=True)
    store_line(target, [_pair(low * factor, high * factor) for low, high, factor in terms])


@traced
def _update(largest_at: Value, totals_at: Value, largest: Line, sums: Line, largest_value: Value) -> Tile:
    fading = [exp2(old - new) for old, new in zip(load_line(largest_at), largest, strict=True)]
    store_line(largest_at, largest)
    store_line(totals_at, [fma(*terms) for terms in zip(load_line(totals_at), fading, sums, strict=True)])
    return [fading, [total * largest_value * _FULL_SCALE**-2 for total in sums]]


@jit
def softmax(scores: int, largest_at: int, totals_at: int, largest_value: Value) -> Tile:
    """Turns a tile's scores into pairs of weights. Returns the factors for the values so far, and for the tile's."""
    largest, sums = load_line(largest_at), zero_line()
    for key in range(PREFILL_KEYS):
        largest = _raise_to(largest, scores + LINE * key)
    for key in range(PREFILL_KEYS):
        sums = _exponentiate(scores + LINE * key, largest, sums)
    factors = _factors(sums)
    for pair in range(PREFILL_KEYS // 2):
        _pair_weights(scores + LINE * pair, scores + 2 * LINE * pair, factors)
    return _update(largest_at, totals_at, largest, sums, largest_value)


@traced
def write_outputs(lines: Value, targets: Value, totals: Value, offset: Value) -> None:
    """For four queries and a vector of dimensions."""
    for i, column in enumerate(load_columns([lines + LINE * lane for lane in range(LANES)], 0)):
        total = load_scalar(totals + 4 * i)
        store(load_scalar(targets + 8 * i, I64) + offset, column.view(F32) * where(total > 0, 1 / total, 0))
