"""Chooses the tiles of keys that a prompt reads under sparse attention.

A band is a line of one KV head's queries. A block is worth its mean share of their attention, going by its bounds.
"""

from typing import Any

import numpy as np

from experts.kernels import masks
from experts.kernels.block_scores import by_bounds, rough_exp2, store_factors
from experts.kernels.heads import NO_SCORE, cell_of, job_at, mask_at, mask_value, query_at
from experts.kernels.jobs import BLOCK_CELLS, EXACT_PROMPT_TOKENS, PREFILL_KEYS, SCORED_QUERIES, WORTH_BLOCKS
from experts.kernels.judging import UNJUDGED, has_judged, judge, judge_none
from experts.kernels.key_index import vector_at
from experts.kernels.prefill_tiles import LINE_QUERIES, largest_lane
from experts.kernels.simd.ops import LANES, VECTOR, filled, fma, load, maximum, reduce_each, store, zero_vector
from experts.kernels.simd.tracing import floats, int64s, jit, traced
from experts.kernels.simd.values import Value, where
from experts.kernels.tasks import STEP_SIGNATURE, Step, share, split

# Neighbouring tokens look at much the same, so one in this many speaks for its band.
_TOKEN_STRIDE = 3

_no_scores = traced(lambda: filled(NO_SCORE))
_factor = traced(lambda gain, totals: gain / reduce_each([totals])[0])
_add_share = traced(lambda worth, weights, factor: store(worth, fma(load(weights), factor, load(worth))))


@traced
def _keep_judged(scores: Value, worth: Value, largest: Value) -> Value:
    store(scores, judged := where(load(worth) < UNJUDGED, load(scores), NO_SCORE))
    return maximum(judged, largest)


@traced
def _exponentiate(scores: Value, largest: Value, totals: Value) -> Value:
    store(scores, weights := rough_exp2(load(scores) - largest, -40))
    return totals + weights


@jit
def _bands(job: Any) -> int:
    return (job.tokens * (job.heads // job.kv_heads) + LINE_QUERIES - 1) // LINE_QUERIES


@jit
def _worth_at(job: Any, part: int, kv_head: int, query: int) -> int:
    return job.worth + 4 * job.blocks * ((part * job.kv_heads + kv_head) * _bands(job) + query // LINE_QUERIES)


@jit
def is_worth_reading(job: Any, part: int, kv_head: int, query: int, first_key: int) -> bool:
    """A tile that the band of that query sees in full."""
    worth, total = floats(_worth_at(job, part, kv_head, query)), 0.0
    last_block = cell_of(job, part, first_key + PREFILL_KEYS - 1) // BLOCK_CELLS
    for block in range(cell_of(job, part, first_key) // BLOCK_CELLS, last_block + 1):
        total += worth[block]
        if total >= 1:
            return True
    return False


@jit
def _is_of_one_text(job: Any, part: int, first_token: int, last_token: int) -> bool:
    """Texts that begin alike share cells, but none sees the other's own tokens."""
    first, last = mask_at(job, part, first_token), mask_at(job, part, last_token)
    for tile in range(0, job.columns, PREFILL_KEYS):
        if masks.summary(job, part, tile, first_token, last_token) == masks.VISIBLE | masks.BIASED:
            for at in range(2 * tile, 2 * (tile + PREFILL_KEYS), 2):
                if mask_value(last + at) < mask_value(first + at):
                    return False
    return True


@jit
def _add_shares(worth: int, scores: int, vectors: Any, listed: int, gain: np.float32) -> None:
    """One query's softmax over the blocks that are judged."""
    largest, totals = _no_scores(), zero_vector()
    for i in range(listed):
        largest = _keep_judged(scores + VECTOR * i, worth + 4 * vectors[i], largest)
    largest = largest_lane(largest)
    for i in range(listed):
        totals = _exponentiate(scores + VECTOR * i, largest, totals)
    factor = _factor(gain, totals)
    for i in range(listed):
        _add_share(worth + 4 * vectors[i], scores + VECTOR * i, factor)


def _estimate(key_size: int) -> Step:
    score = by_bounds(key_size, SCORED_QUERIES)

    @jit
    def estimate_band(job: Any, part: int, kv_head: int, first: int, private: int) -> None:
        group, worth, count = job.heads // job.kv_heads, _worth_at(job, part, kv_head, first), 0
        end = min(first + LINE_QUERIES, job.tokens * group)
        first_token, last_token = first // group, (end - 1) // group
        if last_token < job.tokens - EXACT_PROMPT_TOKENS and _is_of_one_text(job, part, first_token, last_token):
            count = judge(job, part, first_token, last_token, worth, private)
        else:
            judge_none(job, worth)
        vectors, factors, listed = int64s(private), private + 4 * job.blocks, 0
        for block in range(0, job.blocks, LANES):
            vectors[listed] = block
            listed += has_judged(worth + 4 * block)
        strides, rest = split(end - first, _TOKEN_STRIDE * group)
        sampled, scores = strides * group + min(rest, group), factors + 8 * key_size * SCORED_QUERIES
        gain = np.float32(job.gain * max(count, WORTH_BLOCKS) / sampled)
        for tile in range(0, sampled if count else 0, SCORED_QUERIES):
            for i in range(SCORED_QUERIES):
                strides, rest = split(min(tile + i, sampled - 1), group)
                token, member = split(first + strides * _TOKEN_STRIDE * group + rest, group)
                source = query_at(job, part, token, kv_head * group + member)
                store_factors(factors + 8 * key_size * i, source, job.scale, key_size)
            for i in range(listed):
                score(scores + VECTOR * i, VECTOR * listed, vector_at(job, key_size, kv_head, vectors[i]), factors)
            for i in range(min(SCORED_QUERIES, sampled - tile)):
                _add_shares(worth, scores + VECTOR * listed * i, vectors, listed, gain)

    def estimate(_: int, thread: int, threads: int, address: int) -> None:
        job = job_at(address)
        for task in share(job.slices * job.kv_heads * _bands(job), thread, threads):
            head, band = split(task, _bands(job))
            part, kv_head = split(head, job.kv_heads)
            estimate_band(job, part, kv_head, band * LINE_QUERIES, job.private + thread * job.private_stride)

    return estimate


def kernels(key_size: str) -> dict[str, tuple[str, Any]]:
    return {"estimate": (STEP_SIGNATURE, _estimate(int(key_size)))}
