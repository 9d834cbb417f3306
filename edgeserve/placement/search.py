"""Looks for the split with the lowest score, in a bounded number of steps. Pure.

Workers are filled from the last layer down, by dynamic programming, which is all but exact where layers are alike.
The best of those splits are then varied, for layers that differ.
"""

import heapq
import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations, islice, product

from edgeserve.engine.records import MOST_REMOTES
from edgeserve.placement.costs.splits import Costs, Spans, in_order
from edgeserve.placement.split import Span

# Of variations, for each host and then again for the best. A time would let the same facts give different plans.
TRIES_PER_WORKER, MOST_TRIES = 100, 250
# Each one on a host with a GPU weighs the ways to fill that.
COST_OF_GPU_TRY = 8
# Whole layers, and experts only.
KINDS = (False, True)
# A worker with room for more layers than this is filled in steps of it, unless it has the last layer.
STRIDE = 8


def best_split(hosts: Sequence[Costs]) -> tuple[Costs, Spans] | None:
    """Each worker gets one span at most. None if nothing was found that fits."""
    searches = [_Search(costs) for costs in hosts]
    for search in searches:
        search.vary()
    best = min(searches, key=lambda search: search.score)
    best.vary()
    return (best.costs, best.spans) if best.score < math.inf else None


def fullest(costs: Costs) -> Spans:
    """Leaves the host as little as it can, whatever the speed."""
    spans, stop = [], costs.facts.shape.layers
    for node in _largest_first(costs):
        if most := _most_layers(costs, node, stop, False):
            spans.append(Span(node, stop - most, stop, False))
            stop -= most
    return in_order(spans[:MOST_REMOTES])


class _Search:
    """For one host."""

    def __init__(self, costs: Costs) -> None:
        self.costs, self.score = costs, math.inf
        self.spans: Spans = ()
        self._layers = costs.facts.shape.layers
        places = product(costs.links, range(self._layers + 1), KINDS)
        self._most = {place: _most_layers(costs, *place) for place in places}
        self._seen: set[Spans] = set()
        self._queue: list[tuple[float, int, Spans]] = []
        self._try((fullest(costs), *self._filled(KINDS), *self._filled([False])))

    def vary(self) -> None:
        """The best first, and then worse ones too, which leads out of a local optimum."""
        tries = min(MOST_TRIES, TRIES_PER_WORKER * len(self.costs.links))
        limit = len(self._seen) + tries // (COST_OF_GPU_TRY if self.costs.host.gpus else 1)
        while self._queue and len(self._seen) < limit:
            spans = heapq.heappop(self._queue)[2]
            self._try(islice(filter(self._is_new, self._variations(spans)), limit - len(self._seen)))

    def _is_new(self, spans: Spans) -> bool:
        fit = (span.stop - span.start <= self._most[span.node, span.stop, span.experts_only] for span in spans)
        return all(fit) and spans not in self._seen

    def _try(self, splits: Iterable[Spans]) -> None:
        for spans in filter(self._is_new, splits):
            self._seen.add(spans)
            if (score := self.costs.score(spans)) < self.score:
                self.score, self.spans = score, spans
            heapq.heappush(self._queue, (score, len(self._seen), spans))

    def _filled(self, kinds: Sequence[bool]) -> list[Spans]:
        """For each layer, the fastest way to give out all from there on."""
        ways: dict[int, tuple[float, Spans]] = {self._layers: (0.0, ())}
        for node in _largest_first(self.costs):
            for stop, (before, spans) in list(ways.items()):
                for experts_only in kinds if len(spans) < MOST_REMOTES else ():
                    for span, added in self._ending_at(node, stop, experts_only):
                        if span.start not in ways or before + added < ways[span.start][0]:
                            ways[span.start] = before + added, (span, *spans)
        return [spans for _, spans in ways.values()]

    def _ending_at(self, node: str, stop: int, experts_only: bool) -> Iterator[tuple[Span, float]]:
        """Each with what it adds to the score, apart from the memory that it frees."""
        most = self._most[node, stop, experts_only]
        for length in range(1, most + 1):
            if stop == self._layers or most <= STRIDE or length % STRIDE == 0 or length == most:
                span = Span(node, stop - length, stop, experts_only)
                yield span, self.costs.span_score(span) - self.costs.relief(span)

    def _variations(self, spans: Spans) -> Iterator[Spans]:
        idle = [node for node in self.costs.links if all(span.node != node for span in spans)]
        for index, span in enumerate(spans):
            others = spans[:index] + spans[index + 1 :]
            yield others
            for first, last, kind in product((-1, 0, 1), (-1, 0, 1), KINDS):
                if 0 <= (start := span.start + first) < (stop := span.stop + last) <= self._layers:
                    yield _with(others, Span(span.node, start, stop, kind))
            yield from (_with(others, replace(span, node=node)) for node in idle)
            yield from self._heaviest(others, span.node)
        for node in idle:
            yield from self._heaviest(spans, node)
        for one, other in combinations(spans, 2):
            # They change places, each with its number of layers if they are neighbours.
            middle = one.start + len(other.layers)
            ends = (middle, middle) if one.stop == other.start else (one.stop, other.start)
            swapped = replace(other, start=one.start, stop=ends[0]), replace(one, start=ends[1], stop=other.stop)
            yield in_order((*(span for span in spans if span not in (one, other)), *swapped))

    def _heaviest(self, spans: Spans, node: str) -> Iterator[Spans]:
        """With the most that the node can take of each stretch that is free."""
        gaps = zip((0, *(span.stop for span in spans)), (*(span.start for span in spans), self._layers), strict=True)
        for (start, end), kind in product(gaps, KINDS):
            lengths = ((stop, min(stop - start, self._most[node, stop, kind])) for stop in range(end, start, -1))
            if longest := [Span(node, stop - length, stop, kind) for stop, length in lengths if length]:
                yield _with(spans, max(longest, key=self.costs.facts.needs.weight_bytes))


def _largest_first(costs: Costs) -> list[str]:
    return sorted(costs.links, key=lambda node: (-costs.facts.workers[node].node.worker_bytes, node))


def _most_layers(costs: Costs, node: str, stop: int, experts_only: bool) -> int:
    """That fit in a span with this end."""
    memory, needs = float(costs.facts.workers[node].node.worker_bytes), costs.facts.needs
    return bisect_right(range(stop)[::-1], memory, key=lambda start: needs.alone(Span(node, start, stop, experts_only)))


def _with(spans: Spans, new: Span) -> Spans:
    """The others give way to it."""
    kept = [new]
    for span in spans:
        if span.stop <= new.start or span.start >= new.stop:
            kept.append(span)
        elif span.start < new.start:
            kept.append(replace(span, stop=new.start))
        elif span.stop > new.stop:
            kept.append(replace(span, start=new.stop))
    return in_order(kept)
