"""What layers cost on a worker: its memory and its time. Pure."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate

from edgeserve.engine.records import WORKER_BYTES
from edgeserve.placement.costs.footprint import buffer_bytes, kv_bytes
from edgeserve.placement.costs.layout import speed_model
from edgeserve.placement.costs.parts import lone_layer
from edgeserve.placement.costs.predict import TYPICAL_PROMPT_TOKENS, Pace, SpeedModel
from edgeserve.placement.nodes import Node
from edgeserve.placement.records import Share, Wishes
from edgeserve.placement.shape.records import Shape
from edgeserve.placement.split import Span

# What ggml takes on a worker to align and to describe tensors.
SLACK_BYTES = 8 << 20


class Sums:
    """A figure for every layer, whole and for its experts, from which that of any span takes one subtraction."""

    def __init__(self, shape: Shape, figure: Callable[[Shape], float]) -> None:
        self._totals = []
        for experts_only in (False, True):
            # Most layers are alike.
            known = {layer: figure(lone_layer(shape, layer, experts_only)) for layer in set(shape.by_layer)}
            self._totals.append(list(accumulate(map(known.__getitem__, shape.by_layer), initial=0.0)))

    def __call__(self, span: Span) -> float:
        totals = self._totals[span.experts_only]
        return totals[span.stop] - totals[span.start]


class Needs:
    """The memory that spans take on any worker. It has no expert store, and holds its whole context from the start."""

    def __init__(self, shape: Shape, wishes: Wishes, context: int) -> None:
        self.weight_bytes = Sums(shape, lambda part: part.trunk_bytes + part.expert_bytes)
        self.expert_bytes = Sums(shape, lambda part: part.expert_bytes)
        self.context_bytes = Sums(shape, lambda part: kv_bytes(part, wishes, context))
        parts = shape, replace(shape, attention=())
        self._working_bytes = [WORKER_BYTES + SLACK_BYTES + buffer_bytes(part, wishes, context) for part in parts]

    def alone(self, span: Span) -> float:
        return self.weight_bytes(span) + self.context_bytes(span) + self._working_bytes[span.experts_only]

    def shares(self, spans: Sequence[Span], threads: int) -> list[Share]:
        """For all the spans of one node."""
        shares, working = [], max(self._working_bytes[span.experts_only] for span in spans)
        for span in spans:
            weights, experts, kv = (int(of(span)) for of in (self.weight_bytes, self.expert_bytes, self.context_bytes))
            place = span.node, span.start, span.stop, span.experts_only
            shares.append(Share(*place, weights, experts, kv, weights + kv + working, threads))
            working = 0
        return shares


class Worker:
    """A node that computes layers which are all in its RAM."""

    def __init__(self, shape: Shape, node: Node, wishes: Wishes) -> None:
        self.node, self._shape, self._wishes = node, shape, wishes

    @cached_property
    def model(self) -> SpeedModel:
        return speed_model(self._shape, self.node, self._wishes)

    @cached_property
    def request_seconds(self) -> Sums:
        return Sums(self._shape, lambda part: self._pace(part, TYPICAL_PROMPT_TOKENS).request_seconds)

    def pace(self, span: Span, used: int) -> Pace:
        layers = self._shape.by_layer[span.start : span.stop]
        known = {layer: self._pace(lone_layer(self._shape, layer, span.experts_only), used) for layer in set(layers)}
        return sum(map(known.__getitem__, layers), Pace())

    def _pace(self, part: Shape, used: int) -> Pace:
        model = replace(self.model, shape=part)
        return Pace(model.decode(used), model.prompt(used / 2))
