"""Checks each kernel against ggml's result, and times it against ggml, once on each machine."""

import json
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from experts.ggml.abi import DESCENDING, Tensor
from experts.ggml.cpu import Cpu
from experts.ggml.rewrite import Rewriter
from experts.ggml.workbench import Workbench, raw
from experts.kernels.jobs import DECODE_TOKENS
from experts.kernels.launch import Launcher
from experts.kernels.library import CompileError, Library
from experts.kernels.operations import Attention, Norm, Operation, Product

# ggml rounds inputs to 16 or 8 bits in places where we do not. A wrong kernel is off by about 1.
_TOLERANCE = 0.03
# A near tie goes to ours, which also saves the steps around it and gives the same result in any small batch.
_TIE = 1.15
_ROUNDS, _LOSSES_TO_BELIEVE = 7, 4
_PROMPT_TOKENS = 64
_log = logging.getLogger(__name__)
Builder = Callable[[Workbench, bool], Tensor]


def _normal(*shape: int) -> np.typing.NDArray[np.float32]:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _product(type_name: str, bench: Workbench, decoding: bool) -> Tensor:
    """A token finds its weights in main memory, so for decoding there are more than a cache holds."""
    repeats = (256 if type_name in ("F32", "F16", "BF16") else 1024) if decoding else 16
    weights = bench.tensor(type_name, _normal(64, 2048), repeats)
    return bench.op("mul_mat", weights, bench.tensor("F32", _normal(1 if decoding else _PROMPT_TOKENS, 2048)))


def _attention(caches: list[tuple[str, int]], group: int, bench: Workbench, decoding: bool) -> Tensor:
    kv_heads, cells, tokens = max(1, 8 // group), 1024, 1 if decoding else _PROMPT_TOKENS
    queries = bench.tensor("F32", _normal(kv_heads * group, tokens, caches[0][1]))
    keys, values = (
        bench.op("permute", bench.tensor(type_name, _normal(cells, kv_heads, size)), 0, 2, 1, 3)
        for type_name, size in caches
    )
    mask = bench.tensor("F16", np.where(np.tri(tokens, cells, cells - 2 * tokens), 0, -np.inf))
    return bench.op("flash_attn_ext", queries, keys, values, mask, caches[0][1] ** -0.5, 0.0, 0.0)


def _norm(bench: Workbench, _: bool) -> Tensor:
    normal = bench.op("rms_norm", bench.tensor("F32", _normal(_PROMPT_TOKENS, 2048)), 1e-6)
    return bench.op("mul", normal, bench.tensor("F32", _normal(1, 2048)))


def _sort(columns: int, bench: Workbench, _: bool) -> Tensor:
    """The values in the order found, so that equal values may be listed either way round."""
    values = bench.tensor("F32", _normal(_PROMPT_TOKENS, columns))
    order = bench.op("argsort", values, DESCENDING)
    return bench.op("get_rows", bench.op("reshape_3d", values, 1, columns, _PROMPT_TOKENS), order)


def _trial_for(operation: Operation) -> tuple[str, Builder, int]:
    """The kernel's name, how to build its trial, and the number of tokens that it is wanted for."""
    if isinstance(operation, Product):
        name = operation.matrices.weights.type_name
        return name, partial(_product, name), (operation.ids or operation.inputs).ne[1]
    if isinstance(operation, Attention):
        caches = [(cache.type_name, cache.ne[0]) for cache in (operation.keys, operation.values)]
        group = operation.queries.ne[2] // operation.keys.ne[2]
        name = "attention {} {} {} {} x{}".format(*caches[0], *caches[1], group)
        return name, partial(_attention, caches, group), operation.queries.ne[1]
    # Rows are not tokens, so these have one verdict for every batch.
    columns = operation.inputs.ne[0]
    return ("norm", _norm, 1) if isinstance(operation, Norm) else (f"sort {columns}", partial(_sort, columns), 1)


class Trials:
    def __init__(self, library: Library) -> None:
        self._library, self._path = library, library.folder / "trials.json"
        # For each kernel, and for "decode" and "prompt": its error, and its speed as a multiple of ggml's.
        self.results: dict[str, dict[str, dict[str, float]]] = {}
        with suppress(OSError, ValueError):
            self.results = json.loads(self._path.read_bytes())

    def approves(self, operation: Operation) -> bool:
        name, build, tokens = _trial_for(operation)
        return wins(self._results_of(name, build).get("decode" if tokens <= DECODE_TOKENS else "prompt"))

    def is_correct(self, operation: Operation) -> bool:
        """In batches of any size, however fast."""
        results = self._results_of(*_trial_for(operation)[:2])
        return bool(results) and all(result["error"] < _TOLERANCE for result in results.values())

    def winners(self) -> dict[str, dict[str, float | None]]:
        """Each kernel's speed where it is used."""
        return {
            name: {batch: round(result["speed"], 2) if wins(result) else None for batch, result in results.items()}
            for name, results in dict(self.results).items()
        }

    def _results_of(self, name: str, build: Builder) -> dict[str, dict[str, float]]:
        if name not in self.results:
            self._try(name, build)
        return self.results[name]

    def _try(self, name: str, build: Builder) -> None:
        self.results[name] = {}
        try:
            self.results[name] = {"decode": self._contest(build, True), "prompt": self._contest(build, False)}
            unfinished = self._path.with_suffix(f".{os.getpid()}")
            unfinished.write_text(json.dumps({key: result for key, result in self.results.items() if result}, indent=1))
            unfinished.replace(self._path)
        except (CompileError, OSError) as error:
            # Serving goes on, with ggml's kernel if need be, and the next start tries again.
            _log.warning("The trial of the %s kernel is incomplete: %s", name, error)

    def _contest(self, build: Builder, decoding: bool) -> dict[str, float]:
        """A loss is remembered for good, so it must happen several times running to be told from a busy moment."""
        for _ in range(_LOSSES_TO_BELIEVE):
            if wins(result := self._measure(build, decoding)):
                break
        return result

    def _measure(self, build: Builder, decoding: bool) -> dict[str, float]:
        """On one thread and by the best of several rounds, so that other programs disturb it least."""
        with Workbench() as bench, Cpu(1) as cpu:
            result = build(bench, decoding)
            theirs = bench.graph(result)
            ours = Rewriter(Launcher(self._library, 1), lambda _: True).rewrite(theirs)
            outputs, seconds = [], np.empty((_ROUNDS, 2))
            for turn, side in np.ndindex(_ROUNDS, 2):
                raw(result).view(np.float32)[:] = np.nan
                start = time.perf_counter()
                cpu.compute(ours.graph if side else theirs)
                seconds[turn, side] = time.perf_counter() - start
                outputs.append(raw(result).view(np.float32).copy())
        error = np.linalg.norm(outputs[1] - outputs[0]) / np.linalg.norm(outputs[0])
        return {"error": float(np.nan_to_num(error, nan=1)), "speed": float(seconds[:, 0].min() / seconds[:, 1].min())}


def wins(result: dict[str, float] | None) -> bool:
    return result is not None and result["error"] < _TOLERANCE and result["speed"] * _TIE > 1
