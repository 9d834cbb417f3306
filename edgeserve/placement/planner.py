"""Decides which node runs the engine, which layers go to workers, and how long the context is. Pure."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from edgeserve.engine.records import MOST_REMOTES
from edgeserve.errors import UserError
from edgeserve.placement.costs.facts import Facts
from edgeserve.placement.costs.layout import DoesNotFit, context_choices, longest_context
from edgeserve.placement.costs.members import Members
from edgeserve.placement.costs.splits import Costs, Spans, too_many
from edgeserve.placement.nodes import Node
from edgeserve.placement.records import Plan, Wishes
from edgeserve.placement.search import best_split, fullest
from edgeserve.placement.shape.records import Shape
from edgeserve.placement.split import Split
from edgeserve.sizes import describe_bytes

__all__ = ["DoesNotFit", "make_plan"]

# Beside this node, only the peers that look best at a glance are tried as hosts.
MOST_OTHER_HOSTS = 3
# A GPU holds its whole context from the start. Where a longer one does not fit there, this is what agents need.
AGENT_CONTEXT_TOKENS = 32768

# For a length of context.
FactsAt = Callable[[int], Facts]


def make_plan(shape: Shape, nodes: Sequence[Node], wishes: Wishes) -> Plan:
    """The first node is this one, and the others are its peers."""
    members = Members(nodes)
    plan = _plan(shape, members, wishes)
    is_fixed = wishes.context or plan.context_tokens <= AGENT_CONTEXT_TOKENS
    if is_fixed or not plan.context_bytes.ram or not any(node.gpus for node in members.all):
        return plan
    shorter = _plan(shape, members, replace(wishes, context=AGENT_CONTEXT_TOKENS))
    return shorter if shorter.gpu.shares and shorter.score < plan.score else plan


def _plan(shape: Shape, members: Members, wishes: Wishes) -> Plan:
    def facts_at(context: int) -> Facts:
        return Facts(shape, members, wishes, context)

    if wishes.split:
        return _forced(facts_at, wishes.split)
    return _fastest(facts_at) if members.peers else _longest(facts_at, members.here, ())


def _fastest(facts_at: FactsAt) -> Plan:
    any_length = facts_at(0)
    shape, wishes, here = any_length.shape, any_length.wishes, any_length.members.here

    def lacking_bytes(context: int) -> int:
        return min(max(costs.lacking_bytes(fullest(costs)).values()) for costs in _hosts(facts_at(context)))

    try:
        # This node's own, so that it can go on alone if a peer is lost.
        context = _longest(facts_at, here, ()).context_tokens
    except DoesNotFit:
        context = wishes.context or context_choices(shape, wishes)[0]
        with suppress(DoesNotFit):
            context = wishes.context or longest_context(shape, wishes, lacking_bytes)
    if not (found := best_split(_hosts(facts_at(context)))):
        return _longest(facts_at, here, ())
    costs, spans = found
    return _longest(facts_at, costs.host, spans) if costs.elsewhere else costs.plan(spans)


def _hosts(facts: Facts) -> list[Costs]:
    members = facts.members
    able = [node for node in members.all if members.copy_seconds(facts.shape, node) is not None]
    others = [Costs(facts, node) for node in able if facts.wishes.may_forward and node is not members.here]
    others.sort(key=lambda costs: (min(map(costs.score, [(), fullest(costs)])), costs.host.name))
    own = [Costs(facts, members.here)] if members.here in able or not others else []
    return own + others[:MOST_OTHER_HOSTS]


def _longest(facts_at: FactsAt, host: Node, spans: Spans) -> Plan:
    def lacking_bytes(context: int) -> int:
        return max(Costs(facts_at(context), host).lacking_bytes(spans).values())

    any_length = facts_at(0)
    return Costs(facts_at(longest_context(any_length.shape, any_length.wishes, lacking_bytes)), host).plan(spans)


def _forced(facts_at: FactsAt, split: Split) -> Plan:
    """What a peer cannot take stays here, since peers come and go while the setting stays."""
    shape, wishes = facts_at(0).shape, facts_at(0).wishes
    _check(shape, split)
    least = facts_at(wishes.context or context_choices(shape, wishes)[0])
    host, spans, remarks = least.members.here, list(split.spans), []
    for name in [split.host] if split.host else dict.fromkeys(span.node for span in spans):
        node = least.members.named(name)
        if node and not split.host:
            spans = [replace(span, node=node.name) if span.node == name else span for span in spans]
        objection = _objection(least, node, tuple(spans)) if node else "no peer of that name can be used now"
        if objection:
            remarks.append(f"What --split gives to {name} stays here: {objection}.")
        if objection or node is host:
            spans = [span for span in spans if span.node != (node.name if node else name)]
        elif node and split.host and wishes.may_forward:
            host = node
    plan = _longest(facts_at, host, tuple(spans))
    return replace(plan, forced=True, remarks=(*plan.remarks, *remarks))


def _objection(facts: Facts, node: Node, spans: Spans) -> str | None:
    """With no spans, to its running the engine."""
    here = facts.members.here
    if node is here:
        return None
    if not spans and facts.members.copy_seconds(facts.shape, node) is None:
        return "it has no room on its disk for the model, or its --context, --cache or lossy options differ"
    own = tuple(span for span in spans if span.node == node.name)
    if (lacking := Costs(facts, here if spans else node).lacking_bytes(own)[node.name]) > 0:
        size = describe_bytes(lacking, round_up=True)
        return f"it lacks {size} of memory with {facts.context:,} tokens of context, so give it less or lower --context"
    return None


def _check(shape: Shape, split: Split) -> None:
    for span in split.spans:
        if span.stop > shape.layers:
            raise UserError(f"--split {span} goes too far: this model's layers are 0-{shape.layers - 1}.")
        if span.experts_only and not any(shape.by_layer[layer].expert_bytes for layer in span.layers):
            raise UserError(f"--split {span} names layers that have no experts: give them out whole, or choose others.")
    if too_many(split.spans):
        raise UserError(f"--split has more than {MOST_REMOTES} parts, counting gaps between ranges: use fewer.")
