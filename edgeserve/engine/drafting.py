"""Decides how long a draft is worth verifying, from what batches have cost and how often guesses were right. Pure."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import numpy as np

# Each size of batch needs a graph of its own, so only these are used.
BATCH_SIZES = (2, 4, 8, 16)
# Costs and chances are estimates, and no draft is the safe choice.
_LEAST_GAIN = 1.05
# The weights of `Batch.traits` in the logarithm of its time, until batches have been timed, and how firmly they hold.
_USUAL_WEIGHTS, _FIRMNESS = np.array([0.45, 0.05, 0.0, 0.15]), np.diag([0.5, 10.0, 1.0, 1.0])
_BATCHES_REMEMBERED = 2000
# A batch that is further than this from its prediction, as a logarithm, was held up by something else.
_LARGEST_SURPRISE = 0.7


class Choice(NamedTuple):
    tokens: int = 0
    # Tokens for the time, as a multiple of those without a draft.
    gain: float = _LEAST_GAIN


def best_draft(chances: Sequence[float], streams: int, cost: Callable[[int], float]) -> Choice:
    """`chances` are each token's, given that those before it are right. `cost` is the batch's, by draft length."""
    accepted, best = list(accumulate(accumulate(chances, mul), initial=0.0)), Choice()
    for tokens in (size - streams for size in BATCH_SIZES):
        if (
            0 < tokens <= len(chances)
            and (gain := (1 + accepted[tokens] / streams) * cost(0) / cost(tokens)) > best.gain
        ):
            best = Choice(tokens, gain)
    return best


class Average:
    """Of the latest values. Those fade, and leave what was assumed at first, so that what failed is tried again."""

    def __init__(self, assumed: float, firmness: float) -> None:
        self.assumed, self._firmness = assumed, firmness
        self._sum = self._count = 0.0

    @property
    def value(self) -> float:
        return (self._sum + self.assumed * self._firmness) / (self._count + self._firmness)

    def note(self, value: float) -> None:
        self._sum += value
        self._count += 1

    def fade(self, factor: float) -> None:
        self._sum *= factor
        self._count *= factor


class Batch(NamedTuple):
    """One that has nothing but streams."""

    streams: int
    drafted: int = 0
    # How often llama.cpp must build a graph because of it.
    changes: int = 0

    @property
    def traits(self) -> tuple[float, ...]:
        tokens = self.streams + self.drafted
        # Beside other streams, a recurrent model computes a draft in a pass of its own.
        is_mixed = self.drafted > 0 and self.streams > 1
        return math.log(tokens), math.log(tokens) ** 2, is_mixed, self.changes / math.sqrt(tokens)


class BatchCosts:
    """Fitted to the ratios of consecutive batches' times, which hold while the context grows and the load changes.

    So it learns whatever makes a draft dearer: more experts, reads from the disk, or links to cross.
    """

    def __init__(self) -> None:
        self._weights: list[float] = _USUAL_WEIGHTS.tolist()
        self._squares, self._products = np.zeros_like(_FIRMNESS), np.zeros_like(_USUAL_WEIGHTS)
        self._last: Batch | None = None
        # Its time, unless it was the first of its size.
        self._last_seconds: float | None = None
        self._sizes: set[tuple[int, int]] = set()
        # Of a batch of one token, lately.
        self.unit_seconds = 0.0

    def relative(self, batch: Batch) -> float:
        """As a multiple of a batch of one token."""
        return math.exp(sum(map(mul, self._weights, batch.traits)))

    def changes_for(self, streams: int, drafted: int) -> int:
        return not self._last or self._last[:2] != (streams, drafted)

    def note(self, streams: int, drafted: int, seconds: float) -> None:
        batch = Batch(streams, drafted, self.changes_for(streams, drafted))
        last, last_seconds = self._last, self._last_seconds
        # A size's first batch also makes its graph and touches fresh memory. Judged by that, it would get no second.
        self._last, self._last_seconds = batch, seconds if batch[:2] in self._sizes else None
        self._sizes.add(batch[:2])
        self._squares *= 1 - 1 / _BATCHES_REMEMBERED
        self._products *= 1 - 1 / _BATCHES_REMEMBERED
        if last and last != batch and last_seconds and self._last_seconds:
            difference = np.subtract(batch.traits, last.traits)
            expected = difference @ self._weights
            seen = np.clip(math.log(seconds / last_seconds), expected - _LARGEST_SURPRISE, expected + _LARGEST_SURPRISE)
            self._squares += np.outer(difference, difference)
            self._products += difference * seen
            self._fit()
        unit = seconds / self.relative(batch)
        self.unit_seconds += (unit - self.unit_seconds) / 4 if last else unit - self.unit_seconds

    def interrupt(self) -> None:
        """After a batch of another kind."""
        self._last = None
        self._fit()

    def _fit(self) -> None:
        self._weights = np.linalg.solve(self._squares + _FIRMNESS, self._products + _FIRMNESS @ _USUAL_WEIGHTS).tolist()
