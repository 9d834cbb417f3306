"""Where a loaded model is, for the status: each layer's experts, and what each node's memory holds."""

from collections.abc import Sequence
from typing import Any

from edgeserve.daemon.hosting.planning import Survey
from edgeserve.engine.reports import EngineStatus, KernelReport
from edgeserve.placement.costs.footprint import touched_kv_bytes
from edgeserve.placement.costs.parts import remainder
from edgeserve.placement.nodes import Node
from edgeserve.placement.records import Plan
from edgeserve.placement.shape.records import Shape


def layer_places(shape: Shape, plan: Plan, nodes: Sequence[str], kernels: KernelReport) -> list[dict[str, Any]]:
    """For each layer that has experts. `nodes` are those at work, the engine's first. None is "not known"."""
    host, *workers = nodes
    places = []
    for number in (number for number, layer in enumerate(shape.by_layer) if layer.expert_bytes):
        in_ram = kernels.experts_in_ram.get(number)
        if in_ram or not workers:
            node: str | None = host
        elif plan.elsewhere:
            # A peer that runs the engine does not say which of its workers has a layer.
            node = workers[0] if kernels.experts_in_ram and len(workers) == 1 else None
        else:
            node = next((share.node for share in plan.shares if number in share.layers), host)
        places.append({"layer": number, "node": node, "in_ram": in_ram})
    return places


def node_reports(survey: Survey, plan: Plan, host: str, engine: EngineStatus) -> list[dict[str, Any]]:
    """The engine's node as it is now, and then what its workers have set aside."""
    peers = {peer.name: peer for peer in survey.peers}
    left = remainder(survey.shape, plan.spans)
    in_use = touched_kv_bytes(left, survey.wishes, plan.context_tokens, engine.pages.engine_tokens)
    in_ram = engine.store.ram_bytes if engine.kernels.experts_in_ram else plan.expert_bytes.ram
    context = min(in_use, plan.context_bytes.ram) + engine.pages.ram_bytes
    own = peers[plan.host] if plan.elsewhere else survey.node
    reports = [_node(host, own, plan.threads, plan.trunk_bytes.ram + plan.table_bytes.ram, in_ram, context)]
    for name in () if plan.elsewhere else plan.nodes[1:]:
        shares = [share for share in plan.shares if share.node == name]
        experts = sum(share.expert_bytes for share in shares)
        trunk = sum(share.weight_bytes for share in shares) - experts
        context = sum(share.context_bytes for share in shares)
        reports.append(_node(name, peers[name], shares[0].threads, trunk, experts, context))
    return reports


def _node(name: str, node: Node, threads: int, trunk: int, experts: int, context: int) -> dict[str, Any]:
    return {
        "name": name,
        "threads": threads,
        "ram_bytes_per_s": node.cpu.bytes_per_s,
        "disk_bytes_per_s": max(rate.bytes_per_s for rate in node.disk.rates),
        "trunk_bytes": trunk,
        "expert_bytes": experts,
        "context_bytes": context,
    }
