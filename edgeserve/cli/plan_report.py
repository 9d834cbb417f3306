"""Gathers what `plan` needs from the model's source and from this machine, and plans."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import psutil

from edgeserve.daemon.claim import find_daemon
from edgeserve.daemon.processes import resident_bytes
from edgeserve.errors import UserError
from edgeserve.models.outline import outline
from edgeserve.placement.advice import advise
from edgeserve.placement.assume import assumed_usable_bytes, with_assumed_gpu
from edgeserve.placement.memory import server_bytes, usable_bytes
from edgeserve.placement.planner import DoesNotFit, make_plan
from edgeserve.placement.profile import local_node
from edgeserve.placement.records import Wishes
from edgeserve.placement.shape import shape_of
from edgeserve.settings import Settings


def plan_report(settings: Settings, assumed: Mapping[str, int]) -> dict[str, Any]:
    if not settings.model:
        raise UserError("No model is named: run `edgeserve plan MODEL`, with a name from `edgeserve models`.")
    model = outline(settings.model)
    shape = shape_of(model.header)
    wishes = Wishes(settings.context, settings.kv_type, settings.parallel, settings.threads)
    usable = usable_bytes(settings.memory, _held_bytes())
    node = local_node(model.path, usable)
    if "ram" in assumed:
        node = node.with_memory(assumed_usable_bytes(assumed["ram"], settings.memory))
    node = with_assumed_gpu(node, assumed.get("gpu", 0))
    try:
        plan = make_plan(shape, [node], wishes)
    except DoesNotFit as refusal:
        raise UserError(advise(refusal, model, node, wishes)) from None
    return plan.as_json() | {
        "server_bytes": server_bytes(models=1),
        "machine": asdict(node),
        "assumed": dict(assumed),
        "model": {
            "name": model.name,
            "architecture": shape.architecture,
            "size_bytes": model.header.whole_bytes,
            "path": model.path and str(model.path),
            "estimated": model.estimated,
        },
    }


def _held_bytes() -> int:
    """This process's, and a running daemon's: a model that is loaded next can have both."""
    pids = [os.getpid()]
    if running := find_daemon():
        with suppress(psutil.NoSuchProcess):
            pids += [running.pid, *(child.pid for child in psutil.Process(running.pid).children(recursive=True))]
    return sum(map(resident_bytes, pids))
