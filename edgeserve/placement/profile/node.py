"""Joins the kept ledgers, and fresh measurements where they are due, into the planner's view of this machine."""

import logging
import platform
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from edgeserve import progress
from edgeserve.engine.reports import EngineStatus
from edgeserve.engine.threads import default_threads
from edgeserve.errors import UserError
from edgeserve.models import store
from edgeserve.placement.costs.predict import SpeedModel
from edgeserve.placement.memory.gpus import Sighting
from edgeserve.placement.nodes import Corrections, Gpu, Node
from edgeserve.placement.profile import figures, shelf
from edgeserve.placement.profile.ledger import Ledger, corrected, renewed
from edgeserve.placement.profile.live import gpu_timings, timings
from edgeserve.placement.profile.subjects import Subject, cpu_for, disk_for, gpu_for
from edgeserve.placement.records import Plan
from edgeserve.placement.shape.records import Shape

_log = logging.getLogger(__name__)


class _Kept(NamedTuple):
    file: Path
    ledger: Ledger


@store.explained()
def local_node(model_path: Path | None, memory_bytes: int, renew: bool = True) -> Node:
    """Blocks for a few seconds if a measurement is due. With no model, the disk is the one that downloads go to."""
    cpu = _up_to_date(cpu_for(model_path, memory_bytes), renew, "the CPU")
    disk = _up_to_date(disk_for(model_path), renew, "the disk")
    return _node(cpu, disk, memory_bytes)


def measured_gpus(sightings: Sequence[Sighting], memory_bytes: int, renew: bool = True) -> list[Gpu]:
    """Blocks if a measurement is due. One that cannot be measured is left out."""
    gpus = []
    for seen in sightings:
        try:
            gpus.append(figures.gpu_of(_up_to_date(gpu_for(seen, memory_bytes), renew, seen.name).figures, seen))
        except (OSError, UserError) as error:
            _log.warning("%s is not used, since measuring it failed. %s", seen.name, error)
    return gpus


def with_gpus(node: Node, gpus: Sequence[Gpu]) -> Node:
    """And with what has been learnt on them, which is kept with the fastest."""
    ledger, now = shelf.load(_corrections_file(gpus)) if gpus else None, time.time()
    learnt = {name: round(ledger.correction(name, now), 2) if ledger else 1.0 for name in ("upload", "misses", "gpu")}
    return replace(node, gpus=tuple(gpus), corrections=replace(node.corrections, **learnt))


def learn_on_gpus(node: Node, shape: Shape, plan: Plan, before: EngineStatus, after: EngineStatus) -> Node:
    """As `learn`, for a plan that uses the node's GPUs. Returns the corrected node."""
    if plan.is_local and (ledger := shelf.load(file := _corrections_file(node.gpus))):
        model = SpeedModel(shape, node, plan.threads, plan.reading, plan.kv_type, plan.gpu, plan.sparse)
        shelf.save(file, corrected(ledger, gpu_timings(model, before, after), time.time()))
    return with_gpus(node, node.gpus)


def _corrections_file(gpus: Sequence[Gpu]) -> Path:
    fastest = max(gpus, key=lambda gpu: gpu.rate.weight_bytes_per_s)
    return shelf.gpu_file(fastest.name, fastest.description)


def learn(model_path: Path, shape: Shape, plan: Plan, before: EngineStatus, after: EngineStatus) -> None:
    """Corrects the kept profile by the work done between the two. Never measures, and never disturbs serving."""
    if not plan.is_local:
        # The engine's timings then include other nodes and the links to them.
        return
    try:
        cpu, disk = _kept(cpu_for(model_path, plan.memory_bytes)), _kept(disk_for(model_path))
    except (OSError, UserError):
        # The model's file is gone or has changed, which the engine reports.
        return
    if cpu and disk:
        node = _node(cpu.ledger, disk.ledger, plan.memory_bytes)
        seen = timings(
            SpeedModel(shape, node, plan.threads, plan.reading, plan.kv_type, sparse=plan.sparse), before, after
        )
        for (file, ledger), names in ((cpu, {"decode", "prompt"}), (disk, {"disk"})):
            if own := {name: seen[name] for name in names & seen.keys()}:
                shelf.save(file, corrected(ledger, own, time.time()))


def _node(cpu: Ledger, disk: Ledger, memory_bytes: int) -> Node:
    now = time.time()
    return Node(
        name=platform.node(),
        cpu=figures.cpu_of(cpu.figures, default_threads(), memory_bytes),
        disk=figures.disk_of(disk.figures),
        corrections=Corrections(
            cpu.correction("decode", now), cpu.correction("prompt", now), disk.correction("disk", now)
        ),
    )


def _kept(subject: Subject) -> _Kept | None:
    """A proper ledger while it holds, and else the one that this subject can renew."""
    for file in (subject.proper_file, subject.file):
        ledger = shelf.load(file)
        if ledger and subject.is_complete(ledger.latest) and (file == subject.file or not ledger.is_due(time.time())):
            return _Kept(file, ledger)
    return None


def _up_to_date(subject: Subject, renew: bool, name: str) -> Ledger:
    kept = _kept(subject)
    if kept and not (renew and kept.ledger.is_due(time.time())):
        return kept.ledger
    try:
        with progress.step(f"Measuring {name}", may_compile=True):
            measured = subject.measure()
    except (OSError, UserError) as error:
        if not kept:
            raise
        _log.warning("Older measurements are used, since new ones failed: %s", error)
        return kept.ledger
    ledger = renewed(kept.ledger if kept else None, measured, time.time())
    shelf.save(subject.file, ledger)
    return ledger
