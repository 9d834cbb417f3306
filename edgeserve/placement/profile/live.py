"""Works out which part of the speed model the engine's own timings correct, and by how much. Pure."""

from bisect import bisect_left
from dataclasses import astuple, replace

from edgeserve.engine.gpu_records import TIMED_EVERY
from edgeserve.engine.reports import EngineStatus, Work
from edgeserve.placement.costs.predict import SpeedModel
from edgeserve.placement.nodes import Corrections
from edgeserve.placement.profile.ledger import LARGEST_CORRECTION, Timing

_FACTORS = [LARGEST_CORRECTION ** (step / 1000) for step in range(-1000, 1001)]


def timings(model: SpeedModel, before: EngineStatus, after: EngineStatus) -> dict[str, Timing]:
    """By the names of the fields of Corrections."""
    if before.pid != after.pid:
        # A new engine counts from zero.
        return {}
    found: dict[str, Timing] = {}
    for work, explain in (
        (_since(before.decode, after.decode), _decode),
        (_since(before.prompt, after.prompt), _prompt),
    ):
        if work.tokens > 0 and work.seconds > 0:
            found |= explain(model, work)
        if disk := found.get("disk"):
            model = _with(model, replace(model.node.corrections, disk=disk.seconds / disk.predicted_seconds))
    return found


def gpu_timings(model: SpeedModel, before: EngineStatus, after: EngineStatus) -> dict[str, Timing]:
    """The bus and the CPU's part are timed on a sample of misses. What is then left of decoding's time is the GPU's."""
    if before.pid != after.pid:
        return {}
    found, plain = {}, _with(model, Corrections())
    bus = min(gpu.upload_bytes_per_s for gpu in model.node.gpus if gpu.name in model.gpu.names)
    for name, rate, old, new in (
        ("upload", bus, before.gpus.timed_uploads, after.gpus.timed_uploads),
        ("misses", plain.misses_per_s, before.gpus.timed_misses, after.gpus.timed_misses),
    ):
        if (size := new[0] - old[0]) > 0 and (seconds := new[1] - old[1]) > 0:
            found[name] = Timing(seconds * TIMED_EVERY, size / rate * TIMED_EVERY)
            model = _with(model, replace(model.node.corrections, **{name: seconds * rate / size}))
    if (work := _since(before.decode, after.decode)).tokens > 0 and work.seconds > 0:
        decoding = _decode(model, work, "gpu")
        found |= {name: decoding[name] for name in decoding.keys() & {"gpu"}}
    return found


def _since(before: Work, after: Work) -> Work:
    return Work(*(new - old for old, new in zip(astuple(before), astuple(after), strict=True)))


def _with(model: SpeedModel, corrections: Corrections) -> SpeedModel:
    return replace(model, node=replace(model.node, corrections=corrections))


def _decode(model: SpeedModel, work: Work, computing: str = "decode") -> dict[str, Timing]:
    """The larger part takes the blame: putting it on the smaller one would magnify every error."""
    token = work.positions / work.tokens, work.missed_bytes / work.tokens
    # Judged without corrections, or one that had become very small would never be blamed again.
    uncorrected = _with(model, Corrections()).decode(*token)
    name = "disk" if uncorrected.parts["disk"] > uncorrected.seconds / 2 else computing

    def seconds(factor: float) -> float:
        return _with(model, replace(model.node.corrections, **{name: factor})).decode(*token).seconds * work.tokens

    factor = _FACTORS[bisect_left(_FACTORS, work.seconds, hi=len(_FACTORS) - 1, key=seconds)]
    return {name: Timing(work.seconds, work.seconds / factor)}


def _prompt(model: SpeedModel, work: Work) -> dict[str, Timing]:
    """Reads hide behind a prompt's computing or it behind them, and in the second case its time is unknown."""
    plain = _with(model, Corrections())
    if max(plain.disk_seconds(work.missed_bytes), model.disk_seconds(work.missed_bytes)) > work.seconds / 2:
        return {}
    return {"prompt": Timing(work.seconds, plain.prompt(work.positions / work.tokens).seconds * work.tokens)}
