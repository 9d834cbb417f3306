"""The arithmetic of attention for one token: a block of keys against the query heads that share them."""

from collections.abc import Callable, Sequence
from typing import Any

from experts.kernels.elements import prefetch_row, row_bytes, widened
from experts.kernels.heads import NO_SCORE, HeadShape, capped
from experts.kernels.jobs import DECODE_CHUNK, DECODE_ROW_PADDING
from experts.kernels.simd.ops import (
    LANES,
    VECTOR,
    concatenate,
    exp2,
    filled,
    fma,
    keep_order,
    lanes_of,
    load,
    load_scalar,
    maximum,
    reduce_each,
    store,
    zero_vector,
)
from experts.kernels.simd.tracing import floats, jit, traced
from experts.kernels.simd.values import I32, I64, Operand, Value

BLOCK = 16  # keys
SCORES_STRIDE = 4 * (DECODE_CHUNK + DECODE_ROW_PADDING)
_SUMS = 8 if LANES == 8 else 16  # registers for sums: AVX2 has half as many
# Rows of a cache: where the head starts, the stride from cell to cell, and where the cells are listed.
Rows = Sequence[Value]

_cap_vector = traced(lambda at, softcap: store(at, capped(load(at), softcap)))
_no_scores = traced(lambda: filled(NO_SCORE))
_largest_lane = traced(lambda vector: reduce_each([vector], maximum))
_first_lane = traced(lambda vector: vector[0])
_sum_of_lanes = traced(lambda vector: reduce_each([vector])[0])


@traced
def _add_bias(at: Value, bias: Value, largest: Value) -> Value:
    store(at, scores := load(at) + load(bias))
    return maximum(scores, largest)


@traced
def _exponentiate(at: Value, largest: Value, total: Value) -> Value:
    store(at, weights := exp2(load(at) - largest))
    return total + weights


@jit
def softmax(job: Any, scores: int, biases: int, keys: int, statistics: int) -> None:
    """Leaves weights that are not yet divided by their sum, and notes the largest score and that sum."""
    largest, total = _no_scores(), zero_vector()
    for at in range(0, 4 * keys, VECTOR):
        if job.softcap:
            _cap_vector(scores + at, job.softcap)
        largest = _add_bias(scores + at, biases + at, largest)
    largest = _largest_lane(largest)
    for at in range(0, 4 * keys, VECTOR):
        total = _exponentiate(scores + at, largest, total)
    floats(statistics)[0], floats(statistics)[1] = _first_lane(largest), _sum_of_lanes(total)


def _row(rows: Rows, index: Operand) -> Value:
    head, stride, cells = rows
    return head + load_scalar(cells + 4 * index, I32).to(I64) * stride


def block_scorer(shape: HeadShape, queries: int) -> Callable[..., None]:
    """scores[query, key] = query . key, for a few queries and a block of keys"""
    keys = _SUMS // queries

    @traced
    def score(scores: Value, scaled: Value, cache: Rows, ahead: Rows, first: Value) -> None:
        rows, sums = [_row(cache, first + key) for key in range(keys)], [filled(0)] * _SUMS
        for key in range(keys):
            prefetch_row(shape.key_type, _row(ahead, first + key), shape.key_size)
        for column in range(0, shape.key_size, LANES):
            vectors = [load(scaled + 4 * (query * shape.key_size + column)) for query in range(queries)]
            for key, row in enumerate(rows):
                part = widened(shape.key_type, row, column)
                sums[key::keys] = [fma(part, *pair) for pair in zip(vectors, sums[key::keys], strict=True)]
        totals = concatenate([reduce_each(sums[i : i + LANES]) for i in range(0, _SUMS, LANES)])
        for query in range(queries):
            store(scores + SCORES_STRIDE * query, lanes_of(totals, query * keys, keys))

    @jit
    def score_block(scores: int, scaled: int, cache: Rows, ahead: Rows) -> None:
        for key in range(0, BLOCK, keys):
            score(scores + 4 * key, scaled, cache, ahead, key)

    return score_block


def block_weigher(shape: HeadShape, queries: int) -> Callable[..., None]:
    """partial[query] += weights[query, key] * value[key], for a few queries and a block of keys"""
    value_size, partial_stride = shape.value_size, 4 * (shape.value_size + DECODE_ROW_PADDING)
    vectors = max(n for n in range(1, _SUMS // queries + 1) if value_size % (n * LANES) == 0)

    @traced
    def weigh(partials: Value, weights: Value, cache: Rows, ahead: Rows, column: Value) -> None:
        places = [
            [partials + partial_stride * q + 4 * column + VECTOR * v for v in range(vectors)] for q in range(queries)
        ]
        sums = [[load(at) for at in row] for row in places]
        for key in range(BLOCK):
            row = _row(cache, key)
            prefetch_row(
                shape.value_type, _row(ahead, key) + (row_bytes(shape.value_type, 32) * column >> 5), vectors * LANES
            )
            keep_order()
            parts = [widened(shape.value_type, row, column + LANES * v) for v in range(vectors)]
            for query in range(queries):
                weight = load_scalar(weights + SCORES_STRIDE * query + 4 * key)
                sums[query] = [fma(weight, *pair) for pair in zip(parts, sums[query], strict=True)]
        for ats, totals in zip(places, sums, strict=True):
            for at, total in zip(ats, totals, strict=True):
                store(at, total)

    @jit
    def weigh_block(partials: int, weights: int, cache: Rows, ahead: Rows) -> None:
        for column in range(0, value_size, vectors * LANES):
            weigh(partials, weights, cache, ahead, column)

    return weigh_block
