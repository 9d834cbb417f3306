"""Copies a sequence out of the KV cache into the tiers, as pages and checkpoints."""

from edgeserve.engine.llama import Context
from edgeserve.engine.pace import Pace
from edgeserve.engine.residency.resident import Resident
from edgeserve.kv.coder import Coder
from edgeserve.kv.pages import Page
from edgeserve.kv.reuse import History
from edgeserve.kv.routes import Layout
from edgeserve.kv.tiers import Tiers
from edgeserve.kv.vault import Bytes

# Pages are saved when the engine is idle, unless this many tokens would be lost with it.
_MOST_UNSAVED_TOKENS = 2048


class Saver:
    def __init__(self, context: Context, tiers: Tiers, pace: Pace, coder: Coder) -> None:
        self._context, self._tiers, self._pace, self._coder = context, tiers, pace, coder
        self._layout = context.sequences.layout

    def save_what_is_due(self, resident: Resident) -> None:
        if resident.length in resident.checkpoints_due:
            self.save_checkpoint(resident)
        while self._unsaved_tokens(resident) > _MOST_UNSAVED_TOKENS + resident.fetched_tokens:
            self.save_next_page(resident)

    def save_whole(self, resident: Resident) -> None:
        while self.save_next_page(resident):
            pass

    def save_next_page(self, resident: Resident) -> bool:
        chain = resident.chain
        if self._layout is Layout.SNAPSHOTS:
            return False
        if resident.saved_pages < chain.pages_within(resident.length):
            resident.saved_pages += 1
            self._save_page(resident, chain.pages[resident.saved_pages - 1])
        elif resident.has_unsaved_end:
            resident.has_unsaved_end = False
            self._save_page(resident, chain.page_to(resident.length))
        else:
            return False
        return True

    def save_checkpoint(self, resident: Resident) -> None:
        page = resident.chain.page_to(resident.length)
        if page.checkpoint.name not in self._tiers.index and (
            (data := self._context.sequences.get_checkpoint(resident.slot, self._tiers.can_take)) is not None
        ):
            self.store(resident, page, page.checkpoint.name, self._coder.pack_checkpoint(data))

    def store(self, resident: Resident, page: Page, name: bytes, packed: Bytes) -> None:
        history = History.GENERATED if page.end > resident.prompt_tokens else resident.history
        self._tiers.put(name, packed, self.worth(page), history)

    def worth(self, page: Page) -> float:
        """A later page costs more to compute again. But where no gap can be computed, it needs all those before it."""
        cost = self._pace.relative_cost(page.start)
        return cost if self._layout is Layout.RANGES else 1 / cost

    def _unsaved_tokens(self, resident: Resident) -> int:
        pages = resident.chain.pages
        done = self._layout is Layout.SNAPSHOTS or resident.saved_pages == len(pages)
        done = done or pages[resident.saved_pages].end > resident.length
        return 0 if done else resident.length - pages[resident.saved_pages].start

    def _save_page(self, resident: Resident, page: Page) -> None:
        if page.name not in self._tiers.index and (
            (data := self._context.sequences.get_page(resident.slot, page, self._tiers.can_take)) is not None
        ):
            self.store(resident, page, page.name, self._coder.pack_page(data))
