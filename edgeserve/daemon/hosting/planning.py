"""From an installed model and the user's settings to the plan that its engine follows."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from edgeserve.engine.records import EngineOptions, MemoryLimit
from edgeserve.errors import UserError
from edgeserve.models.library import LocalModel
from edgeserve.placement.nodes import Gpu, Node
from edgeserve.placement.planner import DoesNotFit, make_plan
from edgeserve.placement.profile import local_node
from edgeserve.placement.records import Forecast, Plan, Wishes
from edgeserve.placement.replan import forecast_of, next_plan, prompt_cost_of, reassess, retuned, token_seconds_of
from edgeserve.placement.shape.reading import read_shape
from edgeserve.placement.shape.records import Shape
from edgeserve.placement.speculation import with_affordable_drafts

# No engine runs while workers are sent their tensors.
LONG_SENDING_SECONDS = 60.0


def takes_long(plan: Plan) -> bool:
    return bool(plan.shares) and not (plan.elsewhere or plan.forced) and plan.sending_seconds > LONG_SENDING_SECONDS


@dataclass(frozen=True)
class Survey:
    """All that a plan is made from, but this node's memory."""

    model: LocalModel
    shape: Shape
    node: Node
    wishes: Wishes
    # For a model that `up` did not name, --context is only an upper limit.
    context_may_shrink: bool
    peers: tuple[Node, ...] = ()
    # To a peer that runs the same model. Any other loan would be recalled.
    lent_bytes: int = 0

    def nodes(self, memory_bytes: int) -> list[Node]:
        return [self.node.with_memory(memory_bytes - self.lent_bytes), *self.peers]

    def with_gpus(self, gpus: Iterable[Gpu]) -> "Survey":
        return replace(self, node=replace(self.node, gpus=tuple(gpus)))

    def with_gpus_of(self, node: Node) -> "Survey":
        """And with what has been learnt on them."""
        return replace(self, node=replace(self.node, gpus=node.gpus, corrections=node.corrections))

    def with_affordable_drafts(self, memory_bytes: int) -> "Survey":
        """Decided once for a model, since its engine cannot change them."""
        return replace(self, wishes=with_affordable_drafts(self.shape, self.wishes, self.nodes(memory_bytes)[0]))

    def plan(self, memory_bytes: int) -> Plan:
        try:
            return make_plan(self.shape, self.nodes(memory_bytes), self.wishes)
        except DoesNotFit:
            if not (self.context_may_shrink and self.wishes.context):
                raise
            return make_plan(self.shape, self.nodes(memory_bytes), replace(self.wishes, context=None))

    def reassess(self, running: Plan, memory_bytes: int) -> Plan | None:
        """What becomes of a running engine in this much memory. None if its peers can no longer do their part."""
        if running.elsewhere and not self.wishes.may_forward:
            return None
        return reassess(self.shape, self.nodes(memory_bytes), self.wishes, running)

    def retuned(self, running: Plan, memory_bytes: int) -> Plan | None:
        """The best that its engine can do with the GPUs without loading again."""
        return retuned(self.shape, self.nodes(memory_bytes), self.wishes, running)

    def successor(self, running: Plan, memory_bytes: int) -> Plan:
        """The best plan now, with the same context if any has room for that."""
        try:
            return next_plan(self.shape, self.nodes(memory_bytes), self.wishes, running)
        except DoesNotFit:
            return self.plan(memory_bytes)

    def without_long_wait(self, plan: Plan, memory_bytes: int) -> Plan:
        """For when requests are waiting: this node alone, if it can do that and the plan would take long to start."""
        if takes_long(plan) and self.node.has_model:
            with suppress(DoesNotFit):
                wishes = replace(self.wishes, context=plan.context_tokens)
                return make_plan(self.shape, self.nodes(memory_bytes)[:1], wishes)
        return plan

    def forecast(self, plan: Plan, used_tokens: float) -> Forecast:
        return forecast_of(self.shape, self.nodes(plan.memory_bytes), self.wishes, plan, used_tokens)

    def token_seconds(self, plan: Plan, used_tokens: int) -> dict[str, float]:
        return token_seconds_of(self.shape, self.nodes(plan.memory_bytes), self.wishes, plan, used_tokens)

    def engine_options(self, plan: Plan, memory: MemoryLimit) -> EngineOptions:
        return EngineOptions(
            self.model.path,
            plan.context_tokens,
            plan.threads,
            plan.kv_type,
            self.wishes.parallel,
            memory=memory,
            reading=plan.reading,
            prompt_cost=prompt_cost_of(self.shape, self.nodes(plan.memory_bytes), self.wishes, plan),
            cache_bytes=self.wishes.cache_bytes,
            speculation=self.wishes.speculation,
            gpu=plan.gpu,
            kv_codec=self.wishes.kv_codec,
            sparse=plan.sparse,
            spills_kv=plan.spills_kv,
        )


def survey(
    model: LocalModel, wishes: Wishes, named_by_up: bool, memory_bytes: int, is_quiet: bool, peers_shape: Shape | None
) -> Survey:
    """Blocks: it reads the file as it is now, and may measure the machine. Only the first time, unless quiet."""
    if not (peers_shape or model.is_here):
        raise UserError(f"{model.path} is gone: put it back, or choose a model from `edgeserve models`.")
    shape = peers_shape or read_shape(model.path)
    if wishes.context and not named_by_up:
        wishes = replace(wishes, context=min(wishes.context, shape.trained_context))
    if not named_by_up:
        wishes = replace(wishes, speculation=replace(wishes.speculation, model_path=None))
    node = local_node(None if peers_shape else model.path, memory_bytes, renew=is_quiet)
    return Survey(model, shape, node, wishes, not named_by_up)
