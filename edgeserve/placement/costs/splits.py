"""The cost model: what a split takes in memory and in time, given the node that runs the engine. Pure."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

from edgeserve.engine.gpu_records import GpuPlan
from edgeserve.engine.records import MOST_REMOTES
from edgeserve.placement.costs.facts import Facts
from edgeserve.placement.costs.gpus import Filler
from edgeserve.placement.costs.layout import SHORT_CONTEXT_TOKENS, Layout, lay_out, speed_model
from edgeserve.placement.costs.parts import remainder
from edgeserve.placement.costs.predict import TYPICAL_PROMPT_TOKENS, Pace, SpeedModel
from edgeserve.placement.costs.traffic import Traffic, link_pace, traffic
from edgeserve.placement.nodes import Node
from edgeserve.placement.records import Forecast, Plan, Share
from edgeserve.placement.split import Span

# How much faster a plan must be predicted to be, to be worth it. Whole requests are predicted well, and the first
# is what bounds the loss against the best node alone. A split is predicted less well, and needs all its nodes.
FORWARD_MARGIN, SPLIT_MARGIN = 1.04, 1.15
# Sending a file or tensors must pay for itself within this many typical requests.
PAYBACK_REQUESTS = 10
# Sent or kept, a worker's tensors are read and hashed at both ends.
CHECKED_BYTES_PER_S = 0.5e9
# For a request that a peer runs: to tokenise and to start it, and for each token of its prompt and its answer.
FORWARD_ROUND_TRIPS, PROMPT_TOKEN_BYTES, ANSWER_TOKEN_BYTES = 3, 20, 200

# In the order of the layers.
Spans = tuple[Span, ...]


class Costs:
    def __init__(self, facts: Facts, host: Node) -> None:
        self.facts, self.host, members = facts, host, facts.members
        self.elsewhere = host.name != members.here.name
        # Of the nodes that can be its workers.
        self.links = {
            node.name: link for node in members.all if node.name != host.name and (link := members.link(host, node))
        }
        self._copy_seconds = members.copy_seconds(facts.shape, host) or 0.0
        self._margin = FORWARD_MARGIN if self.elsewhere else 1.0
        self._wishes = facts.wishes_on(host)
        self._remainders: dict[Spans, SpeedModel] = {}

    def score(self, spans: Spans) -> float:
        """As Plan.score, for one span a node at most. Infinite if anything does not fit."""
        on_workers = sum(map(self.span_score, spans))
        if on_workers == math.inf or too_many(spans) or not all(map(self.facts.needs.weight_bytes, spans)):
            return math.inf
        if self._lacking_ram(left := self._left(spans)) > 0:
            return math.inf
        seconds = self._host_pace(left, TYPICAL_PROMPT_TOKENS).request_seconds
        return self._score(seconds, self._copy_seconds, bool(spans)) + on_workers

    def span_score(self, span: Span) -> float:
        """Its part of the score."""
        needs, worker = self.facts.needs, self.facts.workers[span.node]
        if needs.alone(span) > worker.node.worker_bytes:
            return math.inf
        seconds = worker.request_seconds(span) + self.facts.request_traffic(span).seconds(self.links[span.node])
        return self._score(seconds, self._sending_seconds(span.node, needs.weight_bytes(span)), True)

    def relief(self, span: Span) -> float:
        """What the span takes off the host's part of the score, apart from the memory that it frees."""
        return self._score(self.facts.workers[self.host.name].request_seconds(span), 0, True)

    def lacking_bytes(self, spans: Spans) -> dict[str, int]:
        """For each node. Below 0 it has room to spare."""
        left, gpus = self._left(spans), {gpu.name: gpu.memory_bytes for gpu in self.host.gpus}
        on_gpus = (excess for share in left.gpu.shares if (excess := share.needed_bytes - gpus[share.name]) > 0)
        lacking = {self.host.name: max([self._lacking_ram(left), *on_gpus])}
        for share in self._shares(spans):
            spare = self.facts.workers[share.node].node.worker_bytes
            lacking[share.node] = lacking.get(share.node, -spare) + share.needed_bytes
        return lacking

    def pace(self, spans: Spans, used: int) -> Pace:
        """For a prompt of `used` tokens, and for decoding after it."""
        pace = self._host_pace(self._left(spans), used)
        for span in spans:
            pace += link_pace(self.links[span.node], *traffic(self.facts.shape, self._wishes, span, used))
            pace += self.facts.workers[span.node].pace(span, used)
        return pace

    def forecast(self, spans: Spans, used: int) -> Forecast:
        left, pace = self._left(spans), self.pace(spans, used)
        layout = self._lay_out(left, used)
        missed = layout.miss_share * left.shape.expert_bytes / (self.facts.shape.expert_bytes or 1)
        return Forecast(used, layout.experts, missed, pace.decode.speed, pace.prompt.speed)

    def plan(self, spans: Spans) -> Plan:
        """The spans must fit."""
        context, left, shares = self.facts.context, self._left(spans), self._shares(spans)
        full, empty = self._lay_out(left, context), self._lay_out(left, 0)
        workers = dict.fromkeys(share.node for share in shares)
        sent = {node: sum(share.weight_bytes for share in shares if share.node == node) for node in workers}
        sending = self._copy_seconds + sum(self._sending_seconds(node, size) for node, size in sent.items())
        seconds = self.pace(spans, TYPICAL_PROMPT_TOKENS).request_seconds
        return Plan(
            nodes=(self.host.name, *workers),
            context_tokens=context,
            kv_type=self._wishes.kv_type,
            threads=self._model.threads,
            reading=self._model.reading,
            memory_bytes=self.host.cpu.memory_bytes,
            floor_bytes=0 if self.elsewhere else full.least_bytes,
            idle_bytes=0 if self.elsewhere else empty.least_bytes,
            wanted_bytes=0 if self.elsewhere else full.wanted_bytes,
            trunk_bytes=full.trunk,
            table_bytes=full.tables,
            context_bytes=full.context,
            working_bytes=full.working,
            expert_bytes=full.experts,
            short=self.forecast(spans, min(context, SHORT_CONTEXT_TOKENS)),
            full=self.forecast(spans, context),
            request_seconds=seconds,
            score=self._score(seconds, sending, bool(spans)),
            elsewhere=self.elsewhere,
            shares=shares,
            sending_seconds=sending,
            remarks=tuple(self.facts.members.remarks),
            gpu=left.gpu,
            copy_bytes=full.copy_bytes,
            sparse=left.sparse,
            spills_kv=bool(full.spillable_bytes),
        )

    def retuned(self, spans: Spans) -> GpuPlan:
        """The best that loads like the GPUs' plan in force. That one itself if none fits."""
        left = self._left(spans)
        filler = Filler(left, self._wishes, self.facts.context)
        plans = list(filler.variations(left.gpu))
        return filler.with_threshold(self._best(left, plans)) if plans else left.gpu

    @cached_property
    def _model(self) -> SpeedModel:
        return speed_model(self.facts.shape, self.host, self._wishes)

    def _score(self, request_seconds: float, sending_seconds: float, split: bool) -> float:
        return request_seconds * self._margin * (SPLIT_MARGIN if split else 1) + sending_seconds / PAYBACK_REQUESTS

    def _sending_seconds(self, node: str, weight_bytes: float) -> float:
        unsent_bytes = max(0, weight_bytes - self.facts.workers[node].node.kept_bytes)
        return unsent_bytes / self.links[node].bytes_per_s + weight_bytes / CHECKED_BYTES_PER_S

    def _left(self, spans: Spans) -> SpeedModel:
        """For what stays with the host, with the best use of its GPUs."""
        if spans not in self._remainders:
            left, gpu = replace(self._model, shape=remainder(self.facts.shape, spans)), self._wishes.gpu_plan
            if gpu is None and self.host.gpus:
                filler = Filler(left, self._wishes, self.facts.context)
                gpu = filler.with_threshold(self._best(left, [GpuPlan(), *filler.plans(is_split=bool(spans))]))
            self._remainders[spans] = replace(left, gpu=gpu) if gpu else left
        return self._remainders[spans]

    def _best(self, left: SpeedModel, plans: Iterable[GpuPlan]) -> GpuPlan:
        def rank(gpu: GpuPlan) -> tuple[int, int, float]:
            model, named = replace(left, gpu=gpu), len(gpu.shares) if self._wishes.gpus else 0
            return (
                max(0, self._lacking_ram(model)),
                -named,
                self._host_pace(model, TYPICAL_PROMPT_TOKENS).request_seconds,
            )

        return min(plans, key=rank)

    def _lacking_ram(self, left: SpeedModel) -> int:
        return self._lay_out(left, self.facts.context).least_bytes - self.host.cpu.memory_bytes

    def _lay_out(self, left: SpeedModel, used: int) -> Layout:
        context, is_split = self.facts.context, left.shape is not self.facts.shape
        return lay_out(left.shape, self.host, self._wishes, context, min(used, context), left.gpu, is_split)

    def _host_pace(self, left: SpeedModel, used: int) -> Pace:
        layout, batches = self._lay_out(left, used), -(-used // left.gpu.batch_tokens)
        pace = Pace(
            left.decode(used, layout.miss_share * left.shape.used_expert_bytes),
            left.prompt(used / 2, (layout.experts.ssd + layout.context.ssd / 2) * batches / used),
        )
        if self.elsewhere:
            link = self.links[self.facts.members.here.name]
            pace += link_pace(
                link, Traffic(0, ANSWER_TOKEN_BYTES), Traffic(FORWARD_ROUND_TRIPS / used, PROMPT_TOKEN_BYTES)
            )
        return pace

    def _shares(self, spans: Spans) -> tuple[Share, ...]:
        shares = []
        for node in {span.node for span in spans}:
            own = [span for span in spans if span.node == node]
            shares += self.facts.needs.shares(own, self.facts.workers[node].model.threads)
        return tuple(sorted(shares, key=lambda share: share.start))


def in_order(spans: Iterable[Span]) -> Spans:
    return tuple(sorted(spans, key=lambda span: span.start))


def too_many(spans: Sequence[Span]) -> bool:
    """For llama.cpp, to which each stretch of the engine's own layers between two workers' is a device too."""
    whole = [span for span in spans if not span.experts_only]
    return len(spans) + sum(before.stop < after.start for before, after in pairwise(whole)) > MOST_REMOTES
