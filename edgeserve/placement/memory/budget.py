"""How the loaded models share one budget, and which must go to make room for another. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from edgeserve.engine.records import MemoryLimit
from edgeserve.placement.memory.machine import TEMPLATE_BYTES, server_bytes

# A model keeps its share this long after a request, since a client's next one often follows at once.
LINGER_SECONDS = 5.0
# A limit is rounded down to this, so that small drifts of the figures change nothing.
GRAIN_BYTES = 4 * 2**20
# A plan's figures are estimates, so memory that nobody wants is handed out too, up to this multiple of them.
HEADROOM = 2


@dataclass(frozen=True)
class Claim:
    """One engine. The first three figures are its plan's."""

    idle_bytes: int
    floor_bytes: int
    wanted_bytes: int
    resident_bytes: int = 0
    # None while it loads or has requests.
    unused_seconds: float | None = None

    @property
    def busy(self) -> bool:
        return self.unused_seconds is None

    @property
    def needed_bytes(self) -> int:
        """A request may fill the whole context."""
        return self.floor_bytes if self.busy else self.idle_bytes


def divide(claims: Sequence[Claim], total_bytes: int) -> list[int]:
    """Within the total, unless the engines need more even with empty caches."""
    everyone = range(len(claims))
    in_use = [index for index in everyone if (claims[index].unused_seconds or 0) < LINGER_SECONDS]
    resting = [index for index in reversed(_longest_unused(claims)) if index not in in_use]
    shares = [claim.idle_bytes for claim in claims]
    for wishes in (
        {index: claims[index].needed_bytes for index in everyone},
        {index: claims[index].wanted_bytes for index in in_use},
        *({index: claims[index].wanted_bytes} for index in resting),
        {index: claims[index].wanted_bytes * HEADROOM for index in everyone},
    ):
        # In equal parts, the most modest first, so that what it leaves goes to the others.
        for place, index in enumerate(sorted(wishes, key=lambda index: wishes[index] - shares[index])):
            part = (total_bytes - sum(shares)) // (len(wishes) - place)
            shares[index] += max(0, min(part, wishes[index] - shares[index]))
    return shares


def limits(claims: Sequence[Claim], budget_bytes: int, bound_bytes: int | None) -> list[MemoryLimit]:
    """The budget and the bound are for all engines together."""
    if bound_bytes is None:
        return [MemoryLimit(target) for target in _granted(claims, budget_bytes)]
    targets, bounds = _granted(claims, min(budget_bytes, bound_bytes)), _granted(claims, bound_bytes)
    # An engine fails below its floor. An idle one stays within its share because that is its target.
    return [
        MemoryLimit(min(target, bound), max(bound, claim.floor_bytes))
        for claim, target, bound in zip(claims, targets, bounds, strict=True)
    ]


def needed_bytes(claims: Sequence[Claim]) -> int:
    """By all our processes."""
    return server_bytes(len(claims)) + sum(claim.needed_bytes for claim in claims)


def to_unload(claims: Sequence[Claim], total_bytes: int) -> list[int] | None:
    """The idle models that must go for all our processes to fit. None if even the busy ones need too much."""
    missing = needed_bytes(claims) - total_bytes
    chosen = []
    for index in _longest_unused(claims):
        if missing > 0:
            chosen.append(index)
            missing -= claims[index].needed_bytes + TEMPLATE_BYTES
    return chosen if missing <= 0 else None


def _longest_unused(claims: Sequence[Claim]) -> list[int]:
    idle = (index for index, claim in enumerate(claims) if not claim.busy)
    return sorted(idle, key=lambda index: -(claims[index].unused_seconds or 0))


def _granted(claims: Sequence[Claim], total_bytes: int) -> list[int]:
    """Each one's share, but nothing that another has yet to give up."""
    shares = divide(claims, total_bytes)
    kept = [max(share, claim.resident_bytes) for share, claim in zip(shares, claims, strict=True)]
    granted = []
    for claim, share, own in zip(claims, shares, kept, strict=True):
        free = max(total_bytes - (sum(kept) - own), claim.resident_bytes)
        granted.append(share if free >= share else max(claim.idle_bytes, free - free % GRAIN_BYTES))
    return granted
