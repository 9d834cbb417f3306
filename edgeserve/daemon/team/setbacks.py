"""Peers that have failed a plan while they still count as alive. They are left out for a while."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from edgeserve.engine.supervision.process import Interrupted
from edgeserve.pool.records import Peer

# The time doubles with each failure, until there has been none for the longest.
LEAST_SECONDS, MOST_SECONDS = 10.0, 600.0


@dataclass(frozen=True)
class _Setback:
    visit: int
    reason: str
    seconds: float
    until: float


class Setbacks:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._last: dict[str, _Setback] = {}

    def blame(self, peers: Iterable[Peer], reason: str) -> Interrupted:
        now = self._clock()
        for peer in peers:
            # All of a plan's requests fail together, and that is one failure.
            if not self.reason(peer):
                last = self._of(peer)
                seconds = 2 * last.seconds if last and now < last.until + MOST_SECONDS else LEAST_SECONDS
                seconds = min(seconds, MOST_SECONDS)
                self._last[peer.id] = _Setback(peer.visit, reason, seconds, now + seconds)
        return Interrupted(reason)

    def pardon(self, peers: Iterable[Peer]) -> bool:
        """Takes back those that have failed only once. Whether there were any."""
        first = [peer.id for peer in peers if self.reason(peer) and self._last[peer.id].seconds == LEAST_SECONDS]
        for node in first:
            self._last[node] = replace(self._last[node], until=self._clock())
        return bool(first)

    def reason(self, peer: Peer) -> str | None:
        """Why it is left out now. One that has been away since starts afresh."""
        return last.reason if (last := self._of(peer)) and self._clock() < last.until else None

    def _of(self, peer: Peer) -> _Setback | None:
        return last if (last := self._last.get(peer.id)) and last.visit >= peer.visit else None
