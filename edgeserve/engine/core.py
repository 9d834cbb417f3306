"""One loaded model with all that serves it: what the engine process does, without the process."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from importlib.metadata import version

import psutil

from edgeserve.engine.batching.batcher import Batcher, Replies
from edgeserve.engine.gpu_records import GpuPlan
from edgeserve.engine.hot_set import HotSet
from edgeserve.engine.kernels import open_launcher
from edgeserve.engine.llama import Context, Model, Run
from edgeserve.engine.messages import Generate
from edgeserve.engine.pace import Pace
from edgeserve.engine.records import LONGEST_DRAFT, PAGE_TRANSIT_BYTES, EngineOptions
from edgeserve.engine.reports import Activity, PageReport, StoreReport
from edgeserve.engine.residency.lending import Lending
from edgeserve.engine.residency.residents import Residents
from edgeserve.engine.speculator import open_speculator
from edgeserve.kv.codec import CODEC_VERSION
from edgeserve.kv.coder import Coder
from edgeserve.kv.index import Tier
from edgeserve.kv.pages import Chain, chained, model_key
from edgeserve.kv.routes import Layout
from edgeserve.kv.tiers import Tiers

# Where experts could use the KV cache's memory, they get it after this long without a request.
SECONDS_TO_KEEP_SEQUENCES = 30.0
_SECONDS_BETWEEN_CHECKS = 0.5


class Core(AbstractContextManager["Core"]):
    def __init__(self, options: EngineOptions, send: Callable[[Replies], None]) -> None:
        with ExitStack() as cleanup:
            unread = options.own_kernels and bool(open_launcher(1))
            resident_before = psutil.Process().memory_info().rss
            speculation = options.speculation
            with_head = speculation.head and not (options.remotes or options.gpu.shares)
            model = Model(
                options.model_path, unread=unread, remotes=options.remotes, with_head=with_head, gpu=options.gpu
            )
            self.model = cleanup.enter_context(model)
            outputs = max(options.parallel, LONGEST_DRAFT + 1 if speculation.tokens else 0)
            self.context = context = cleanup.enter_context(Context(model, options, outputs))
            self._hot_set = context.kernels and HotSet(options.model_path, context.kernels.supply)
            # One token loads every kernel that this model needs, and shows that it runs at all.
            context.decode([Run(0, 0, [0], 1)])
            context.sequences.drop(0)
            context.footprint.check_spilling()
            if model.gpus:
                context.footprint.count_unified(model.gpus.unified_bytes, resident_before)
            facts = model.facts(context.tokens, context.threads)
            self.tiers = cleanup.enter_context(Tiers(options.cache_bytes, PAGE_TRANSIT_BYTES, context.footprint))
            pace = Pace(options.prompt_cost)
            long_rope = self.model.uses_long_rope(context.sequences.capacity)
            kv_format = f"{options.kv_type} {long_rope} {context.sequences.layout.name} {version('llama-cpp-python')}"
            sparse_layers = len(sparse.indexes) if (sparse := context.kernels and context.kernels.sparse) else 0
            kv_format += " sparse" if sparse_layers else ""
            self.coder = Coder()
            if options.kv_codec and context.sequences.layout is not Layout.SNAPSHOTS:
                from edgeserve.engine.calibration import open_codec

                # All pages of this engine get other names, since any may be computed on top of a lossy one.
                kv_format += f" codec {CODEC_VERSION}"
                self.coder = open_codec(model, context, facts.leading_token, kv_format)
            self.residents = Residents(context, self.tiers, pace, kv_format, self.coder)
            self.lending = Lending(self.model.files, self.residents, self.tiers)
            self.speculator = cleanup.enter_context(open_speculator(speculation, model, context))
            self.batcher = Batcher(self.model, context, self.residents, pace, self.speculator, send)
            sliding = 0 if self.residents.layout is Layout.SNAPSHOTS else model.positions(context.sequences.capacity)
            self.facts = replace(
                facts,
                kv_type=options.kv_type,
                parallel=context.parallel,
                has_draft_model=bool(speculation.model_path and self.speculator.report().longest),
                most_beams=self.batcher.most_beams,
                kv_codec=self.coder.is_lossy,
                sparse_layers=sparse_layers,
                unlisted_bytes=context.footprint.unlisted_bytes,
                sliding_tokens=sliding,
            )
            cleanup.callback(self.batcher.guides.close)
            self._cleanup = cleanup.pop_all()
        self._key = model_key(self.tiers.naming_key, self.model.files, kv_format)
        self._markers = frozenset(self.facts.control_tokens.values())
        self._busy_at = self._checked_at = time.monotonic()

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def add(self, request_id: int, order: Generate) -> None:
        chain = Chain(chained(b"", order.owner), self._markers, [*order.prompt, *order.generated], self._key)
        self.batcher.add(request_id, order, chain)
        self.context.footprint.review()

    def step(self) -> None:
        self.batcher.step()
        self.tiers.settle()
        self._busy_at = time.monotonic()
        if self._busy_at > self._checked_at + _SECONDS_BETWEEN_CHECKS:
            self._checked_at, footprint = self._busy_at, self.context.footprint
            if footprint.is_over_target() and footprint.would_gain_by_renewing(self.residents.running_cells()):
                self._renew()
        if self._hot_set:
            self._hot_set.save() if self.batcher.idle else self._hot_set.save_if_due()

    def tidy(self) -> float | None:
        """A short step of what is left for when no request runs. Returns the seconds until the next, or None."""
        context, footprint = self.context, self.context.footprint
        if context.kernels:
            context.kernels.supply.fit()
        if self.residents.save_some():
            return 0
        if self.tiers.is_writing():
            return 0.02
        self.tiers.rest()
        wait = None
        if footprint.would_gain_by_renewing():
            wait = self._busy_at + SECONDS_TO_KEEP_SEQUENCES - time.monotonic()
            if wait <= 0 or footprint.is_over_target():
                self._renew()
                return 0
        return 0 if context.kernels and context.kernels.supply.fill() else wait

    def tune_gpus(self, plan: GpuPlan | None) -> list[int]:
        """Returns the bytes that are free on each."""
        gpus = self.model.gpus
        assert gpus
        if plan and plan != gpus.plan:
            assert plan.loads_like(gpus.plan)
            gpus.plan = plan
            self._renew()
        return gpus.free_bytes()

    def _renew(self) -> None:
        """Requests that are open come back from their pages."""
        self.batcher.park_all()
        self.residents.evict_all(save=True)
        self.context.renew()

    def save_all(self) -> None:
        """Before the process ends."""
        self.batcher.park_all()
        self.residents.evict_all(save=True)
        self.tiers.finish_writing()

    def clear_pages(self) -> None:
        self.residents.evict_all(save=False)
        self.tiers.clear()

    def activity(self) -> Activity:
        """Safe to call from another thread while a batch is computed."""
        tally, kernels, held = self.batcher.tally, self.context.kernels, self.tiers.index.bytes
        places = self.context.sequences.cells.used, held[Tier.RAM], held[Tier.SSD]
        spilled = kernels.pager.absent.value if kernels and kernels.pager else 0
        pages = PageReport(*places, tally.prompt_tokens, tally.cached_tokens, spilled)
        store = kernels.store_report() if kernels else StoreReport()
        counts = *self.batcher.counts(), tally.widest_batch
        work = tally.decode, tally.prompt
        drafts, gpus = self.speculator.report(), self.context.gpu_report()
        activity = Activity(*counts, self.context.kernel_report(), store, *work, pages, drafts, gpus)
        progress = self.batcher.progress()
        return replace(activity, timesheet=tally.timesheet, progress=progress, speculative=tally.speculative)
