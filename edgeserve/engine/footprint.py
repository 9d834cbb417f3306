"""Divides the engine's memory. The KV cache and pages take what they need, and the experts have the rest."""

import sys
from concurrent.futures import ThreadPoolExecutor

import psutil

from edgeserve.engine.kernels import Kernels
from edgeserve.engine.records import BATCH_TOKENS, PAGE_TRANSIT_BYTES, MemoryLimit
from edgeserve.sizes import describe_bytes
from experts.ggml.lazy_memory import Buffers
from experts.store.blocks import Pager
from experts.store.files import StoreFault

# For what Python and llama.cpp allocate between two reviews, such as a long prompt's tokens.
_SLACK_BYTES = 32 << 20
# Room is made in such steps, so that the expert cache is not resized for each token or page.
_CELL_STEP, _PAGE_STEP_BYTES = 256, 16 << 20
_WORTH_FREEING_BYTES = 64 << 20


class Footprint:
    """The process is what it holds for good, plus buffers that are touched bit by bit, plus pages, plus experts."""

    def __init__(self, limit: MemoryLimit) -> None:
        self._limit, self._process = limit, psutil.Process()
        self._kernels: Kernels | None = None
        self._pager: Pager | None = None
        self._fixed_bytes = self._page_bytes = self.unlisted_bytes = 0
        self._preparer = ThreadPoolExecutor(1)
        self.use_buffers(Buffers())

    def begin(self, kernels: Kernels | None) -> None:
        """Call while the buffers and the expert cache are untouched."""
        self._kernels, self._fixed_bytes = kernels, self.resident_bytes()
        self._pager = kernels.pager if kernels else None
        if not kernels:
            self._require(self._fixed_bytes + self._buffers.total_bytes)

    def use_buffers(self, buffers: Buffers) -> None:
        self._buffers = buffers
        # How far into the KV cache tokens may have been put, and how far memory is kept for.
        self.cells_touched = self._cells_before = self._cells_reserved = 0
        # Working memory is sized for the worst batch, and our kernels never write most of it.
        self._unwritten_bytes, self._widest_batch, self._claimed_share = buffers.bytes_at(0), 0, 0.0
        self.review()

    def limit(self, limit: MemoryLimit) -> None:
        """Any thread may call this."""
        self._limit = limit
        self.review()

    def resident_bytes(self) -> int:
        return self._process.memory_info().rss + self.unlisted_bytes

    def count_unified(self, gpu_bytes: int, resident_before: int) -> None:
        """Of the RAM that a GPU holds, some systems count all as ours, some a part and some none. We count it once."""
        own = self._kernels.weights.trunk_bytes + self._kernels.supply.cache.touched_bytes if self._kernels else 0
        self.unlisted_bytes = min(gpu_bytes, max(0, gpu_bytes + own - (self.resident_bytes() - resident_before)))
        self._fixed_bytes += self.unlisted_bytes
        self.review()

    def check_spilling(self) -> None:
        """After the first batch. The plan counted on all growing caches, but only sparse layers' can go to disk."""
        if (pager := self._pager) and sum(len(layer.rows) for layer in pager.layers) < len(self._buffers.growing):
            full_context = self._buffer_bytes(sys.maxsize, pager.least_bytes)
            self._require(self._beside_buffers_bytes() + full_context + self._least_cache_bytes)

    def expect_batch(self, tokens: int) -> None:
        """How much working memory a batch writes is known only once one of its size has run."""
        share = tokens / BATCH_TOKENS if tokens > self._widest_batch else 0
        self._widest_batch = max(self._widest_batch, tokens)
        if share != self._claimed_share:
            self._claimed_share = share
            self.review()

    def expect_cells(self, used: int, added: int, now: bool = False) -> None:
        """Before more cells are filled. The experts make way during the next batch, or else `now`."""
        # llama.cpp passes over free cells, until there are twice as many as it wants.
        skipped = min(2 * added, max(0, self.cells_touched - used))
        self._cells_before, self.cells_touched = self.cells_touched, max(self.cells_touched, used + added + skipped)
        if self.cells_touched > self._cells_reserved:
            self._cells_reserved = self.cells_touched + _CELL_STEP
            self.review(now)

    def prepare_cells(self, used: int, added: int) -> None:
        """Before many are restored. Most of that time goes to getting fresh memory, which another core can share."""
        first = self.cells_touched
        if used + added > first:
            self.expect_cells(first, used + added - first, now=True)
            if not (self._pager and self._pager.bytes_of(used + added) > self._pager.room_bytes):
                self._preparer.submit(self._buffers.fault_in, first, used + added)

    def finish_preparing(self) -> None:
        self._preparer.submit(int).result()

    def set_aside(self, size_bytes: int) -> bool:
        """For pages outside the KV cache. False if the bound does not allow that much."""
        size_bytes += -size_bytes % _PAGE_STEP_BYTES
        if size_bytes != self._page_bytes:
            if size_bytes > self._page_bytes and size_bytes > self._most_page_bytes():
                return False
            self._page_bytes = size_bytes
            self.review(now=True)
        return True

    def spare_bytes(self) -> int:
        """What the pages may have without costing any expert its place."""
        return max(0, min(self._beyond_experts_bytes(), self._most_page_bytes() - PAGE_TRANSIT_BYTES))

    def expert_room(self) -> int:
        if pager := self._pager:
            # Sparse attention's KV has its least, and then what the experts leave.
            held = min(pager.room_bytes, pager.bytes_of(self._cells_reserved))
            pager.resize(max(pager.least_bytes, held + self._beyond_experts_bytes() - PAGE_TRANSIT_BYTES))
        taken = self._taken_bytes()
        # Pages give way after this batch.
        self._require(taken - self._page_bytes + self._least_cache_bytes)
        self._unwritten_bytes = max(0, min(self._unwritten_bytes, -self._unexplained_bytes()))
        lent = max(0, self._unwritten_bytes - int(self._claimed_share * self._buffers.bytes_at(0)))
        # The bound must hold whatever comes, so only the target counts on that memory.
        return min(self._allowed_bytes + lent, self._limit.bound_bytes or sys.maxsize) - taken

    @property
    def experts_are_short(self) -> bool:
        return bool(self._kernels and self._kernels.supply.cache.is_short)

    def would_gain_by_renewing(self, cells_needed: int = 0) -> bool:
        """Whether the memory that the KV cache has touched beyond those cells is wanted, by experts or the owner."""
        freed = self._buffer_bytes(self.cells_touched) - self._buffer_bytes(cells_needed)
        cache = self._kernels.supply.cache.reserved_bytes if self._kernels else 0
        return freed > max(_WORTH_FREEING_BYTES, cache // 50) and (self.experts_are_short or self.is_over_target())

    def is_over_target(self) -> bool:
        """Even with the least expert cache."""
        return self._taken_bytes() + self._least_cache_bytes > self._allowed_bytes

    @property
    def _allowed_bytes(self) -> int:
        target, bound = self._limit.target_bytes, self._limit.bound_bytes
        return min(limit for limit in (target, bound, sys.maxsize) if limit is not None)

    @property
    def _least_cache_bytes(self) -> int:
        return self._kernels.supply.cache.least_bytes if self._kernels else 0

    def _beyond_experts_bytes(self) -> int:
        whole = self._kernels.supply.cache.whole_bytes if self._kernels else 0
        return self._allowed_bytes - self._taken_bytes() + self._page_bytes - whole

    def _buffer_bytes(self, cells: int, room_bytes: int | None = None) -> int:
        """With that much room for sparse attention's KV, or else with what it has."""
        pager = self._pager
        spilled = max(0, pager.bytes_of(cells) - (room_bytes or pager.room_bytes)) if pager else 0
        return self._unspilled_bytes(cells) - spilled

    def _unspilled_bytes(self, cells: int) -> int:
        sparse = self._kernels and self._kernels.sparse
        return self._buffers.bytes_at(cells) + (sparse.index_bytes(cells) if sparse else 0)

    def _most_page_bytes(self) -> int:
        """The bound must leave room for a full context, which a request may come to need at any time."""
        full_context = self._buffer_bytes(sys.maxsize, self._pager.least_bytes if self._pager else None)
        unused_context = max(0, full_context - self._buffer_bytes(self._cells_reserved))
        others = self._taken_bytes() - self._page_bytes + self._least_cache_bytes
        within_target = max(PAGE_TRANSIT_BYTES, self._allowed_bytes - others)
        return min(within_target, (self._limit.bound_bytes or sys.maxsize) - others - unused_context)

    def _taken_bytes(self) -> int:
        """By all but the experts, until the next review."""
        explained = self._beside_buffers_bytes() + self._buffer_bytes(self._cells_reserved)
        return explained + max(0, self._unexplained_bytes()) + _SLACK_BYTES

    def _beside_buffers_bytes(self) -> int:
        scratch = self._kernels.launcher.scratch_bytes if self._kernels else 0
        return self._fixed_bytes + scratch + self._page_bytes

    def _unexplained_bytes(self) -> int:
        cache = self._kernels.supply.cache.touched_bytes if self._kernels else 0
        buffers = self._unspilled_bytes(self._cells_before) - (self._pager.absent.value if self._pager else 0)
        return self.resident_bytes() - cache - self._beside_buffers_bytes() - buffers

    def review(self, now: bool = False) -> None:
        if self._kernels:
            self._kernels.supply.review()
            if now:
                self._kernels.supply.fit()

    def _require(self, needed_bytes: int) -> None:
        if self._limit.bound_bytes is not None and (excess := needed_bytes - self._limit.bound_bytes) > 0:
            raise StoreFault(
                f"The model needs {describe_bytes(excess)} more than --memory allows: raise it, or lower --context."
            )
