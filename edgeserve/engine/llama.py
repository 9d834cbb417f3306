"""The one wrapper around llama.cpp. It may abort its process, so the daemon never imports it."""

import ctypes
import os
import unicodedata
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp as ll
import numpy as np
from numpy.typing import NDArray

from edgeserve.engine.footprint import Footprint
from edgeserve.engine.kernels import Kernels, open_launcher
from edgeserve.engine.records import EngineOptions, KernelReport, MemoryLimit, ModelFacts, Prompt
from edgeserve.engine.threads import default_threads
from edgeserve.errors import UserError
from edgeserve.models.variants import shard_names
from experts.ggml.lazy_memory import lazy_buffers
from experts.ggml.weights import mapped_tensors
from experts.store.files import ModelFiles

BATCH_TOKENS = 1024
DEFAULT_CONTEXT_TOKENS = 65536
QUANTISATIONS = (
    *("Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1", "Q4_K_S", "Q4_K_M", "MXFP4_MOE"),
    *("Q5_0", "Q5_1", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0", "F16", "BF16"),
)
_KV_TYPES = {"f16": ll.GGML_TYPE_F16, "q8_0": ll.GGML_TYPE_Q8_0}
_CELLS_AHEAD = 256
_WORTH_FREEING_BYTES = 64 << 20
_LOG_LEVEL_ERROR = 4
_errors: list[str] = []


@ll.llama_log_callback
def _keep_errors(level: int, text: bytes, _: object) -> None:
    if level == _LOG_LEVEL_ERROR:
        _errors.append(" ".join(text.decode(errors="replace").split()))


def _cause() -> str:
    """The first error is the cause; those after it only say that its callers failed too."""
    first = _errors[0] if _errors else "no reason given"
    _errors.clear()
    return "".join(filter(str.isprintable, first.split(": ", 1)[-1]))[:300]


# Rotating a q8_0 cache adds more nodes than llama.cpp leaves room for in some graphs, Granite's among them.
os.environ.setdefault("LLAMA_ATTN_ROT_DISABLE", "1")
ll.llama_log_set(_keep_errors, ctypes.c_void_p())
ll.llama_backend_init()


def quantise(source: Path, target: Path, quant: str) -> None:
    parameters = ll.llama_model_quantize_default_params()
    parameters.ftype = getattr(ll, f"LLAMA_FTYPE_MOSTLY_{quant}")
    parameters.max_buf_size = 512 << 20
    if ll.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(parameters)):
        raise UserError(f"llama.cpp could not quantise the model to {quant} ({_cause()}): check the free disk space.")


