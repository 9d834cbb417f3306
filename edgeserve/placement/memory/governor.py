"""How much memory our processes may hold together, as the owner's programs come and go. Pure.

It steers by the room (what is available, plus what we hold, less the owner's reserve), which stays the same while our
own caches fill or empty. It shrinks at once, and grows only into room that has stayed free for a while.
"""

from dataclasses import dataclass, replace

from edgeserve.placement.memory.machine import SystemMemory

# A program that is taking memory is expected to go on for this long, which gives the engines time to let go.
LEAD_SECONDS = 0.5
# Changes smaller than this share of the reserve are noise.
SLACK_SHARE = 0.25
# The wait before growing. It doubles each time that growing has proved hasty.
LEAST_CALM_SECONDS, MOST_CALM_SECONDS = 2.0, 64.0
HASTY_WITHIN_SECONDS = 30.0
# Each step takes half of the free room, or all of a small remainder.
GROW_EVERY_SECONDS = 1.0
# The next look comes before a program that allocates this fast could take three quarters of the reserve.
FASTEST_BYTES_PER_S = 8e9
LEAST_PAUSE_SECONDS, CALM_PAUSE_SECONDS, MOST_PAUSE_SECONDS = 0.1, 0.3, 1.0


@dataclass(frozen=True)
class Observation:
    at: float
    memory: SystemMemory
    held_bytes: int

    @property
    def room_bytes(self) -> int:
        return self.memory.room_bytes(self.held_bytes)

    @property
    def reserve_bytes(self) -> int:
        return self.memory.reserve_bytes(self.held_bytes)


@dataclass(frozen=True)
class Calm:
    """A stretch of time in which there was room to grow."""

    since: float
    least_room_bytes: int


@dataclass(frozen=True)
class Governor:
    budget_bytes: int
    # The time and room of the looks within the lead, and of one before.
    recent: tuple[tuple[float, int], ...]
    calm: Calm | None = None
    calm_seconds: float = LEAST_CALM_SECONDS
    # None once a shrink has answered for it.
    grew_at: float | None = None


def govern(governor: Governor | None, seen: Observation) -> Governor:
    """With None, starts from all the room that there is."""
    if governor is None:
        return Governor(seen.room_bytes, ((seen.at, seen.room_bytes),))
    before = governor.recent
    older = sum(at <= seen.at - LEAD_SECONDS for at, _ in before)
    governor = replace(governor, recent=(*before[max(0, older - 1) :], (seen.at, seen.room_bytes)))
    slack = int(seen.reserve_bytes * SLACK_SHARE)
    expected = max(0, seen.room_bytes - _expected_fall(governor.recent))
    if expected < governor.budget_bytes - slack:
        return _shrink(governor, seen, expected)
    if expected > governor.budget_bytes + slack:
        return _grow(governor, seen.at, expected, slack)
    return replace(governor, calm=None)


def pause_seconds(governor: Governor, seen: Observation) -> float:
    """Until the next look. Room counts as calm only if it is watched closely enough to see a short burst."""
    seconds = (seen.memory.available_bytes - seen.reserve_bytes / 4) / FASTEST_BYTES_PER_S
    return min(max(seconds, LEAST_PAUSE_SECONDS), CALM_PAUSE_SECONDS if governor.calm else MOST_PAUSE_SECONDS)


def _expected_fall(recent: tuple[tuple[float, int], ...]) -> int:
    """What was just lost, once more. Never scaled up from a short time, which would magnify noise."""
    now, room = recent[-1]
    return int(max((earlier - room) * LEAD_SECONDS / max(now - at, LEAD_SECONDS) for at, earlier in recent))


def _shrink(governor: Governor, seen: Observation, budget_bytes: int) -> Governor:
    shrunk = replace(governor, budget_bytes=budget_bytes, calm=None)
    # A budget that we were not using is given up at no cost.
    if governor.grew_at is None or budget_bytes >= seen.held_bytes:
        return shrunk
    hasty = seen.at - governor.grew_at < HASTY_WITHIN_SECONDS
    calm_seconds = min(2 * governor.calm_seconds, MOST_CALM_SECONDS) if hasty else LEAST_CALM_SECONDS
    return replace(shrunk, calm_seconds=calm_seconds, grew_at=None)


def _grow(governor: Governor, now: float, room_bytes: int, slack: int) -> Governor:
    calm = governor.calm or Calm(now, room_bytes)
    free = min(calm.least_room_bytes, room_bytes) - governor.budget_bytes
    if now - calm.since < governor.calm_seconds:
        return replace(governor, calm=Calm(calm.since, governor.budget_bytes + free))
    step = free // 2 if free > 4 * slack else free
    # The wait has been served: the next step needs only a short one.
    going_on = Calm(now - governor.calm_seconds + GROW_EVERY_SECONDS, room_bytes)
    return replace(governor, budget_bytes=governor.budget_bytes + step, calm=going_on, grew_at=now)
