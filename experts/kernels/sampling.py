"""Draws the cells that a decoded token reads under sparse attention.

The likeliest keys alone would leave out a long tail, which together holds much of the attention. So a key is read
with a chance that grows with its worth, and then counts for all that it stands for: its weight is divided by that
chance. Blocks are drawn first in the same way, so that few need to be in RAM. A cell's lot is fixed, which keeps those
few the same from token to token.
"""

from collections.abc import Sequence
from typing import Any

from experts.kernels import key_shares
from experts.kernels.heads import NO_SCORE, cell_of, job_at, mask_at, mask_value
from experts.kernels.jobs import BLOCK_CELLS
from experts.kernels.judging import KEPT, has_judged
from experts.kernels.key_shares import heads_bytes, note_at, summary_at, turns, weights_of, worth_at
from experts.kernels.simd.ops import (
    LANES,
    VECTOR,
    exp2,
    filled,
    fma,
    load,
    load_scalar,
    maximum,
    minimum,
    square_root,
    store,
    zero_vector,
)
from experts.kernels.simd.tracing import floats, jit, traced
from experts.kernels.simd.values import F32, I32, Value, constant, where
from experts.kernels.tasks import STEP_SIGNATURE

# A block is certain to be drawn if that will give this many keys.
_KEYS_OF_A_SURE_BLOCK = 8
# Multiples of these, as fractions of 2**32, spread most evenly.
_KEY_LOTS, _BLOCK_LOTS, _LAYER_LOTS = -1640531527, -1052793105, 1779033703
_ONE, _UNREAD = 0x3F800000, float("-inf")

# However low its estimate, a block or key has a chance of 2 to minus this. So no wrong estimate is raised without end.
_HIGHEST_POWER = 5

_no_scores = traced(lambda: filled(NO_SCORE))
_no_squares = traced(lambda: [filled(0)] * 4)
_raise_to = traced(lambda best, at: maximum(load(at), best))
_add_sum = traced(lambda total, best, at, stride: fma(load(at + stride), exp2(load(at) - best), total))
_store = traced(lambda at, vector: store(at, vector))


def _drawn(worth: Value, numbers: Value, step: int, layer: Value) -> Value:
    """The power of two by which each one's weight is raised, or minus infinity. A float's bits are near its log."""
    power = minimum(maximum((_ONE - worth.view(I32)).to(F32) * 2.0**-23, 0), _HIGHEST_POWER)
    lots = (numbers * step + layer.to(I32) * _LAYER_LOTS >> 8).to(F32) * 2.0**-24
    return where(lots < exp2(-power), power, _UNREAD)


def _blocks(first: Value) -> Value:
    return constant(I32, list(range(LANES))) + first.to(I32)


@traced
def _store_factor(at: Value, note: Value, head: Value, stride: Value) -> None:
    """What turns the weights in a head's blocks into shares. The least still has a normal square."""
    store(at, exp2(maximum(load(note) - load_scalar(head), -25)) / load_scalar(head + stride))


@traced
def _add_squares(squares: Sequence[Value], word: Value, factor: Value) -> Sequence[Value]:
    shares = [weight * load(factor) for weight in weights_of(load(word, I32))]
    return [fma(share, share, total) for share, total in zip(shares, squares, strict=True)]


@traced
def _store_worth(at: Value, squares: Sequence[Value], gain: Value, total: Value) -> Value:
    for i, square in enumerate(squares):
        store(at + VECTOR * i, worth := square_root(square) * gain)
        total += worth
    return total


@traced
def _draw_blocks(at: Value, total: Value, first: Value, layer: Value) -> Sequence[Value]:
    power = _drawn(total * (1 / _KEYS_OF_A_SURE_BLOCK), _blocks(first), _BLOCK_LOTS, layer)
    store(at, where(load(at) < KEPT, power, load(at)))
    return [power, exp2(maximum(power, 0))]