class Model(AbstractContextManager["Model"]):
    def __init__(self, path: Path, vocabulary_only: bool = False, unread: bool = False) -> None:
        """`unread` suits a context on our kernels, which reads the weights by itself."""
        self.files = ModelFiles.stamped(filter(Path.exists, map(path.with_name, shard_names(path.name))))
        parameters = ll.llama_model_default_params()
        parameters.vocab_only = vocabulary_only
        parameters.load_mode = ll.LLAMA_LOAD_MODE_MMAP
        # Repacking would make a second copy of the weights, in a layout that our kernels cannot read.
        parameters.use_extra_bufts = False
        parameters.n_gpu_layers = 0
        no_gpus = (ctypes.c_void_p * 1)()
        parameters.devices = ctypes.addressof(no_gpus)
        _errors.clear()
        with mapped_tensors(unread) as self.tensors:
            handle = ll.llama_model_load_from_file(os.fsencode(path), parameters)
        if not handle:
            raise UserError(f"llama.cpp cannot load {path} ({_cause()}): `edgeserve models` lists models that work.")
        self.handle: Any = handle
        self._vocabulary: Any = ll.llama_model_get_vocab(handle)
        self.vocabulary_size: int = ll.llama_vocab_n_tokens(self._vocabulary)
        self.architecture = self._metadata("general.architecture")
        # llama.cpp's BPE skips this step of the makers' tokeniser.
        self._composes_accents = self._metadata("tokenizer.ggml.normalizer.nfc") == "true"

    def __exit__(self, *_: object) -> None:
        ll.llama_model_free(self.handle)

    def tokenise(self, prompt: Prompt) -> list[int]:
        tokens: list[int] = []
        for before, part, after in zip(["", *prompt], prompt, [*prompt[1:], ""], strict=False):
            if isinstance(part, int):
                tokens.append(part)
                continue
            text = (unicodedata.normalize("NFC", part) if self._composes_accents else part).encode()
            # Some control tokens swallow the white space beside them.
            text = text.lstrip() if self._has(before, ll.LLAMA_TOKEN_ATTR_RSTRIP) else text
            text = text.rstrip() if self._has(after, ll.LLAMA_TOKEN_ATTR_LSTRIP) else text
            # SentencePiece spells a space with three bytes, and may add one in front.
            room = (ll.llama_token * (3 * len(text) + 4))()
            tokens += room[: ll.llama_tokenize(self._vocabulary, text, len(text), room, len(room), False, False)]
        return tokens

    def _metadata(self, key: str) -> str:
        value = ctypes.create_string_buffer(256)
        ll.llama_model_meta_val_str(self.handle, key.encode(), value, len(value))
        return value.value.decode(errors="replace")

    def _has(self, part: str | int, attribute: int) -> bool:
        return isinstance(part, int) and bool(ll.llama_vocab_get_attr(self._vocabulary, part) & attribute)

    def piece(self, token: int) -> bytes:
        size = -ll.llama_token_to_piece(self._vocabulary, token, ctypes.create_string_buffer(0), 0, 0, False)
        room = ctypes.create_string_buffer(size)
        ll.llama_token_to_piece(self._vocabulary, token, room, size, 0, False)
        return room.raw

    def ending_tokens(self) -> list[int]:
        return [token for token in range(self.vocabulary_size) if ll.llama_vocab_is_eog(self._vocabulary, token)]

    def suppressed_tokens(self) -> list[int]:
        """Those that the model's makers say must never be sampled."""
        count = ctypes.c_int32()
        tokens: Any = ll.llama_vocab_get_suppress_tokens(self._vocabulary, ctypes.byref(count))
        return tokens[: count.value] if count.value else []

    def facts(self, context_tokens: int, threads: int) -> ModelFacts:
        vocabulary = self._vocabulary
        kinds = np.array([ll.llama_vocab_get_attr(vocabulary, token) for token in range(self.vocabulary_size)])
        template = ll.llama_model_chat_template(self.handle, None)

        def text(token: int) -> str:
            return ll.llama_vocab_get_text(vocabulary, token).decode(errors="replace") if token >= 0 else ""

        def of_kind(kind: int) -> dict[str, int]:
            return {text(token): token for token in np.flatnonzero(kinds & kind).tolist() if text(token)}

        return ModelFacts(
            architecture=self.architecture,
            context_tokens=context_tokens,
            threads=threads,
            vocabulary_size=self.vocabulary_size,
            chat_template=template.decode(errors="replace") if template else None,
            bos_text=text(ll.llama_vocab_bos(vocabulary)),
            eos_text=text(ll.llama_vocab_eos(vocabulary)),
            leading_token=ll.llama_vocab_bos(vocabulary) if ll.llama_vocab_get_add_bos(vocabulary) else None,
            control_tokens=of_kind(ll.LLAMA_TOKEN_ATTR_CONTROL | ll.LLAMA_TOKEN_ATTR_UNKNOWN),
            added_tokens=of_kind(ll.LLAMA_TOKEN_ATTR_USER_DEFINED),
            files=self.files,
        )


class Run(NamedTuple):
    """Consecutive tokens of one sequence, of which the last `outputs` need logits."""

    slot: int
    position: int
    tokens: Sequence[int]
    outputs: int


