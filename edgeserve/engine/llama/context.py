"""Computes batches."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import llama_cpp as ll
import numpy as np
from numpy.typing import NDArray

from edgeserve.engine.footprint import Footprint
from edgeserve.engine.gpu_records import GpuReport
from edgeserve.engine.kernels import Kernels, gpu_report, open_launcher
from edgeserve.engine.lengths import longest_allowed
from edgeserve.engine.llama.model import Model, cause
from edgeserve.engine.llama.sequences import ONE_SEQUENCE_ONLY, Sequences, needs_scratch_sequence
from edgeserve.engine.records import BATCH_TOKENS, EngineOptions
from edgeserve.engine.reports import KernelReport
from edgeserve.engine.threads import default_threads
from edgeserve.errors import UserError
from experts.ggml.abi import function
from experts.ggml.device import registered
from experts.ggml.lazy_memory import lazy_buffers

_KV_TYPES = {"f16": ll.GGML_TYPE_F16, "q8_0": ll.GGML_TYPE_Q8_0}
# For a draft head: whether to keep the state after each token, and whether only for those that have logits.
keep_states = function("llama_set_embeddings_nextn", None, ctypes.c_void_p, ctypes.c_bool, ctypes.c_bool)


class Run(NamedTuple):
    """Consecutive tokens of one sequence, of which the last `outputs` need logits."""

    slot: int
    position: int
    tokens: Sequence[int]
    outputs: int
    # How many of the tokens before it are no longer in the cache.
    dropped: int = 0


class Context(AbstractContextManager["Context"]):
    """A KV cache that `options.parallel` sequences share, and the means to compute a batch on it."""

    def __init__(self, model: Model, options: EngineOptions, max_outputs: int = BATCH_TOKENS) -> None:
        if ll.llama_model_has_encoder(model.handle) or ll.llama_model_is_diffusion(model.handle):
            raise UserError(f"{options.model_path} is not a chat model: `edgeserve models` lists some that are.")
        self.tokens = longest_allowed(options.context_tokens, ll.llama_model_n_ctx_train(model.handle))
        self.threads = options.threads or default_threads()
        self.parallel = 1 if model.architecture in ONE_SEQUENCE_ONLY else options.parallel
        self._model, self._kv_type, self._max_outputs = model, options.kv_type, max_outputs
        self._longest_draft = options.speculation.tokens
        self.gpus = gpus = model.gpus
        self._most_tokens = gpus.plan.batch_tokens if gpus else BATCH_TOKENS
        self.footprint = footprint = Footprint(options.memory)
        self.kernels: Kernels | None = None
        with ExitStack() as cleanup:
            if launcher := options.own_kernels and open_launcher(self.threads):
                room, split = footprint.expert_room, bool(model.split)
                kernels = Kernels(launcher, model.tensors, model.files.paths, options, room, split)
                self.kernels = cleanup.enter_context(kernels)
                if gpus:
                    kernels.feed_to(gpus.cards, gpus.plan.pinned)
            self._llama = cleanup.enter_context(ExitStack())
            self.renew()
            footprint.begin(self.kernels)
            self._cleanup = cleanup.pop_all()
        self.batch_tokens: int = ll.llama_n_batch(self._handle)

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def handle(self) -> Any:
        return self._handle

    def renew(self) -> None:
        """Drops every sequence. A new context is the one way to give the KV cache's memory back on every system."""
        self._llama.close()
        parameters = ll.llama_context_default_params()
        parameters.n_seq_max = self.parallel + needs_scratch_sequence(self._model.architecture)
        parameters.n_ctx, parameters.n_outputs_max = self.tokens, max(self._max_outputs, parameters.n_seq_max)
        parameters.n_rs_seq = self._longest_draft
        parameters.n_batch = parameters.n_ubatch = self._most_tokens
        parameters.n_threads = parameters.n_threads_batch = self.threads
        parameters.type_k = parameters.type_v = _KV_TYPES[self._kv_type]
        parameters.kv_unified, parameters.swa_full, parameters.no_perf = True, False, True
        with lazy_buffers(self.tokens) as buffers, ExitStack() as meanwhile:
            if self.gpus:
                meanwhile.enter_context(self.gpus.making_context(parameters))
            if self.kernels and self.gpus:
                meanwhile.enter_context(self.kernels.backend.as_cpu())
            elif self.kernels:
                meanwhile.enter_context(self.kernels.backend.offered())
                if not self._model.split:
                    meanwhile.enter_context(registered())
            self._handle: Any = ll.llama_init_from_model(self._model.handle, parameters)
        if not self._handle:
            self._model.check_workers_had_room()
            if self.gpus:
                # Not the user's fault: the process ends, and the daemon makes a smaller plan.
                raise MemoryError(f"No context could be made on the GPU ({cause()})")
            raise UserError(f"No context of {self.tokens} tokens could be made ({cause()}): try a smaller --context.")
        self._llama.callback(ll.llama_free, self._handle)
        self._llama.callback(self.footprint.finish_preparing)
        keep_states(self._handle, self._model.has_head, False)
        self._batch: Any = ll.llama_batch_ext_init(self._handle)
        self._llama.callback(ll.llama_batch_ext_free, self._batch)
        self.sequences = Sequences(self._handle, self._model.architecture, self.parallel, self.footprint)
        if sparse := self.kernels and self.kernels.sparse:
            self._llama.enter_context(sparse.following(buffers.growing))
        self.footprint.use_buffers(buffers)
        if feed := self.kernels and self.kernels.feed:
            feed.use_context(buffers.tensors)
            self._llama.callback(feed.use_context, ())

    @contextmanager
    def with_outputs(self, count: int) -> Iterator[None]:
        """Meanwhile a batch may give that many logits. Every sequence is dropped before and after."""
        usual, self._max_outputs = self._max_outputs, count
        self.renew()
        yield
        self._max_outputs = usual
        self.renew()

    def decode(self, runs: Sequence[Run]) -> list[NDArray[np.float32]]:
        """The logits that were asked for, in order. The next call overwrites them."""
        batch, outputs, cells = self._batch, [], self.sequences.cells
        self.footprint.expect_batch(tokens := sum(len(run.tokens) for run in runs))
        self.footprint.expect_cells(cells.used, tokens)
        ll.llama_batch_ext_clear(batch)
        for run in runs:
            cells.add(run.slot, len(run.tokens))
            for offset, token in enumerate(run.tokens):
                index = ll.llama_batch_ext_add_token(batch, run.slot, token)
                if index < 0:
                    raise ValueError(f"llama.cpp refused a token with code {index}")
                ll.llama_batch_ext_set_pos(batch, index, ctypes.byref(ll.llama_pos(run.position + offset)))
                if offset >= len(run.tokens) - run.outputs:
                    ll.llama_batch_ext_set_output_logits(batch, index, True)
                    outputs.append(index)
        if status := ll.llama_process(self._handle, ll.LLAMA_PROCESS_TYPE_DECODE, batch):
            self._model.check_workers_had_room()
            raise RuntimeError(f"llama.cpp failed on a batch with status {status} ({cause()})")
        if self.gpus:
            self.gpus.finish()
        self._model.files.check()
        if self.kernels:
            self.kernels.end_batch()
        row = ctypes.POINTER(ctypes.c_float * self._model.vocabulary_size)
        rows = (ctypes.cast(ll.llama_get_logits_ith(self._handle, index), row) for index in outputs)
        return [np.frombuffer(memoryview(row.contents), np.float32) for row in rows]

    def logits(self, tokens: Sequence[int], batch_tokens: int = BATCH_TOKENS) -> NDArray[np.float32]:
        """The logits after each token of a text that starts in an empty context."""
        logits = np.empty((len(tokens), self._model.vocabulary_size), np.float32)
        for start in range(0, len(tokens), batch_tokens):
            part = tokens[start : start + batch_tokens]
            np.stack(self.decode([Run(0, start, part, len(part))]), out=logits[start : start + len(part)])
        self.sequences.drop(0)
        return logits

    def gpu_report(self) -> GpuReport:
        return gpu_report(self.gpus.cards, self.kernels.feed if self.kernels else None) if self.gpus else GpuReport()

    def kernel_report(self) -> KernelReport:
        return self.kernels.report() if self.kernels else KernelReport()
