"""Decides which requests run, and what the next batch computes. Pure: it never touches the model."""

import sys
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress

# While a stream runs, a batch should take about this long. It is well under what a reader notices, since it varies.
SECONDS_BESIDE_STREAMS = 0.15
# Clients set no limit on their answers, or one that they never reach. Room is kept for this share of the context.
_ANSWER_SHARE = 32


@dataclass(frozen=True)
class Limits:
    context_tokens: int
    batch_tokens: int
    # The shortest piece of a prompt that is worth reading the weights for.
    least_chunk_tokens: int


@dataclass(frozen=True)
class Demand:
    """A request as the scheduler sees it."""

    tokens: int
    # How many of those are in the KV cache. For a request that is waiting: in cells that running ones hold anyway.
    computed: int
    # How many more it may generate.
    allowance: int
    # How far it can be computed in one go. It may have to stop for a stored page or a checkpoint.
    stop: int = 0
    # How many texts it generates at once.
    width: int = 1
    # Sliding attention holds no more than this. The tokens that it has dropped are left out of the counts above.
    most_cells: int = sys.maxsize

    def cells_wanted(self, limits: Limits) -> int:
        answer = self.width * min(self.allowance, limits.context_tokens // _ANSWER_SHARE)
        return min(self.tokens + answer, self.most_cells) - self.computed


def due_time(arrival: float, compute_seconds: float) -> float:
    """Requests are served in this order. A short one passes a long one, but only if it comes before that is due."""
    return arrival + compute_seconds


def can_admit(candidate: Demand, running: Sequence[Demand], running_cells: int, limits: Limits) -> bool:
    """By what they will need, not by what they hold now. A request that is alone always fits."""
    wanted = sum(demand.cells_wanted(limits) for demand in (*running, candidate))
    return not running or running_cells + wanted <= limits.context_tokens


def share_batch(running: Sequence[Demand], limits: Limits, seconds: Callable[[int, int], float]) -> list[int]:
    """How many tokens of each request to compute: one for every stream or beam, and the rest for prompts in order."""
    is_stream = [demand.computed + 1 == demand.stop == demand.tokens for demand in running]
    room = limits.batch_tokens - sum(demand.width for demand in compress(running, is_stream))
    least = limits.least_chunk_tokens
    time_left = SECONDS_BESIDE_STREAMS if any(is_stream) else float("inf")
    shares = []
    for demand, stream in zip(running, is_stream, strict=True):
        start, share = demand.computed, demand.width
        if not stream:
            ends = range(start + 1, min(demand.stop, start + room) + 1)
            share = min(len(ends), max(least, bisect_right(ends, time_left, key=lambda end: seconds(start, end))))
            room, least, time_left = room - share, max(0, least - share), time_left - seconds(start, start + share)
        shares.append(share)
        # A prompt that is done gets its first token at once, and does not wait for a long one that shares its batch.
        if not stream and start + share == demand.tokens:
            time_left = min(time_left, SECONDS_BESIDE_STREAMS)
    return shares
