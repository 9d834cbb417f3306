"""How long prompt tokens take: the plan's prediction, corrected by every batch. Pure."""

from collections.abc import Iterable

from edgeserve.engine.records import PromptCost

# A smaller batch is mostly the cost of reading the weights.
_SHORTEST_TIMED = 16


class Pace:
    def __init__(self, cost: PromptCost) -> None:
        self._cost, self._correction = cost, 1.0

    def seconds(self, start: int, end: int) -> float:
        per_token = self._cost.seconds + self._cost.seconds_per_position * (start + end) / 2
        return (end - start) * per_token * self._correction

    def relative_cost(self, position: int) -> float:
        """Of a token there, as a multiple of a first token's."""
        return self.seconds(position, position + 1) / self.seconds(0, 1)

    def note(self, spans: Iterable[tuple[int, int]], seconds: float) -> None:
        spans = list(spans)
        if sum(end - start for start, end in spans) >= _SHORTEST_TIMED:
            self._correction *= (1 + seconds / sum(self.seconds(*span) for span in spans)) / 2
