"""How much of a GPU's memory a model may have, and when to change its plan for that. Pure."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from edgeserve.engine.gpu_records import GpuPlan
from edgeserve.placement.memory.machine import SystemMemory
from edgeserve.placement.records import Plan

# A driver's context and the scratch memory of a backend's kernels, which ggml does not report.
MOST_DRIVER_BYTES = 700 * 10**6
# After a first failure a GPU is planned with this share of what it had. After a second it is left out for a while.
SHARE_AFTER_FAILURE = 0.75
LEAST_SETBACK_SECONDS, MOST_SETBACK_SECONDS = 60.0, 3600.0
# What a change must be predicted to gain: a new context, and a new engine.
GAIN_TO_RETUNE, GAIN_TO_RELOAD = 1.03, 1.25
# A change that is not needed waits after the last such one. That doubles, until there has been none for the longest.
LEAST_WAIT_SECONDS, MOST_WAIT_SECONDS = 10.0, 600.0
# It also waits this long for a gap between requests, since open streams would pause.
SECONDS_FOR_GAP = 30.0


@dataclass(frozen=True)
class Sighting:
    """A GPU as its driver shows it."""

    name: str
    description: str
    unified: bool
    total_bytes: int
    free_bytes: int

    @property
    def memory(self) -> SystemMemory:
        return SystemMemory(self.total_bytes, self.free_bytes)

    def room_bytes(self, held_bytes: int = 0) -> int:
        """A unified GPU reports its limit on a working set. The owner's reserve is then part of the RAM's."""
        return self.total_bytes if self.unified else self.memory.room_bytes(held_bytes)


def driver_bytes(total_bytes: int, unified: bool) -> int:
    """In unified memory it shows as the process's, and is measured."""
    return 0 if unified else min(MOST_DRIVER_BYTES, total_bytes // 12)


@dataclass(frozen=True)
class Setback:
    """What a model's engine has shown by failing on GPUs. It may be the model that they cannot run."""

    most_bytes: Mapping[str, int] = field(default_factory=dict)
    until: float = -math.inf
    seconds: float = LEAST_SETBACK_SECONDS / 2

    def limit(self, name: str, now: float) -> float:
        return self.most_bytes.get(name, math.inf) if now < self.until else math.inf


def after_failure(setback: Setback, plan: GpuPlan, now: float) -> Setback:
    again = {share.name: setback.limit(share.name, now) < math.inf for share in plan.shares}
    most = {
        share.name: 0 if again[share.name] else int(share.needed_bytes * SHARE_AFTER_FAILURE) for share in plan.shares
    }
    is_recent = now < setback.until + MOST_SETBACK_SECONDS
    seconds = min(2 * setback.seconds, MOST_SETBACK_SECONDS) if is_recent else LEAST_SETBACK_SECONDS
    return Setback({**(setback.most_bytes if now < setback.until else {}), **most}, now + seconds, seconds)


def forgiven(setback: Setback, name: str) -> Setback:
    """For a GPU that was away, which explains the failure."""
    return replace(setback, most_bytes={other: size for other, size in setback.most_bytes.items() if other != name})


@dataclass(frozen=True)
class Restraint:
    """What `may_change` keeps from one call to the next."""

    wanted_since: float = math.inf
    changed_at: float = -math.inf
    wait_seconds: float = 0.0


def may_change(restraint: Restraint, is_wanted: bool, is_busy: bool, now: float) -> tuple[bool, Restraint]:
    since = min(restraint.wanted_since, now) if is_wanted else math.inf
    if (
        not is_wanted
        or now < restraint.changed_at + restraint.wait_seconds
        or (is_busy and now < since + SECONDS_FOR_GAP)
    ):
        return False, replace(restraint, wanted_since=since)
    is_recent = now < restraint.changed_at + restraint.wait_seconds + MOST_WAIT_SECONDS
    wait = min(2 * restraint.wait_seconds, MOST_WAIT_SECONDS) if is_recent else LEAST_WAIT_SECONDS
    return True, Restraint(math.inf, now, wait)


def worthwhile(kept: Plan | None, retuned: Plan | None, best: Plan | None) -> Plan | None:
    """The change to make, if any. `kept` is the plan in force, or None if it no longer fits."""
    choice = kept
    for plan, gain in ((retuned, GAIN_TO_RETUNE), (best, GAIN_TO_RELOAD)):
        if plan and (choice is None or plan.request_seconds * gain < choice.request_seconds):
            choice = plan
    return None if choice is kept else choice