class Context(AbstractContextManager["Context"]):
    """A KV cache that `options.parallel` sequences share, and the means to compute a batch on it."""

    def __init__(self, model: Model, options: EngineOptions, max_outputs: int = BATCH_TOKENS) -> None:
        if ll.llama_model_has_encoder(model.handle) or ll.llama_model_is_diffusion(model.handle):
            raise UserError(f"{options.model_path} is not a chat model: `edgeserve models` lists some that are.")
        trained = ll.llama_model_n_ctx_train(model.handle)
        self.tokens = options.context_tokens or min(trained, DEFAULT_CONTEXT_TOKENS)
        if self.tokens > trained:
            raise UserError(f"This model was trained for {trained} tokens of context: set --context to that or less.")
        self.threads = options.threads or default_threads()
        # With several sequences in one cache, llama.cpp would swap this family's sparse attention for a wrong one.
        self.parallel = 1 if model.architecture == "minimax-m3" else options.parallel
        self._model, self._options, self._max_outputs = model, options, max_outputs
        self._footprint = Footprint(options.memory)
        # The length of each sequence, the most cells that they have had together, and how many memory is kept for.
        self._lengths: dict[int, int] = {}
        self._cells_used = self._cells_reserved = 0
        self.kernels: Kernels | None = None
        with ExitStack() as cleanup:
            if launcher := options.own_kernels and open_launcher(self.threads):
                kernels = Kernels(launcher, model.tensors, model.files.paths, options.reading, self._room_for_experts)
                self.kernels = cleanup.enter_context(kernels)
            self._llama = cleanup.enter_context(ExitStack())
            self._open()
            self._footprint.settle()
            if not self.kernels:
                self._footprint.require(self._footprint.resident_bytes() + self._buffers.total_bytes)
            self._cleanup = cleanup.pop_all()
        self.batch_tokens: int = ll.llama_n_batch(self._handle)

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _open(self) -> None:
        parameters = ll.llama_context_default_params()
        parameters.n_ctx, parameters.n_seq_max, parameters.n_outputs_max = self.tokens, self.parallel, self._max_outputs
        parameters.n_batch = parameters.n_ubatch = BATCH_TOKENS
        parameters.n_threads = parameters.n_threads_batch = self.threads
        parameters.type_k = parameters.type_v = _KV_TYPES[self._options.kv_type]
        parameters.kv_unified, parameters.swa_full, parameters.no_perf = True, False, True
        offer = self.kernels.device.offered() if self.kernels else nullcontext()
        with lazy_buffers(self.tokens) as self._buffers, offer:
            self._handle: Any = ll.llama_init_from_model(self._model.handle, parameters)
        if not self._handle:
            raise UserError(f"No context of {self.tokens} tokens could be made ({_cause()}): try a smaller --context.")
        self._llama.callback(ll.llama_free, self._handle)
        self._batch: Any = ll.llama_batch_ext_init(self._handle)
        self._llama.callback(ll.llama_batch_ext_free, self._batch)

    def limit_memory(self, limit: MemoryLimit) -> None:
        """Any thread may call this."""
        self._footprint.limit = limit
        if self.kernels:
            self.kernels.supply.review()

    def tidy(self) -> bool:
        """A short step of what is left for when no sequence is running. False once nothing is."""
        if not self.kernels:
            return False
        supply = self.kernels.supply
        supply.fit()
        freed = self._buffers.bytes_at(self._cells_used) - self._buffers.bytes_at(0)
        if supply.cache.is_short and freed > max(_WORTH_FREEING_BYTES, supply.cache.reserved_bytes // 50):
            # A new context is the one way to give the KV cache's pages back that works on every system.
            self._llama.close()
            self._cells_used = self._cells_reserved = 0
            self._open()
            supply.review()
            supply.fit()
        return supply.fill()

    def _room_for_experts(self) -> int:
        assert self.kernels
        scratch, cache = self.kernels.launcher.scratch_bytes, self.kernels.supply.cache
        so_far, upcoming = (scratch + self._buffers.bytes_at(n) for n in (self._cells_used, self._cells_reserved))
        return self._footprint.room(so_far, upcoming, cache.touched_bytes, cache.least_bytes)

    def _reserve_cells(self, runs: Sequence[Run]) -> int:
        self._lengths |= {run.slot: run.position + len(run.tokens) for run in runs}
        cells = sum(self._lengths.values())
        if self.kernels and cells > self._cells_reserved:
            self._cells_reserved = cells + _CELLS_AHEAD
            self.kernels.supply.review()
        return cells

    def decode(self, runs: Sequence[Run]) -> list[NDArray[np.float32]]:
        """The logits that were asked for, in order. The next call overwrites them."""
        batch, outputs, cells = self._batch, [], self._reserve_cells(runs)
        ll.llama_batch_ext_clear(batch)
        for run in runs:
            for offset, token in enumerate(run.tokens):
                index = ll.llama_batch_ext_add_token(batch, run.slot, token)
                if index < 0:
                    raise ValueError(f"llama.cpp refused a token with code {index}")
                ll.llama_batch_ext_set_pos(batch, index, ctypes.byref(ll.llama_pos(run.position + offset)))
                if offset >= len(run.tokens) - run.outputs:
                    ll.llama_batch_ext_set_output_logits(batch, index, True)
                    outputs.append(index)
        if status := ll.llama_process(self._handle, ll.LLAMA_PROCESS_TYPE_DECODE, batch):
            raise RuntimeError(f"llama.cpp failed on a batch with status {status} ({_cause()})")
        self._cells_used = max(self._cells_used, cells)
        self._model.files.check()
        if self.kernels:
            self.kernels.supply.end_batch()
            self.kernels.weights.release_looked_up_rows()
        row = ctypes.POINTER(ctypes.c_float * self._model.vocabulary_size)
        rows = (ctypes.cast(ll.llama_get_logits_ith(self._handle, index), row) for index in outputs)
        return [np.frombuffer(memoryview(row.contents), np.float32) for row in rows]

    def forget(self, slot: int) -> None:
        memory: Any = ll.llama_get_memory(self._handle)
        ll.llama_memory_seq_rm(memory, slot, -1, -1)
        self._lengths.pop(slot, None)

    def logits(self, tokens: Sequence[int], batch_tokens: int = BATCH_TOKENS) -> NDArray[np.float32]:
        """The logits after each token of a text that starts in an empty context."""
        logits = np.empty((len(tokens), self._model.vocabulary_size), np.float32)
        for start in range(0, len(tokens), batch_tokens):
            part = tokens[start : start + batch_tokens]
            np.stack(self.decode([Run(0, start, part, len(part))]), out=logits[start : start + len(part)])
        self.forget(0)
        return logits

    def kernel_report(self) -> KernelReport:
        return self.kernels.report() if self.kernels else KernelReport()
