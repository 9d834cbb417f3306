"""Gathers what `plan` needs from the model's source, this machine and the running daemon, and plans."""

import os
import sys
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import psutil
from pydantic import TypeAdapter

from edgeserve.cli.terminal import printable
from edgeserve.daemon.access.claim import find_daemon
from edgeserve.daemon.access.client import get_json, post_as_owner
from edgeserve.daemon.hosting.processes import resident_bytes
from edgeserve.errors import UserError
from edgeserve.models.outline import outline
from edgeserve.placement.advice import advise
from edgeserve.placement.assume import Assumed, assumed_usable_bytes, with_assumed_gpus, with_assumed_peers
from edgeserve.placement.costs.members import Members
from edgeserve.placement.memory.gpus import Sighting
from edgeserve.placement.memory.machine import server_bytes, usable_bytes
from edgeserve.placement.nodes import Gpu, Node
from edgeserve.placement.planner import DoesNotFit, make_plan
from edgeserve.placement.profile import local_node, measured_gpus, with_gpus
from edgeserve.placement.profile.gpus import found_gpus
from edgeserve.placement.shape.reading import shape_of
from edgeserve.placement.speculation import with_affordable_drafts
from edgeserve.settings import Settings


def plan_report(settings: Settings, assumed: Assumed) -> dict[str, Any]:
    if not settings.model:
        raise UserError("No model is named: run `edgeserve plan MODEL`, with a name from `edgeserve models`.")
    model = outline(settings.model)
    shape = shape_of(model.header)
    usable = usable_bytes(settings.memory, _held_bytes())
    node = local_node(model.path, usable)
    if assumed.gpus is None and not assumed.unified:
        node = with_gpus(node, _gpus(settings, usable))
    node, *peers = _in_pool(node, str(model.path or settings.model))
    if assumed.ram is not None:
        node = node.with_memory(assumed_usable_bytes(assumed.ram, settings.memory))
    nodes = with_assumed_peers([with_assumed_gpus(node, assumed, settings.gpu_memory), *peers], assumed.peers)
    wishes = with_affordable_drafts(shape, settings.wishes, nodes[0])
    try:
        plan = make_plan(shape, nodes, wishes)
    except DoesNotFit as refusal:
        raise UserError(advise(refusal, model, nodes, wishes)) from None
    members = Members(nodes)
    return plan.as_json() | {
        "server_bytes": server_bytes(models=1),
        "machine": asdict(next(node for node in nodes if node.name == plan.host)),
        "pool": [_summary(node, members) for node in nodes],
        "assumed": assumed.as_json(),
        "model": {
            "name": model.name,
            "architecture": shape.architecture,
            "size_bytes": model.header.whole_bytes,
            "path": model.path and str(model.path),
            "estimated": model.estimated,
        },
    }


def _gpus(settings: Settings, usable: int) -> list[Gpu]:
    """As a running daemon sees them, since a model that it loads next can have what it holds."""
    listed = []
    with suppress(UserError):
        if settings.gpus != () and (running := find_daemon()):
            listed = get_json(f"{running.url}/edgeserve/status", running.api_key())["memory"]["gpus"]
    freed = [gpu | {"free_bytes": gpu["free_bytes"] + gpu["held_bytes"]} for gpu in listed]
    seen = [
        gpu
        for gpu in TypeAdapter(list[Sighting]).validate_python(freed)
        if gpu.name.lower() in (settings.gpus or [gpu.name.lower()])
    ]
    gpus, bound = measured_gpus(seen or found_gpus(settings.gpus), usable, renew=not seen), settings.gpu_memory
    return gpus if bound is None else [replace(gpu, memory_bytes=min(gpu.memory_bytes, bound)) for gpu in gpus]


def _in_pool(here: Node, model: str) -> list[Node]:
    """This node as a running daemon's peers know it, and those peers."""
    try:
        listed = post_as_owner("/edgeserve/pool/nodes", {"model": model})["nodes"] if find_daemon() else []
    except UserError as error:
        print(printable(f"Planning without peers. {error}"), file=sys.stderr)
        listed = []
    known, *peers = TypeAdapter(list[Node]).validate_python(listed) or [here]
    return [replace(known, cpu=here.cpu, gpus=here.gpus, disk=here.disk, corrections=here.corrections), *peers]


def _summary(node: Node, members: Members) -> dict[str, Any]:
    link = members.link(members.here, node)
    return {
        "name": node.name,
        "memory_bytes": node.cpu.memory_bytes,
        "has_model": node.has_model,
        "link": link and asdict(link),
    }


def _held_bytes() -> int:
    """This process's, and a running daemon's: a model that is loaded next can have both."""
    pids = [os.getpid()]
    if running := find_daemon():
        with suppress(psutil.NoSuchProcess):
            pids += [running.pid, *(child.pid for child in psutil.Process(running.pid).children(recursive=True))]
    return sum(map(resident_bytes, pids))
