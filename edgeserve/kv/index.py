"""Which pages are stored where, and which to evict: those least worth their bytes. Pure."""

from collections.abc import Container
from dataclasses import dataclass
from enum import IntEnum, auto

import numpy as np

from edgeserve.kv.reuse import History, Reuse

# Evicted pages are remembered, or a kind of page that is evicted early could never show that it is used again.
_MOST_FORGOTTEN = 20_000
_MARGIN = 0.03


class Tier(IntEnum):
    RAM = auto()
    SSD = auto()


@dataclass
class _Entry:
    # The time that it saves for each byte, as a multiple of what the first page of a text does.
    worth: float
    history: History
    used_at: float


class Index:
    def __init__(self) -> None:
        self.sizes: dict[Tier, dict[bytes, int]] = {tier: {} for tier in Tier}
        self.bytes = dict.fromkeys(Tier, 0)
        self._entries: dict[bytes, _Entry] = {}
        self._reuse = Reuse()

    def __contains__(self, name: bytes) -> bool:
        return any(name in sizes for sizes in self.sizes.values())

    def describe(self, name: bytes, worth: float, history: History, now: float) -> None:
        """Before a page is first added."""
        self._entries.setdefault(name, _Entry(worth, history, now)).worth = worth
        if len(self._entries) > sum(map(len, self.sizes.values())) + _MOST_FORGOTTEN:
            forgotten = [other for other in self._entries if other not in self and other != name]
            for other in forgotten[: len(forgotten) // 2]:
                entry = self._entries.pop(other)
                self._reuse.observe(entry.history, now - entry.used_at, hit=False)

    def add(self, tier: Tier, name: bytes, size: int) -> None:
        self.remove(tier, name)
        self.sizes[tier][name] = size
        self.bytes[tier] += size

    def remove(self, tier: Tier, name: bytes) -> None:
        self.bytes[tier] -= self.sizes[tier].pop(name, 0)

    def used_elsewhere(self, name: bytes, at: float) -> None:
        self._entries[name].used_at = max(at, self._entries[name].used_at)

    def clear(self) -> None:
        self._entries.clear()
        for tier, sizes in self.sizes.items():
            sizes.clear()
            self.bytes[tier] = 0

    def touch(self, name: bytes, now: float, worth: float) -> None:
        """A request has this page's text, whether or not the page is still stored."""
        if entry := self._entries.get(name):
            self._reuse.observe(entry.history, now - entry.used_at, hit=True)
            entry.history, entry.used_at, entry.worth = History.REUSED, now, worth

    def victims(self, tier: Tier, limit_bytes: int, now: float, spared: Container[bytes] = ()) -> list[bytes]:
        """Those that must go for the tier to be within the limit, and a few more: ranking looks at every page."""
        if (excess := self.bytes[tier] - limit_bytes) <= 0:
            return []
        sizes, chosen = self.sizes[tier], []
        excess += int(max(0, limit_bytes) * _MARGIN)
        for name in self.least_valuable_first(now) if limit_bytes > 0 else sizes:
            if excess > 0 and name in sizes and name not in spared:
                chosen.append(name)
                excess -= sizes[name]
        return chosen

    def least_valuable_first(self, now: float) -> list[bytes]:
        names, entries = list(self._entries), self._entries.values()
        ages = now - np.array([entry.used_at for entry in entries])
        chances = self._reuse.chances(np.fromiter((entry.history for entry in entries), np.intp), ages)
        return [names[place] for place in np.lexsort((-ages, chances * [entry.worth for entry in entries])).tolist()]
