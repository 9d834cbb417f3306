"""Peers as a tier: asks them what they have of a request's text, and fetches what is worth it."""

import threading
import time
from collections.abc import Callable, Collection, Sequence
from weakref import WeakSet

from edgeserve.engine.records import PAGE_TRANSIT_BYTES
from edgeserve.kv.coder import Coder
from edgeserve.kv.fetching import Detour, Supply, find_detour
from edgeserve.kv.pages import Chain, Page
from edgeserve.kv.peers.client import Fetch, Line, Wanted
from edgeserve.kv.peers.protocol import MOST_PAGES, Sources
from edgeserve.kv.routes import Costs, Layout, Route
from edgeserve.kv.tiers import Tiers

# A request waits for answers for at most this share of the time that computing it would take.
_SHARE_TO_WAIT, _MOST_SECONDS_TO_WAIT = 0.03, 1.0
_SECONDS_TO_ANSWER, _ROUND_TRIPS_TO_ANSWER = 0.015, 3
_SECONDS_OF_GRACE = 1.0
# The rest is for this node's own pages.
_MOST_BUFFERED_BYTES, _MOST_BUFFERS = PAGE_TRANSIT_BYTES * 3 // 4, 8


class Inquiry:
    """What peers have of one text. Threads bring their answers."""

    def __init__(self, lines: Sequence[Line], chain: Chain, seconds: float, notify: Callable[[], None]) -> None:
        self._lines, self._notify, self._until = lines, notify, time.monotonic() + seconds
        self._pages, self._digests = chain.pages[:MOST_PAGES], chain.digests[:MOST_PAGES]
        self._sizes: dict[Line, dict[bytes, int]] = {}
        self._left: set[Line] = set()
        for line in lines:
            threading.Thread(target=self._ask, args=[line], daemon=True).start()

    @property
    def is_settled(self) -> bool:
        last = self._pages[-1]
        has_all = any(last.name in sizes or last.checkpoint.name in sizes for _, sizes in self.answers())
        return has_all or len(self._sizes) == len(self._lines) or time.monotonic() > self._until

    def answers(self) -> list[tuple[Line, dict[bytes, int]]]:
        return [(line, sizes) for line, sizes in self._sizes.copy().items() if sizes and line not in self._left]

    def keep_only(self, nodes: Collection[str]) -> None:
        self._left.update(line for line in self._lines if line.peer.node not in nodes)

    def _ask(self, line: Line) -> None:
        named = (
            pair
            for page, sizes in zip(self._pages, line.sizes(self._digests), strict=False)
            for pair in zip((page.name, page.checkpoint.name), sizes, strict=True)
        )
        self._sizes[line] = {name: size for name, size in named if size}
        self._notify()


class Transfer:
    """A fetch, and the memory that is set aside for it."""

    def __init__(self, node: str, fetch: Fetch, pages: Sequence[Page], give_back: Callable[[], None]) -> None:
        self.node, self.fetch, self.give_back = node, fetch, give_back
        self.awaited = {page.name for page in pages}


class Borrowing:
    def __init__(self, kv_format: str, layout: Layout, tiers: Tiers, costs: Costs, coder: Coder) -> None:
        self._coder = coder
        self._kv_format, self._layout, self._tiers, self._costs = kv_format, layout, tiers, costs
        self._inquiries: WeakSet[Inquiry] = WeakSet()
        self._transfers: WeakSet[Transfer] = WeakSet()
        self._news = threading.Event()

    def inquire(self, sources: Sources, chain: Chain, compute_seconds: float) -> Inquiry | None:
        """None if no answer could come in time to matter."""
        seconds = min(_SHARE_TO_WAIT * compute_seconds, _MOST_SECONDS_TO_WAIT)
        lines = [
            Line(sources, peer, self._kv_format)
            for peer in sources.peers
            if _SECONDS_TO_ANSWER + _ROUND_TRIPS_TO_ANSWER * peer.round_trip_s < seconds
        ]
        if not (lines and chain.pages):
            return None
        self._inquiries.add(inquiry := Inquiry(lines, chain, seconds, self._news.set))
        return inquiry

    def keep_only(self, nodes: Collection[str]) -> None:
        for inquiry in self._inquiries:
            inquiry.keep_only(nodes)
        for transfer in self._transfers:
            if transfer.node not in nodes:
                transfer.fetch.close()

    def wait_for_news(self, seconds: float) -> None:
        self._news.wait(seconds)
        self._news.clear()

    def begin(
        self, inquiry: Inquiry, chain: Chain, local: Route, batch_seconds: float
    ) -> tuple[Route, Transfer | None]:
        """The best route, and the transfer that it needs."""
        choices = []
        for line, sizes in inquiry.answers():
            ahead, handled = _buffers(sizes.values(), self._coder.size_margin)[1], self._coder.handled_bytes_per_s
            supply = Supply(sizes, line.peer.bytes_per_s, line.peer.round_trip_s, ahead, handled)
            if detour := find_detour(chain, self._layout, local, supply, self._costs, batch_seconds):
                choices.append((detour, line, sizes))
        if not choices:
            return local, None
        detour, line, sizes = max(choices, key=lambda choice: choice[0].saved_seconds)
        size, count = _buffers([sizes[page.name] for page in detour.fetched], self._coder.size_margin)
        if not self._tiers.reserve(size * count):
            return local, None
        fetch = Fetch(line, self._wanted(chain, local, detour), size, count, self._news.set, self._coder)
        transfer = Transfer(line.peer.node, fetch, detour.fetched, lambda: self._tiers.release(size * count))
        self._transfers.add(transfer)
        return detour.route, transfer

    def _wanted(self, chain: Chain, local: Route, detour: Detour) -> list[Wanted]:
        wanted = []
        for page in detour.fetched:
            index = chain.pages_within(page.end) - 1
            start = min(local.reused_tokens, detour.fetched[0].start)
            seconds = _SECONDS_OF_GRACE + self._costs.compute_seconds(start, page.end)
            wanted.append(Wanted(chain.digests[index], page.name != chain.pages[index].name, seconds))
        return wanted


def _buffers(sizes: Collection[int], margin: float) -> tuple[int, int]:
    """Their size and number. The size of a page that is still in the peer's engine is an estimate."""
    size = int(max(sizes) * margin) + (1 << 16)
    return size, max(1, min(_MOST_BUFFERED_BYTES // size, _MOST_BUFFERS, len(sizes)))
