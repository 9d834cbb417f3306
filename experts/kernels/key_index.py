"""The index of sparse attention: the bounds of each block's keys, and for each key in which quarter of them it lies.

Each lane holds one block, so scoring never crosses lanes. For each vector of blocks and KV head, there come first the
bounds, dimension by dimension: a vector of middles and one of quarters' widths, in half precision. Then come the
keys, each as vectors of words with 16 dimensions: dimension 4 i + j has bits 2 i and 2 i + 1 of byte j.
"""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any

from experts.kernels import masks
from experts.kernels.elements import widened
from experts.kernels.heads import job_at
from experts.kernels.jobs import BLOCK_CELLS, INDEX_BYTES
from experts.kernels.simd.ops import LANES, VECTOR, maximum, minimum, reduce_each, store
from experts.kernels.simd.tracing import int64s, jit, traced
from experts.kernels.simd.values import F16, I16, I32, Value, constant, where
from experts.kernels.tasks import STEP_SIGNATURE, Step, reset_counters

WORD_DIMENSIONS, WIDTHS = 16, 2 * LANES


@jit
def vector_at(job: Any, key_size: int, kv_head: int, first_block: int) -> int:
    return job.key_index + INDEX_BYTES * key_size * (first_block * job.kv_heads + kv_head * LANES)


def _index(key_type: str, key_size: int) -> Step:
    key_stride = VECTOR * key_size // WORD_DIMENSIONS
    parts = range(0, WORD_DIMENSIONS, LANES)

    @traced
    def bound(bounds: Value, rows: Value, stride: Value, column: Value) -> Sequence[Sequence[Value]]:
        """For each part of a word: the lowest key, and what turns a distance from that into quarters."""
        scales = []
        for part in parts:
            keys = [widened(key_type, rows + stride * cell, column + part) for cell in range(BLOCK_CELLS)]
            low, high = reduce(minimum, keys), reduce(maximum, keys)
            for offset, vector in ((0, (low + high) * 0.5), (WIDTHS, (high - low) * 0.25)):
                halves = vector.to(F16).view(I16)
                for lane in range(LANES):
                    store(bounds + VECTOR * (column + part + lane) + offset, halves[lane])
            scales.append([low, where(high - low > 1e-20, 3.999 / (high - low), 0)])
        return scales

    @traced
    def encode(words: Value, rows: Value, stride: Value, column: Value, scales: Sequence[Sequence[Value]]) -> None:
        """One word for each of LANES keys."""

        def word(row: Value) -> Value:
            spread = []
            for part, (low, factor) in zip(parts, scales, strict=True):
                shifts = constant(I32, [d // 4 * 2 + d % 4 * 8 for d in range(part, part + LANES)])
                spread.append(((widened(key_type, row, column + part) - low) * factor).to(I32) << shifts)
            return reduce(or_, spread)

        joined = reduce_each([word(rows + stride * cell) for cell in range(LANES)], or_)
        for cell in range(LANES):
            store(words + key_stride * cell, joined[cell])

    @jit
    def measure(job: Any, kv_head: int, block: int) -> None:
        rows, lane = job.keys + kv_head * job.key_head_stride + block * BLOCK_CELLS * job.key_stride, block % LANES
        vector = vector_at(job, key_size, kv_head, block - lane)
        for column in range(0, key_size, WORD_DIMENSIONS):
            scales = bound(vector + 2 * lane, rows, job.key_stride, column)
            words = vector + VECTOR * (key_size + column // WORD_DIMENSIONS) + 4 * lane
            for cell in range(0, BLOCK_CELLS, LANES):
                encode(words + key_stride * cell, rows + job.key_stride * cell, job.key_stride, column, scales)

    def index(_: int, thread: int, threads: int, address: int) -> None:
        """Measures the blocks that have changed, and prepares the job's tokens, if it has any."""
        job = job_at(address)
        written, measured = int64s(job.written), int64s(job.measured)
        for block in range(job.blocks):
            # The blocks of a vector share cache lines.
            if measured[block] != written[block] and block // LANES % threads == thread:
                for kv_head in range(job.kv_heads):
                    measure(job, kv_head, block)
                measured[block] = written[block]
        reset_counters(job, thread, threads)
        masks.summarise(job, thread, threads)

    return index


def kernels(key_type: str, key_size: str) -> dict[str, tuple[str, Any]]:
    return {"index": (STEP_SIGNATURE, _index(key_type, int(key_size)))}
