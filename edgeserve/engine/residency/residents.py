"""The sequences in the KV cache. A finished one rests there for the next turn, and is saved as pages before it goes."""

import time
from collections.abc import Iterator

from edgeserve.engine.llama import Context
from edgeserve.engine.pace import Pace
from edgeserve.engine.residency.borrowing import Borrowing, Inquiry
from edgeserve.engine.residency.resident import Resident
from edgeserve.engine.residency.restoring import Restorer
from edgeserve.engine.residency.saving import Saver
from edgeserve.engine.sliding import Window
from edgeserve.kv.coder import Coder
from edgeserve.kv.pages import SHORTEST_TURN, Chain, Page
from edgeserve.kv.reuse import History
from edgeserve.kv.routes import Costs, Layout, Offer, Route, find_route
from edgeserve.kv.tiers import Tiers
from edgeserve.kv.vault import Bytes

# Where experts could use the memory, this much is kept beside the longest sequence, for side requests.
_SIDE_REQUEST_CELLS = 2048
_CELLS_WORTH_PREPARING = 2048
# Reading the weights once more costs about as much as this many tokens. From the disk, it costs a whole batch.
_TOKENS_FOR_A_BATCH = 32


class Residents:
    def __init__(self, context: Context, tiers: Tiers, pace: Pace, kv_format: str, coder: Coder) -> None:
        self._context, self._tiers, self._pace, self._coder = context, tiers, pace, coder
        self.layout, self._costs = context.sequences.layout, Costs(tiers.restore_seconds, pace.seconds)
        self.borrowing = Borrowing(kv_format, self.layout, tiers, self._costs, coder)
        self._saver = Saver(context, tiers, pace, coder)
        self._restorer = Restorer(context, tiers, self._costs, coder, self._saver, self.make_room)
        self._token_bytes = 0.0
        self._by_slot: dict[int, Resident] = {}

    def route(self, chain: Chain) -> Route:
        offers = []
        for slot, resident in self._by_slot.items():
            tokens = min(resident.length, chain.common_length(resident.chain))
            offers.append(Offer(slot, tokens, tokens == resident.length and resident.resting_since is not None))
        return find_route(chain, self.layout, offers, self._costs)

    def running_cells(self) -> int:
        running = (slot for slot, resident in self._by_slot.items() if resident.resting_since is None)
        return self._context.sequences.cells.used_by(running)

    def shared_with_running(self, route: Route) -> int:
        return route.taken.tokens if route.taken and self._by_slot[route.taken.slot].resting_since is None else 0

    def seat(self, chain: Chain, prompt_tokens: int, inquiry: Inquiry | None) -> Resident:
        """There must be a slot on which no request runs."""
        route, transfer = self.route(chain), None
        if inquiry:
            tokens = self._context.batch_tokens if self._context.footprint.experts_are_short else _TOKENS_FOR_A_BATCH
            route, transfer = self.borrowing.begin(inquiry, chain, route, self._pace.seconds(0, tokens))
        resident = Resident(self._slot_for(route.taken), chain, prompt_tokens, transfer=transfer)
        self._by_slot[resident.slot] = resident
        self._restorer.follow(resident, route)
        cells = route.reused_tokens - resident.length
        if resident.to_restore and cells > _CELLS_WORTH_PREPARING and self.make_room(cells):
            self._context.footprint.prepare_cells(self._context.sequences.cells.used, cells)
        if 2 * route.reused_tokens > len(chain):
            resident.history = History.CONTINUED
        if self.layout is not Layout.RANGES:
            resident.checkpoints_due = chain.checkpoint_places(whole=self.layout is Layout.SNAPSHOTS)
            resident.checkpoints_due.add(chain.last_cut(route.known_tokens))
        self._tiers.touch({page.name: self._saver.worth(page) for page in (*chain.pages, *route.stored)})
        return resident

    def restore(self, resident: Resident, until: float) -> None:
        self._restorer.restore(resident, until)

    def advance(self, resident: Resident, tokens: int) -> None:
        """After that many more have been computed."""
        if resident.private_tokens:
            resident.private_tokens += tokens
            return
        resident.length += tokens
        self._saver.save_what_is_due(resident)
        if not self._token_bytes and self.layout is not Layout.SNAPSHOTS and resident.chain.last_cut(resident.length):
            self._measure(resident.slot, resident.chain.pages[0])

    def slide(self, resident: Resident, window: Window) -> None:
        """Drops the tokens that its next one does not see."""
        end, prompt = resident.end, window.prompt_tokens
        if resident.to_restore or (dropped := window.dropped_at(end)) == resident.dropped:
            return
        if not resident.dropped:
            resident.length, resident.chain = prompt, resident.chain.first(prompt)
            resident.saved_pages = min(resident.saved_pages, len(resident.chain.pages))
        resident.private_tokens, resident.dropped = end - prompt, dropped
        self._context.sequences.cut_out(resident.slot, prompt, prompt + dropped, end)

    def page_sizes(self) -> dict[bytes, int]:
        """Of the pages in the KV cache, roughly. Safe to call from another thread while a batch is computed."""
        token_bytes = self._token_bytes / self._coder.ratio
        return {page.name: int((page.end - page.start) * token_bytes) for _, page in self._whole_pages()}

    def copy_page(self, name: bytes) -> Bytes | None:
        for slot, page in self._whole_pages():
            if page.name == name:
                data = self._context.sequences.get_page(slot, page, self._tiers.has_room)
                return None if data is None else self._coder.pack_page(data)
        return None

    def rest(self, resident: Resident) -> None:
        """Its request has ended, or gives way."""
        resident.end_transfer()
        if resident.private_tokens:
            self.rest_on_prompt(resident)
            return
        if not resident.length or (resident.to_restore and self.layout is not Layout.RANGES):
            self.drop(resident)
            return
        resident.resting_since, resident.has_unsaved_end = time.monotonic(), True
        if self.layout is not Layout.RANGES:
            self._saver.save_checkpoint(resident)

    def lend_slot(self) -> Resident:
        """An empty one, which counts as running until it is dropped. There must be a slot on which no request runs."""
        resident = Resident(self._slot_for(None), Chain(b"", (), ()), 0)
        self._by_slot[resident.slot] = resident
        self._context.sequences.drop(resident.slot)
        return resident

    def rest_on_prompt(self, resident: Resident) -> None:
        """Its slot holds more than its chain. State cannot go back, so then only its pages are kept."""
        resident.private_tokens = resident.dropped = 0
        if self.layout is Layout.RANGES:
            self._context.sequences.branch(resident.slot, resident.slot, resident.length)
            self.rest(resident)
        else:
            self._evict(resident)

    def drop(self, resident: Resident) -> None:
        resident.end_transfer()
        self._context.sequences.drop(resident.slot)
        del self._by_slot[resident.slot]

    def make_room(self, cells: int) -> bool:
        """Evicts resting sequences. False if the running ones leave too little."""
        sequences, wanted = self._context.sequences, self._cells_allowed(cells)
        while sequences.cells.used + cells > wanted and (resting := self._resting()):
            self._evict(resting[0])
        return sequences.cells.used + cells <= sequences.capacity

    def free_cells(self, most: int) -> int:
        """Of that many, those for which no sequence would be evicted."""
        allowed = self._cells_allowed(most) if self._resting() else self._context.sequences.capacity
        return min(most, allowed - self._context.sequences.cells.used)

    def _cells_allowed(self, added: int) -> int:
        sequences, footprint = self._context.sequences, self._context.footprint
        if sequences.cells.used + added <= footprint.cells_touched or not footprint.experts_are_short:
            return sequences.capacity
        longest = max((resident.end - resident.dropped for resident in self._by_slot.values()), default=0)
        return min(sequences.capacity, longest + _SIDE_REQUEST_CELLS)

    def save_some(self) -> bool:
        """A short step, for when the engine is idle. False once all is saved."""
        return any(map(self._saver.save_next_page, reversed(self._resting())))

    def evict_all(self, save: bool) -> None:
        """Those that rest."""
        for resident in self._resting():
            self._evict(resident) if save else self.drop(resident)

    def _resting(self) -> list[Resident]:
        """The first to go comes first: a sequence's chance of being continued falls with its age."""
        now, resting = time.monotonic(), [r for r in self._by_slot.values() if r.resting_since is not None]
        return sorted(resting, key=lambda resident: resident.length / (now - (resident.resting_since or 0) + 1))

    def _slot_for(self, taken: Offer | None) -> int:
        """The source's, if next to nothing of that would be left behind. Else one that is free or least missed."""
        source = self._by_slot[taken.slot] if taken else None
        if taken and source and source.resting_since is not None and source.length - taken.tokens < SHORTEST_TURN:
            return taken.slot
        if free := set(range(self._context.parallel)) - self._by_slot.keys():
            return min(free)
        victim = self._resting()[0]
        self._saver.save_whole(victim)
        return victim.slot

    def _whole_pages(self) -> Iterator[tuple[int, Page]]:
        for resident in list(self._by_slot.values()) if self.layout is not Layout.SNAPSHOTS else []:
            for page in resident.chain.pages[: resident.chain.pages_within(resident.length)]:
                yield resident.slot, page

    def _measure(self, slot: int, page: Page) -> None:
        def note(size: int) -> bool:
            self._token_bytes = size / (page.end - page.start)
            return False

        self._context.sequences.get_page(slot, page, note)

    def _evict(self, resident: Resident) -> None:
        self._saver.save_whole(resident)
        self.drop(resident)