@traced
def _draw_keys(at: Value, block_draw: Sequence[Value], first: Value, key: Value, layer: Value) -> None:
    power, factor = block_draw
    store(at, power + _drawn(load(at) * factor, _blocks(first) * BLOCK_CELLS + key.to(I32), _KEY_LOTS, layer))


@jit
def _biases_at(job: Any, token: int, first_block: int) -> int:
    """By key, for a vector of blocks."""
    return job.key_biases + 4 * BLOCK_CELLS * (token * job.blocks + first_block)


@jit
def _join_sums(job: Any, token: int, joined: int) -> None:
    """Into a summary of all vectors."""
    worth, stride = worth_at(job, token), heads_bytes(job)
    for at in range(0, stride, VECTOR):
        best, total = _no_scores(), zero_vector()
        for block in range(0, job.blocks, LANES):
            if has_judged(worth + 4 * block):
                best = _raise_to(best, summary_at(job, token, block) + at)
        for block in range(0, job.blocks, LANES):
            if has_judged(worth + 4 * block):
                total = _add_sum(total, best, summary_at(job, token, block) + at, stride)
        _store(joined + at, best)
        _store(joined + at + stride, total)


@jit
def _draw_vector(job: Any, token: int, first: int, joined: int) -> None:
    """A token's heads all read the same cells, since their rows lie together."""
    factors, keys, total = joined + 2 * heads_bytes(job), _biases_at(job, token, first), zero_vector()
    for head in range(job.heads):
        _store_factor(factors + VECTOR * head, note_at(job, token, first, head), joined + 4 * head, heads_bytes(job))
    for key in range(0, BLOCK_CELLS, 4):
        squares = _no_squares()
        for head in range(job.heads):
            word = note_at(job, token, first, head) + VECTOR * (1 + key // 4)
            squares = _add_squares(squares, word, factors + VECTOR * head)
        total = _store_worth(keys + VECTOR * key, squares, job.gain, total)
    block_draw = _draw_blocks(worth_at(job, token) + 4 * first, total, first, job.layer)
    for key in range(BLOCK_CELLS):
        _draw_keys(keys + VECTOR * key, block_draw, first, key, job.layer)


def _draw(_: int, thread: int, threads: int, address: int) -> None:
    """A judged block stays so, whatever is drawn. So other threads' draws change no sum."""
    job = job_at(address)
    private = job.private + thread * job.private_stride
    for token in range(job.slices * job.tokens):
        _join_sums(job, token, private)
        for turn in range(turns(job, thread, threads)):
            first = (turn * threads + thread) * LANES
            if has_judged(worth_at(job, token) + 4 * first):
                _draw_vector(job, token, first, private)


@jit
def list_drawn(job: Any, token: int, cells: Any, biases: Any) -> int:
    """With all that the token sees of the blocks that were not drawn for."""
    part, count, column = token // job.tokens, 0, 0
    mask, blocks = mask_at(job, part, token % job.tokens), floats(worth_at(job, token))
    while column < job.columns:
        cell, bias = cell_of(job, part, column), mask_value(mask + 2 * column)
        block = cell // BLOCK_CELLS
        if bias > _UNREAD and blocks[block] < KEPT:
            keys = floats(_biases_at(job, token, block - block % LANES) + 4 * (block % LANES))
            for key in range(BLOCK_CELLS if blocks[block] > _UNREAD else 0):
                cells[count], biases[count] = cell + key, keys[key * LANES]
                count += biases[count] > _UNREAD
            column += BLOCK_CELLS
        else:
            cells[count], biases[count] = cell, bias
            count += bias > _UNREAD
            column += 1
    return count


def kernels(key_size: str, queries: str) -> dict[str, tuple[str, Any]]:
    """`queries` query heads share a register tile."""
    size = int(key_size)
    steps = {"judge": key_shares.judging(size), "score": key_shares.scoring(size, int(queries)), "draw": _draw}
    return {name: (STEP_SIGNATURE, step) for name, step in steps.items()}
