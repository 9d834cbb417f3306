"""Estimates the share of a decoded token's attention that each key gets, from the index.

What is noted must stay in a core's cache until it is used, so a key takes a byte for each head: its weight against the
best of its block. The threads take the vectors of blocks in turn, and `sampling` gives each the same ones again.
"""

from collections.abc import Sequence
from functools import reduce
from operator import add, or_
from typing import Any

from experts.kernels.block_scores import by_keys, rough_exp2, store_factors
from experts.kernels.heads import NO_SCORE, job_at, query_at
from experts.kernels.jobs import BLOCK_CELLS, NOTE_BYTES
from experts.kernels.judging import UNJUDGED, has_judged, judge
from experts.kernels.key_index import vector_at
from experts.kernels.simd.ops import LANES, VECTOR, exp2, load, maximum, reduce_each, store
from experts.kernels.simd.tracing import jit, traced
from experts.kernels.simd.values import F32, I32, Value, where
from experts.kernels.tasks import Step, share, split

# A byte is the low half of a float's exponent and the top of its mantissa, for weights from 2**-15 to 1.
_LEAST_POWER, _BYTE_SHIFT, _HIGH_EXPONENT = -15, 19, 112 << 23


@jit
def worth_at(job: Any, token: int) -> int:
    return job.worth + 4 * job.blocks * token


@jit
def note_at(job: Any, token: int, first_block: int, head: int) -> int:
    """A vector of the blocks' best scores, and then their keys' bytes, four keys to a vector."""
    return job.notes + NOTE_BYTES * ((token * job.blocks + first_block) * job.heads + head * LANES)


@jit
def heads_bytes(job: Any) -> int:
    return VECTOR * ((job.heads + LANES - 1) // LANES)


@jit
def summary_at(job: Any, token: int, first_block: int) -> int:
    """By head: the best score in that vector of blocks. After `heads_bytes`: the sum of weights against it."""
    return job.partial_sums + 2 * heads_bytes(job) * ((token * job.blocks + first_block) // LANES)


@jit
def turns(job: Any, thread: int, threads: int) -> int:
    return (job.blocks // LANES + threads - 1 - thread) // threads


def weights_of(word: Value) -> list[Value]:
    return [((word >> 8 * i & 0xFF) << _BYTE_SHIFT | _HIGH_EXPONENT).view(F32) for i in range(4)]


@traced
def _note(note: Value, summary: Value, stride: Value, scores: Value, worth: Value) -> None:
    def four(first: int) -> Sequence[Value]:
        return [load(scores + VECTOR * key) for key in range(first, first + 4)]

    fours, totals = range(0, BLOCK_CELLS, 4), []
    best = reduce(maximum, (reduce(maximum, four(first)) for first in fours))
    for first in fours:
        weights = [rough_exp2(score - best, _LEAST_POWER) for score in four(first)]
        parts = ((weight.view(I32) >> _BYTE_SHIFT & 0xFF) << 8 * i for i, weight in enumerate(weights))
        store(note + VECTOR * (1 + first // 4), reduce(or_, parts))
        totals.append(reduce(add, weights))
    store(note, best := where(load(worth) < UNJUDGED, best, NO_SCORE))
    store(summary, top := reduce_each([best], maximum)[0])
    store(summary + stride, reduce_each([where(best > NO_SCORE, reduce(add, totals) * exp2(best - top), 0)])[0])


def judging(key_size: int) -> Step:
    def judge_tokens(_: int, thread: int, threads: int, address: int) -> None:
        job = job_at(address)
        for index in share(job.slices * job.tokens, thread, threads):
            part, token = split(index, job.tokens)
            judge(job, part, token, token, worth_at(job, index), job.private + thread * job.private_stride)
            for head in range(job.heads):
                factors = job.factors + 8 * key_size * (index * job.heads + head)
                store_factors(factors, query_at(job, part, token, head), job.scale, key_size)

    return judge_tokens


def scoring(key_size: int, queries: int) -> Step:
    """`queries` divides the group."""
    score, stride = by_keys(key_size, queries), VECTOR * BLOCK_CELLS

    @jit
    def score_group(job: Any, token: int, first_block: int, kv_head: int, ahead: int, private: int) -> None:
        group, worth = job.heads // job.kv_heads, worth_at(job, token) + 4 * first_block
        vector, weights = vector_at(job, key_size, kv_head, first_block), private + stride * queries
        for tile in range(0, group, queries):
            first = kv_head * group + tile
            factors = job.factors + 8 * key_size * (token * job.heads + first)
            score(private, stride, vector, factors, weights, ahead - vector)
            for i in range(queries):
                summary = summary_at(job, token, first_block) + 4 * (first + i)
                _note(
                    note_at(job, token, first_block, first + i), summary, heads_bytes(job), private + stride * i, worth
                )

    def score_all(_: int, thread: int, threads: int, address: int) -> None:
        job = job_at(address)
        for turn in range(turns(job, thread, threads)):
            first_block = (turn * threads + thread) * LANES
            for kv_head in range(job.kv_heads):
                next_turn, next_head = split(kv_head + 1, job.kv_heads)
                ahead = vector_at(job, key_size, next_head, first_block + next_turn * threads * LANES)
                for token in range(job.slices * job.tokens):
                    if has_judged(worth_at(job, token) + 4 * first_block):
                        score_group(job, token, first_block, kv_head, ahead, job.private + thread * job.private_stride)

    return score_all
