"""Replays an agent's prompts against a store that has half of the room that they need."""

from collections.abc import Container, Sequence

from edgeserve.engine.pace import Pace
from edgeserve.engine.records import PromptCost
from edgeserve.kv.index import Index, Tier
from edgeserve.kv.pages import Chain
from edgeserve.kv.reuse import History

SECONDS_BETWEEN_REQUESTS = 15


class Lru(Index):
    def touch(self, name: bytes, now: float, worth: float) -> None:
        super().touch(name, now, worth)
        if name in self._entries:
            self._entries[name] = self._entries.pop(name)

    def add(self, tier: Tier, name: bytes, size: int) -> None:
        super().add(tier, name, size)
        self._entries[name] = self._entries.pop(name)

    def least_valuable_first(self, now: float) -> list[bytes]:
        return list(self._entries)


class LruFromTheEnd(Index):
    """As in stores that can use only a prefix: of the oldest request's pages, the last goes first."""

    order = -1

    def least_valuable_first(self, now: float) -> list[bytes]:
        entries = self._entries
        return sorted(entries, key=lambda name: (entries[name].used_at, self.order * entries[name].worth))


class LruFromTheStart(LruFromTheEnd):
    """Knows the costs, as ours does, but not the chances."""

    order = 1


def recompute_seconds(
    index: Index, prompts: Sequence[Sequence[int]], markers: Container[int], cost: PromptCost
) -> float:
    """Spent on pages that had been computed before. Sizes are in tokens."""
    pace, chains, seen, seconds = Pace(cost), [Chain(b"", markers, prompt) for prompt in prompts], set(), 0.0
    room = sum(page.end - page.start for page in {page for chain in chains for page in chain.pages}) // 2
    for number, chain in enumerate(chains):
        now, absent = number * SECONDS_BETWEEN_REQUESTS, [page for page in chain.pages if page.name not in index]
        history = History.CONTINUED if 2 * len(absent) < len(chain.pages) else History.OPENED
        for page in chain.pages:
            index.touch(page.name, now, pace.relative_cost(page.start))
        for page in absent:
            seconds += pace.seconds(page.start, page.end) * (page in seen)
            seen.add(page)
            index.describe(page.name, pace.relative_cost(page.start), history, now)
            index.add(Tier.SSD, page.name, page.end - page.start)
            for name in index.victims(Tier.SSD, room, now):
                index.remove(Tier.SSD, name)
    return seconds
