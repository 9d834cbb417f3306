"""Which blocks sparse attention may leave out: those that all the tokens in question see in full.

So no other text's keys have any part in the choice.
"""

from typing import Any

from experts.kernels import masks
from experts.kernels.heads import cell_of
from experts.kernels.jobs import BLOCK_CELLS, EXACT_BLOCKS, PREFILL_KEYS, RECENT_BLOCKS
from experts.kernels.simd.ops import VECTOR, filled, load, minimum, reduce_each, store
from experts.kernels.simd.tracing import floats, int64s, jit, traced

# The worth of a block that is not scored, and of one that is scored but read in any case. Others start from 0.
UNJUDGED, KEPT = 1e9, 1e6

_mark = traced(lambda at: store(at, filled(UNJUDGED)))
has_judged = traced(lambda at: reduce_each([load(at)], minimum)[0] < UNJUDGED)


@jit
def _list_whole_blocks(job: Any, part: int, first_token: int, last_token: int, found: int) -> int:
    """Cells are listed in rising order, so a block is all there if both of its ends are."""
    count = column = 0
    tile, is_plain = -1, False
    while column + BLOCK_CELLS <= job.columns:
        cell, last = cell_of(job, part, column), column + BLOCK_CELLS - 1
        if cell % BLOCK_CELLS or cell_of(job, part, last) != cell + BLOCK_CELLS - 1:
            column += 1
            continue
        is_whole = True
        for end in (column, last):
            if tile != end // PREFILL_KEYS:
                tile = end // PREFILL_KEYS
                is_plain = masks.summary(job, part, end, first_token, last_token) == masks.VISIBLE
            is_whole &= is_plain
        int64s(found)[count] = cell // BLOCK_CELLS
        count += is_whole
        column += BLOCK_CELLS
    return count


@jit
def _keep_first_and_recent(job: Any, found: int, count: int, worth: int, recent: int) -> None:
    """By when they were written, since a text's cells may lie in any order."""
    blocks, written, latest = int64s(found), int64s(job.written), int64s(recent)
    first = blocks[0]
    for i in range(count):
        block, place = blocks[count - 1 - i], min(i, RECENT_BLOCKS)
        if written[block] < written[first]:
            first = block
        while place and written[latest[place - 1]] < written[block]:
            latest[place] = latest[place - 1]
            place -= 1
        latest[place] = block
    latest[RECENT_BLOCKS] = first
    for i in range(RECENT_BLOCKS + 1):
        floats(worth)[latest[i]] = KEPT


@jit
def judge_none(job: Any, worth: int) -> None:
    for at in range(0, 4 * job.blocks, VECTOR):
        _mark(worth + at)


@jit
def judge(job: Any, part: int, first_token: int, last_token: int, worth: int, private: int) -> int:
    """Starts each block's worth, and returns how many are to be scored."""
    judge_none(job, worth)
    count = _list_whole_blocks(job, part, first_token, last_token, private)
    if count <= EXACT_BLOCKS:
        return 0
    for i in range(count):
        floats(worth)[int64s(private)[i]] = 0
    _keep_first_and_recent(job, private, count, worth, private + 8 * job.blocks)
    return count
