"""Sets our ggml device and the expert store up for one context, and reports what they have done."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict
from functools import cache
from pathlib import Path

from edgeserve.engine.gpu_records import TIMED_EVERY, GpuCounts, GpuReport
from edgeserve.engine.records import EngineOptions
from edgeserve.engine.reports import KernelReport, StoreReport
from edgeserve.errors import UserError
from edgeserve.home import home
from edgeserve.kv import vault
from experts.ggml.abi import Tensor
from experts.ggml.device import Backend
from experts.ggml.gpu.card import Card
from experts.ggml.gpu.feed import Feed
from experts.ggml.rewrite import Rewriter
from experts.ggml.sparse import Sparse
from experts.ggml.trials import Trials
from experts.ggml.weights import Weights
from experts.kernels import targets
from experts.kernels.launch import Launcher
from experts.kernels.library import CompileError, Library
from experts.store.blocks import Pager
from experts.store.reader import Reader


class Kernels(AbstractContextManager["Kernels"]):
    """`room` says how many bytes the expert cache may have."""

    def __init__(
        self,
        launcher: Launcher,
        tensors: Sequence[Tensor],
        paths: Sequence[Path],
        options: EngineOptions,
        room: Callable[[], int],
        split: bool,
    ) -> None:
        self.launcher, self._trials = launcher, Trials(launcher.library)
        self.feed: Feed | None = None
        self.pager = Pager(vault.folder()) if options.spills_kv else None
        self.sparse = Sparse(launcher, self._trials.is_correct, self.pager) if options.sparse else None
        with ExitStack() as cleanup:
            self._reader = cleanup.enter_context(Reader(options.reading.piece_bytes, options.reading.depth))
            self.weights = cleanup.enter_context(Weights(tensors, paths, self._reader, room))
            self.supply = self.weights.supply
            self._rewriter = Rewriter(launcher, self._trials.approves, self.weights, self.sparse)
            self.backend = cleanup.enter_context(Backend(self._rewriter, launcher.threads, split))
            self._cleanup = cleanup.pop_all()

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def feed_to(self, cards: Sequence[Card], pinned: bool) -> None:
        feed = Feed(cards, self.weights.experts, self.supply, lambda: self.backend.busy_seconds, TIMED_EVERY)
        self.feed = self._cleanup.enter_context(feed)
        self.supply.cache.pin_with(cards[0].gpu.pinner() if pinned else None)

    def end_batch(self) -> None:
        if self.sparse:
            self.sparse.end_batch()
        if self.feed:
            self.feed.end_batch()
        self.supply.end_batch()
        self.weights.release_looked_up_rows()

    def report(self) -> KernelReport:
        use = self.supply.use + self.feed.hits if self.feed else self.supply.use
        in_ram = (self.supply.cache.present().view("u1") + ord("0")).tobytes().decode()
        return KernelReport(
            instruction_set=self.launcher.library.target.name,
            expert_use={number: use[layer.keys].tolist() for number, layer in self.supply.layers.items()},
            own_layers=sorted(self._rewriter.own_layers),
            trials=self._trials.winners(),
            experts_in_ram={number: in_ram[layer.keys] for number, layer in self.supply.layers.items()},
        )

    def store_report(self) -> StoreReport:
        supply, present = self.supply, self.supply.cache.present()
        return StoreReport(
            ram_bytes=int(supply.cache.expert_bytes[present].sum()),
            ssd_bytes=int(supply.cache.expert_bytes[~present].sum()),
            hits=int(supply.use.sum()) - supply.misses.count,
            misses=supply.misses.count,
            missed_bytes=supply.misses.bytes,
            read_bytes=self._reader.read_bytes,
            read_seconds=self._reader.read_seconds,
            prediction_precision=supply.predictions[0].precision,
        )


def gpu_report(cards: Sequence[Card], feed: Feed | None) -> GpuReport:
    counts = {
        card.gpu.name: GpuCounts(card.weight_bytes + card.context_bytes, **(asdict(feed.counts[card]) if feed else {}))
        for card in cards
    }
    if not feed:
        return GpuReport(counts)
    uploads, misses = feed.timed_uploads, feed.timed_misses
    return GpuReport(counts, feed.cached(), (uploads.bytes, uploads.seconds), (misses.bytes, misses.seconds))


@cache
def _library(target: targets.Target, folder: Path) -> Library:
    return Library(target, folder)


def open_launcher(threads: int) -> Launcher | None:
    """None where we have no kernels for this CPU, or cannot compile them. llama.cpp then computes everything."""
    try:
        target = targets.chosen()
    except ValueError as error:
        raise UserError(str(error)) from None
    folder = Path(os.environ.get("EDGESERVE_KERNEL_CACHE") or home() / "kernels")
    try:
        return Launcher(_library(target, folder), threads) if target else None
    except CompileError as error:
        logging.warning("Running on llama.cpp's kernels alone: %s", error)
        return None
