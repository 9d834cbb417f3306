"""Whether a GPU gives the CPU's logits, wherever the experts are."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from benchmarks.gpu import logits
from benchmarks.gpu.logits import Computed, Logits
from benchmarks.gpu.machines import Machine
from benchmarks.gpu.results import Finding
from benchmarks.gpu.shapes import Recipe
from edgeserve.engine import isolated
from edgeserve.engine.gpu_records import GpuPlan, GpuShare
from edgeserve.engine.logprobs import kl_divergence
from edgeserve.engine.records import EngineOptions, MemoryLimit
from edgeserve.sizes import describe_bytes

# The KL that is allowed, as a multiple of that between our CPU kernels and ggml's, which is all rounding.
TIMES_ROUNDING = 8


def divergences(expected: Logits, found: Logits) -> NDArray[np.float64]:
    """Without each position's favourite, which in a generated model is so likely that it would hide the rest."""
    rows = zip(expected, found, expected.argmax(1), strict=True)
    return np.array([kl_divergence(np.delete(first, top), np.delete(second, top)) for first, second, top in rows])


def rounding(own: Computed, plain: Computed) -> float:
    return float(np.median(np.concatenate([divergences(*pair) for pair in by_batch(own, plain).values()])))


def compare(pairs: Mapping[str, tuple[Logits, Logits]], rounding_kl: float) -> Finding:
    """Each part by its median, since rounding now and then gives a token another expert."""
    if not all(np.isfinite(found).all() for _, found in pairs.values()):
        return Finding(False, "the logits are not finite")
    kl = {name: float(np.median(divergences(*pair))) for name, pair in pairs.items()}
    text, bound = ", ".join(f"{name} {figure:.1e}" for name, figure in kl.items()), TIMES_ROUNDING * rounding_kl
    return Finding(max(kl.values()) <= bound, f"KL may be {bound:.1e}: {text}")


def by_batch(expected: Computed, found: Computed) -> dict[str, tuple[Logits, Logits]]:
    return {f"batch of {size}": (expected.logits[size], each) for size, each in found.logits.items()}


class Sample:
    """The checks on one small model. Each also requires that the path which it is about was taken."""

    def __init__(self, machine: Machine, recipe: Recipe) -> None:
        self._machine, self._recipe, self._layers = machine, recipe, tuple(range(recipe.shape.layers))
        self._options = EngineOptions(recipe.path(machine.models), context_tokens=1024)

    def checks(self) -> dict[str, Callable[[], Finding]]:
        return {
            "whole layers": lambda: self._whole(len(self._layers)),
            "half whole, half on the CPU": lambda: self._whole(len(self._layers) // 2),
            "expert cache": self._cache,
            "expert cache from pinned RAM": lambda: self._like_from_ram(MemoryLimit()),
            "expert cache from the SSD": lambda: self._like_from_ram(MemoryLimit(target_bytes=1)),
            "pages and a resize": self._disturbed,
        }

    def _plan(self, gpu: str, whole: int = 0, pinned: bool = False) -> GpuPlan:
        share = GpuShare(gpu, self._layers, self._layers[:whole], working_bytes=self._recipe.bytes + 2 * 10**9)
        if whole:
            return GpuPlan((share,))
        share = replace(share, cache_bytes=sum(self._recipe.expert_bytes) * 2 // 5)
        return GpuPlan((share,), cpu_share=0.5, stream_tokens=logits.STREAM_TOKENS, pinned=pinned)

    def _on_gpu(self, whole: int = 0, pinned: bool = False, memory: MemoryLimit = EngineOptions.memory) -> Computed:
        with self._machine.open_gpu(None) as gpu:
            options = replace(self._options, gpu=self._plan(gpu.name, whole, pinned), memory=memory)
            return isolated.call(logits.of_batches, options)

    @cached_property
    def _on_cpu(self) -> Computed:
        return isolated.call(logits.of_batches, self._options)

    @cached_property
    def _rounding(self) -> float:
        return rounding(self._on_cpu, isolated.call(logits.of_batches, replace(self._options, own_kernels=False)))

    @cached_property
    def _from_ram(self) -> Computed:
        return self._on_gpu()

    def _whole(self, layers: int) -> Finding:
        found = self._on_gpu(layers)
        held = found.counts.allocated_bytes
        is_there = Finding(held > sum(self._recipe.expert_bytes[:layers]), f"{describe_bytes(held)} on the GPU")
        return compare(by_batch(self._on_cpu, found), self._rounding) & is_there

    def _cache(self) -> Finding:
        counts = self._from_ram.counts
        uses = {"hits": counts.hits, "uploads": counts.uploads, "misses on the CPU": counts.cpu_misses}
        is_used = Finding(all(uses.values()), ", ".join(f"{count} {name}" for name, count in uses.items()))
        return compare(by_batch(self._on_cpu, self._from_ram), self._rounding) & is_used

    def _like_from_ram(self, memory: MemoryLimit) -> Finding:
        """Exactly, since an upload from memory that has been reused may spoil only one token."""
        found = self._on_gpu(pinned=True, memory=memory)
        differing = sum(int((a != b).any(1).sum()) for a, b in by_batch(self._from_ram, found).values())
        is_same = Finding(not differing, f"{differing} tokens differ from the run from plain RAM")
        has_read = found.read_bytes > self._from_ram.read_bytes or not memory.target_bytes
        close = compare(by_batch(self._on_cpu, found), self._rounding)
        return close & is_same & Finding(has_read, f"{describe_bytes(found.read_bytes)} read")

    def _disturbed(self) -> Finding:
        with self._machine.open_gpu(None) as gpu, tempfile.TemporaryDirectory(dir=self._machine.folder) as home:
            answers = isolated.call(logits.of_one_answer, self._options.model_path, self._plan(gpu.name), home)
        (expected, _), pairs = answers.pop("undisturbed"), {}
        for name, (found, _) in answers.items():
            # Once rounding has tipped a choice, the answers cannot be compared.
            same = np.append(expected.argmax(1) == found.argmax(1), False).argmin() + 1
            if same <= logits.RESIZE_AT_TOKEN:
                return Finding(False, f"with {name}, the answer changes at token {same}")
            pairs[name] = expected[logits.RESIZE_AT_TOKEN : same], found[logits.RESIZE_AT_TOKEN : same]
        kept = [tokens for _, tokens in answers.values()]
        return compare(pairs, self._rounding) & Finding(min(kept) > 0, f"{kept} tokens came from pages")
