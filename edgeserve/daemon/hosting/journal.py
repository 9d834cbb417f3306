"""What has happened lately, for the status. That is not for the owner alone, so it holds no ids or addresses."""

import time
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from edgeserve.pool.pool import Pool

ENTRIES_KEPT = 50


@dataclass(frozen=True)
class Entry:
    # By the wall clock.
    at: float
    text: str
    is_trouble: bool


class Journal:
    def __init__(self) -> None:
        self.entries: deque[Entry] = deque(maxlen=ENTRIES_KEPT)

    def note(self, text: str, is_trouble: bool = False) -> None:
        self.entries.append(Entry(time.time(), text, is_trouble))

    async def follow(self, pool: "Pool") -> None:
        """Notes the peers that come and go, until it is cancelled."""
        before: dict[str, str] = {}
        async for peers in pool.changes():
            now = {peer.id: peer.name for peer in peers if peer.alive}
            for node in now.keys() - before.keys():
                self.note(f"The peer {now[node]} is here.")
            for node in before.keys() - now.keys():
                self.note(f"The peer {before[node]} has gone.", is_trouble=True)
            before = now
