"""Guesses, from the index, the scores of a few queries in a vector of blocks: one for each block, or for each key.

They are called with where the scores go and their stride, the index's vector, and the queries from `store_factors`.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_

from experts.kernels.jobs import BLOCK_CELLS
from experts.kernels.key_index import WIDTHS, WORD_DIMENSIONS
from experts.kernels.simd.isa import ByteDot
from experts.kernels.simd.ops import (
    LOG2_E,
    ROUNDER,
    VECTOR,
    filled,
    fma,
    load,
    load_scalar,
    maximum,
    prefetch_far,
    store,
)
from experts.kernels.simd.tracing import jit, traced
from experts.kernels.simd.values import F16, F32, I32, Value, where

# No key lies at a corner of its block's box. This many quarters from the middle ranks blocks better than the bound.
_REACH = 0.8
_SUMS = 8
Pairs = Sequence[Sequence[Value]]


@traced
def _store_factors(target: Value, source: Value, scale: Value, key_size: Value) -> None:
    store(target, scaled := load(source) * scale * LOG2_E)
    store(target + 4 * key_size, abs(scaled))


@jit
def store_factors(target: int, query: int, scale: float, key_size: int) -> None:
    """The query, scaled, and then its absolute values."""
    for at in range(0, 4 * key_size, VECTOR):
        _store_factors(target + at, query + at, scale, key_size)


def rough_exp2(power: Value, least: int) -> Value:
    """Within 6%, since a float's bits are near its log."""
    return fma(maximum(power, least), 2.0**23, 127 * 2.0**23).to(I32).view(F32)


def _bounds(vector: Value, dimension: Value) -> list[Value]:
    return [load(vector + VECTOR * dimension + offset, F16).to(F32) for offset in (0, WIDTHS)]


def by_bounds(key_size: int, queries: int) -> Callable[..., None]:
    """Cheap enough for a prompt, but it misses about one in four of the single keys that stand out."""
    start = traced(lambda: [[filled(0)] * 2] * queries)

    @traced
    def add(sums: Pairs, vector: Value, factors: Value, first: Value) -> Pairs:
        for d in range(4):
            (middle, width), before, sums = _bounds(vector, first + d), sums, []
            for query, (centre, reach) in enumerate(before):
                factor, size = (load_scalar(factors + 4 * ((2 * query + i) * key_size + first + d)) for i in (0, 1))
                sums = [*sums, [fma(middle, factor, centre), fma(width, size, reach)]]
        return sums

    @traced
    def finish(scores: Value, stride: Value, sums: Pairs) -> None:
        for query, (centre, reach) in enumerate(sums):
            store(scores + stride * query, fma(reach, _REACH, centre))

    @jit
    def score(scores: int, stride: int, vector: int, factors: int) -> None:
        sums = start()
        for d in range(0, key_size, 4):
            sums = add(sums, vector, factors, d)
        finish(scores, stride, sums)

    return score


def by_keys(key_size: int, queries: int) -> Callable[..., None]:
    """A key is taken as middle + (quarter - 1.5) * width. Each query times the widths is rounded to bytes."""
    keys, key_stride = _SUMS // queries, VECTOR * key_size // WORD_DIMENSIONS
    start = traced(lambda: [[filled(0)] * 2] * queries)
    no_dots = traced(lambda: [[filled(0, I32)] * keys] * queries)

    def weight_at(weights: Value, query: int, dimension: Value) -> Value:
        return weights + VECTOR * (dimension * queries + query)

    @traced
    def weigh(sums: Pairs, vector: Value, ahead: Value, factors: Value, weights: Value, first: Value) -> Pairs:
        """Each query's score for the lowest quarters, and its largest weight."""
        for d in range(4):
            (middle, width), before, sums = _bounds(vector, first + d), sums, []
            prefetch_far(vector + ahead + VECTOR * (first + d))
            for query, (lowest, largest) in enumerate(before):
                factor = load_scalar(factors + 4 * (2 * query * key_size + first + d))
                store(weight_at(weights, query, first + d), weight := width * factor)
                sums = [*sums, [fma(fma(width, -1.5, middle), factor, lowest), maximum(abs(weight), largest)]]
        return sums

    to_bytes = traced(lambda sums: [where(largest > 1e-20, 127 / largest, 0) for _, largest in sums])

    @traced
    def pack(weights: Value, scales: Sequence[Value], first: Value) -> None:
        """Four dimensions take the place of the first."""
        for query, scale in enumerate(scales):
            parts = (fma(load(weight_at(weights, query, first + d)), scale, ROUNDER).view(I32) & 0xFF for d in range(4))
            store(weight_at(weights, query, first), reduce(or_, (part << 8 * d for d, part in enumerate(parts))))

    @traced
    def add_word(dots: Pairs, words: Value, ahead: Value, weights: Value, first: Value) -> Pairs:
        sums = [[ByteDot(total, 3) for total in row] for row in dots]
        for key in range(keys):
            prefetch_far(words + key_stride * key + ahead)
        for i in range(4):
            for key in range(keys):
                quarters = load(words + key_stride * key, I32) >> 2 * i & 0x03030303
                for query, row in enumerate(sums):
                    row[key].add(quarters, load(weight_at(weights, query, first + 4 * i), I32))
        return [[dot.total() for dot in row] for row in sums]

    @traced
    def finish(scores: Value, stride: Value, sums: Pairs, dots: Pairs) -> None:
        for query, ((lowest, largest), row) in enumerate(zip(sums, dots, strict=True)):
            for key, dot in enumerate(row):
                store(scores + stride * query + VECTOR * key, fma(dot.to(F32), largest * (1 / 127), lowest))

    @jit
    def score(scores: int, stride: int, vector: int, factors: int, weights: int, ahead: int) -> None:
        """`weights` is private memory, and `ahead` the distance to the next vector."""
        sums = start()
        for d in range(0, key_size, 4):
            sums = weigh(sums, vector, ahead, factors, weights, d)
        scales = to_bytes(sums)
        for d in range(0, key_size, 4):
            pack(weights, scales, d)
        for key in range(0, BLOCK_CELLS, keys):
            dots, words = no_dots(), vector + VECTOR * key_size + key_stride * key
            for word in range(key_size // WORD_DIMENSIONS):
                dots = add_word(dots, words + VECTOR * word, ahead, weights, WORD_DIMENSIONS * word)
            finish(scores + VECTOR * key, stride, sums, dots)

    return score
