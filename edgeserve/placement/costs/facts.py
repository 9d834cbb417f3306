"""All that a plan for one length of context is made from, and what follows from it whichever node is the host."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from edgeserve.placement.costs.members import Members
from edgeserve.placement.costs.predict import TYPICAL_ANSWER_TOKENS, TYPICAL_PROMPT_TOKENS
from edgeserve.placement.costs.traffic import Traffic, traffic
from edgeserve.placement.costs.workers import Needs, Worker
from edgeserve.placement.nodes import Node
from edgeserve.placement.records import Wishes
from edgeserve.placement.shape.records import Shape
from edgeserve.placement.split import Span


@dataclass(frozen=True)
class Facts:
    shape: Shape
    members: Members
    wishes: Wishes
    context: int
    _traffic: dict[tuple[int, int, bool], Traffic] = field(default_factory=dict)

    @cached_property
    def needs(self) -> Needs:
        return Needs(self.shape, self.wishes, self.context)

    @cached_property
    def workers(self) -> dict[str, Worker]:
        return {node.name: Worker(self.shape, node, self.wishes_on(node)) for node in self.members.all}

    def wishes_on(self, node: Node) -> Wishes:
        """The threads, GPUs and sparse attention that the user asks for are this node's."""
        is_here = node.name == self.members.here.name
        return self.wishes if is_here else replace(self.wishes, threads=None, gpus=None, gpu_plan=None, sparse=False)

    def request_traffic(self, span: Span) -> Traffic:
        if (key := (span.start, span.stop, span.experts_only)) not in self._traffic:
            decode, prompt = traffic(self.shape, self.wishes, span, TYPICAL_PROMPT_TOKENS)
            self._traffic[key] = Traffic(
                TYPICAL_ANSWER_TOKENS * decode.round_trips + TYPICAL_PROMPT_TOKENS * prompt.round_trips,
                TYPICAL_ANSWER_TOKENS * decode.size_bytes + TYPICAL_PROMPT_TOKENS * prompt.size_bytes,
            )
        return self._traffic[key]
