"""A plan in force while nodes, links and memory change: how it fares, and when to leave it. Pure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from edgeserve.engine.records import PromptCost
from edgeserve.placement.costs.facts import Facts
from edgeserve.placement.costs.members import Members
from edgeserve.placement.costs.splits import Costs
from edgeserve.placement.nodes import Node
from edgeserve.placement.planner import make_plan
from edgeserve.placement.records import Forecast, Plan, Wishes
from edgeserve.placement.shape.records import Shape

# How long another plan must stay better. That doubles with each change, until there has been none for a while.
LEAST_WAIT_SECONDS, MOST_WAIT_SECONDS, SETTLED_SECONDS = 2.0, 128.0, 600.0


@dataclass(frozen=True)
class Patience:
    """What `should_replan` keeps from one call to the next."""

    # When the better plan will have waited long enough. None while there is none.
    due_at: float | None = None
    changed_at: float = -math.inf
    wait_seconds: float = LEAST_WAIT_SECONDS


def should_replan(old: Plan | None, new: Plan, patience: Patience, now: float) -> tuple[bool, Patience]:
    """`old` is from `reassess`, and `new` from `next_plan`."""
    if old is None:
        return True, replace(patience, due_at=None)
    # Only the challenger bears a margin, so there is a band in which neither of two plans displaces the other.
    if (old.nodes, old.spans) == (new.nodes, new.spans) or not (new.forced or new.score < old.request_seconds):
        return False, replace(patience, due_at=None)
    settled = new.forced or now - patience.changed_at > SETTLED_SECONDS
    wait = LEAST_WAIT_SECONDS if settled else patience.wait_seconds
    due_at = now + wait if patience.due_at is None else patience.due_at
    if now < due_at:
        return False, replace(patience, due_at=due_at)
    return True, Patience(None, now, min(2 * wait, MOST_WAIT_SECONDS))


def next_plan(shape: Shape, nodes: Sequence[Node], wishes: Wishes, plan: Plan) -> Plan:
    """The best one with the context of `plan`, on which open streams count."""
    return make_plan(shape, _as_found(nodes, plan), replace(wishes, context=plan.context_tokens))


def reassess(shape: Shape, nodes: Sequence[Node], wishes: Wishes, plan: Plan) -> Plan | None:
    """The same placement, as things are now. None if a node that it uses is gone, or no longer has the room."""
    costs = _costs(shape, nodes, wishes, plan)
    if not costs or max(costs.lacking_bytes(plan.spans).values()) > 0:
        return None
    now = replace(costs.plan(plan.spans), sending_seconds=0.0)
    return replace(now, forced=True, remarks=plan.remarks) if plan.forced else now


def retuned(shape: Shape, nodes: Sequence[Node], wishes: Wishes, plan: Plan) -> Plan | None:
    """As `reassess`, but with the best that a new context alone can make of the GPUs."""
    costs = _costs(shape, nodes, wishes, plan) if plan.gpu.shares and not plan.elsewhere else None
    return reassess(shape, nodes, wishes, replace(plan, gpu=costs.retuned(plan.spans))) if costs else None


def forecast_of(shape: Shape, nodes: Sequence[Node], wishes: Wishes, plan: Plan, used_tokens: float) -> Forecast:
    """In the memory that the plan was made for. `nodes` has all that it uses."""
    used = min(max(round(used_tokens), 1), plan.context_tokens)
    return _as_planned(shape, nodes, wishes, plan).forecast(plan.spans, used)


def token_seconds_of(shape: Shape, nodes: Sequence[Node], wishes: Wishes, plan: Plan, used: int) -> dict[str, float]:
    """The parts of a decoded token's time. All that workers compute is under "workers"."""
    costs = _as_planned(shape, nodes, wishes, plan)
    parts = {str(name): seconds for name, seconds in costs.pace(plan.spans, used).decode.parts.items()}
    whole = sum(parts.values())
    for span in plan.spans:
        for name, seconds in costs.facts.workers[span.node].pace(span, used).decode.parts.items():
            parts[name] -= seconds
    return {"network": 0.0} | parts | {"workers": whole - sum(parts.values())}


def prompt_cost_of(shape: Shape, nodes: Sequence[Node], wishes: Wishes, plan: Plan) -> PromptCost:
    """Without the disk, whose time is a batch's and not a token's. `nodes` has all that the plan uses."""
    costs, context = _as_planned(shape, nodes, wishes, plan), plan.context_tokens
    # A prompt's average position is half its length.
    first, last = (costs.pace(plan.spans, used).prompt.parts for used in (1, 2 * context))
    seconds = first["context"] + last["compute"] + last.get("network", 0) + last.get("gpu_misses", 0)
    return PromptCost(seconds, (last["context"] - first["context"]) / context)


def _as_found(nodes: Sequence[Node], plan: Plan) -> list[Node]:
    """Workers have their tensors. A running engine keeps its floor here, however little memory is left."""
    here, *peers = nodes
    if not plan.elsewhere:
        # Experts that a unified GPU holds are part of that floor, but another plan can do without them.
        optional = sum(share.expert_bytes for share in plan.gpu.shares if share.unified)
        here = here.with_memory(max(here.cpu.memory_bytes, plan.floor_bytes - optional))
    held = {node.name: sum(share.weight_bytes for share in plan.shares if share.node == node.name) for node in nodes}
    return [replace(node, kept_bytes=max(node.kept_bytes, held[node.name])) for node in (here, *peers)]


def _costs(shape: Shape, nodes: Sequence[Node], wishes: Wishes, plan: Plan) -> Costs | None:
    members = Members(_as_found(nodes, plan))
    # This node's name may have changed, as when the pool starts.
    host = next((peer for peer in members.peers if peer.name == plan.host), None) if plan.elsewhere else members.here
    if not (host and (plan.elsewhere or {gpu.name for gpu in host.gpus}.issuperset(plan.gpu.names))):
        return None
    wishes = wishes if plan.elsewhere else replace(wishes, threads=plan.threads, gpu_plan=plan.gpu)
    costs = Costs(Facts(shape, members, wishes, plan.context_tokens), host)
    return costs if all(share.node in costs.links for share in plan.shares) else None


def _as_planned(shape: Shape, nodes: Sequence[Node], wishes: Wishes, plan: Plan) -> Costs:
    costs = _costs(shape, nodes, wishes, plan)
    assert costs, "a node of the plan is missing"
    return Costs(costs.facts, costs.host.with_memory(plan.memory_bytes))
