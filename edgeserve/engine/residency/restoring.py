"""Fills a sequence in the KV cache along its route: from another sequence, from the tiers and from a peer."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice

from edgeserve.engine.llama import Context
from edgeserve.engine.residency.borrowing import Transfer
from edgeserve.engine.residency.resident import Resident
from edgeserve.engine.residency.saving import Saver
from edgeserve.kv.coder import Coder
from edgeserve.kv.pages import Page
from edgeserve.kv.routes import Costs, Layout, Route, find_route
from edgeserve.kv.state import has_cells_of
from edgeserve.kv.tiers import Tiers
from edgeserve.kv.vault import Bytes


class Restorer:
    def __init__(
        self, context: Context, tiers: Tiers, costs: Costs, coder: Coder, saver: Saver, make_room: Callable[[int], bool]
    ) -> None:
        self._context, self._tiers, self._costs, self._coder = context, tiers, costs, coder
        self._layout, self._saver, self._make_room = context.sequences.layout, saver, make_room

    def follow(self, resident: Resident, route: Route) -> None:
        taken, sequences = route.taken, self._context.sequences
        resident.length, resident.to_restore = taken.tokens if taken else 0, deque(route.stored)
        if not taken:
            sequences.drop(resident.slot)
        elif not taken.can_continue:
            sequences.branch(taken.slot, resident.slot, taken.tokens)
            if self._layout is Layout.CHECKPOINTS:
                self._replace_borrowed_state(resident)

    def restore(self, resident: Resident, until: float) -> None:
        """Puts back the stored pages that come next, until that time."""
        while resident.to_restore and resident.stop == resident.length and time.monotonic() < until:
            page = resident.to_restore[0]
            if resident.transfer and resident.next_is_fetched:
                if not (resident.transfer.fetch.is_ready or resident.transfer.fetch.is_over):
                    return
                self._take_fetched(resident, resident.transfer)
                continue
            names = [upcoming.name for upcoming in islice(resident.to_restore, self._coder.pages_read_ahead)]
            restored = self._make_room(page.end - page.start) and self._from_tiers(names, partial(self._put, resident))
            if restored or self._layout is Layout.RANGES:
                resident.to_restore.popleft()
            else:
                self._start_over(resident, page)

    def _replace_borrowed_state(self, resident: Resident) -> None:
        """At once, even if pages follow and it must be put again: a sliding window cannot move over shared cells."""
        checkpoint = resident.to_restore[-1]
        put = partial(self._context.sequences.put_checkpoint, resident.slot, checkpoint.end)
        if not self._from_tiers([checkpoint.name], put):
            self._start_over(resident, checkpoint)
        elif len(resident.to_restore) == 1:
            resident.to_restore.clear()

    def _start_over(self, resident: Resident, failed: Page) -> None:
        """Pages are of no use without the state that ends them. An earlier checkpoint may still do."""
        resident.end_transfer()
        lost = failed.name not in self._tiers.index
        self.follow(resident, find_route(resident.chain, self._layout, [], self._costs) if lost else Route())

    def _take_fetched(self, resident: Resident, transfer: Transfer) -> None:
        page, is_lost = resident.to_restore[0], transfer.fetch.is_over
        is_checkpoint = self._layout is not Layout.RANGES and len(resident.to_restore) == 1

        def put(data: Bytes) -> bool:
            is_sound = is_checkpoint or has_cells_of(page, data)
            return is_sound and self._make_room(page.end - page.start) and self._put(resident, data)

        def take(packed: Bytes) -> bool:
            accepted = self._tiers.has_room(self._coder.unpacking_bytes(packed)) and self._unpacking(put)(packed)
            # Packed once more, with this node's codebook, it would lose twice.
            if accepted and self._coder.is_lossy and self._tiers.can_take(len(packed)):
                self._saver.store(resident, page, page.name, packed.copy())
            return accepted

        if not is_lost and transfer.fetch.hand_over(take):
            resident.fetched_tokens += page.end - page.start
        elif self._layout is not Layout.RANGES:
            self._start_over(resident, page)
            return
        resident.to_restore.popleft()
        transfer.awaited.remove(page.name)
        if is_lost:
            resident.to_restore = deque(other for other in resident.to_restore if other.name not in transfer.awaited)
        if is_lost or not transfer.awaited:
            resident.end_transfer()
        if is_checkpoint:
            self._saver.save_checkpoint(resident)

    def _from_tiers(self, names: Sequence[bytes], put: Callable[[Bytes], bool]) -> bool:
        return self._tiers.restore(names, self._unpacking(put), self._coder.unpacking_bytes)

    def _unpacking(self, put: Callable[[Bytes], bool]) -> Callable[[Bytes], bool]:
        return lambda packed: (data := self._coder.unpack(packed)) is not None and put(data)

    def _put(self, resident: Resident, data: Bytes) -> bool:
        page, sequences = resident.to_restore[0], self._context.sequences
        end = min(page.end, len(resident.chain) - 1)
        if self._layout is not Layout.RANGES and len(resident.to_restore) == 1:
            accepted = sequences.put_checkpoint(resident.slot, end, data)
        else:
            accepted = sequences.put_page(resident.slot, page, resident.length, end, data)
        resident.length = end if accepted else resident.length
        return accepted
