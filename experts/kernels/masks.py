"""What a mask holds in each tile of keys, so that whole tiles can be skipped or taken unmasked."""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any

from experts.kernels.heads import mask_at
from experts.kernels.jobs import PREFILL_KEYS
from experts.kernels.simd.ops import VECTOR, load, reduce_each
from experts.kernels.simd.tracing import int32s, jit, traced
from experts.kernels.simd.values import I32, Value
from experts.kernels.tasks import share, split

VISIBLE, BIASED = 1, 2
_HIDDEN_PAIR = 0xFC00FC00  # two half-precision minus infinities


@traced
def _differences(at: Value) -> Sequence[Value]:
    """Of one token's mask for a tile: the bits in which it differs from "hidden", and those in which it does from 0."""
    words = [load(at + offset, I32) for offset in range(0, 2 * PREFILL_KEYS, VECTOR)]
    bits = [reduce(or_, (word ^ plain for word in words)) for plain in (_HIDDEN_PAIR, 0)]
    joined = reduce_each(bits, or_)
    return [joined[0], joined[1]]


@jit
def _summaries(job: Any, part: int, column: int) -> Any:
    return int32s(job.summaries + (part * job.columns + column) // PREFILL_KEYS * job.tokens * 4)


@jit
def summarise(job: Any, thread: int, threads: int) -> None:
    for index in share(job.slices * job.tokens, thread, threads):
        part, token = split(index, job.tokens)
        for first_key in range(0, job.columns, PREFILL_KEYS):
            visible, biased = _differences(mask_at(job, part, token) + 2 * first_key)
            _summaries(job, part, first_key)[token] = VISIBLE * (visible != 0) + BIASED * (biased != 0)


@jit
def summary(job: Any, part: int, column: int, first_token: int, last_token: int) -> int:
    """What those tokens have in the tile of that column: some VISIBLE, some BIASED, or both."""
    found, summaries = 0, _summaries(job, part, column)
    for token in range(first_token, last_token + 1):
        found |= summaries[token]
    return found
