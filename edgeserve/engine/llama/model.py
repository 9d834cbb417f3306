"""A model's weights and vocabulary."""

import ctypes
import os
import unicodedata
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any

import llama_cpp as ll
import numpy as np

from edgeserve.engine.gpu_records import GpuPlan
from edgeserve.engine.llama.devices import Devices
from edgeserve.engine.llama.gpus import Gpus
from edgeserve.engine.llama.split import Split
from edgeserve.engine.records import ModelFacts, Prompt, Remote
from edgeserve.errors import UserError
from edgeserve.shards import shard_names
from experts.ggml import abi
from experts.ggml.device import DEVICE
from experts.ggml.weights import extents_in, mapped_tensors
from experts.store.files import ModelFiles

QUANTISATIONS = (
    *("Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1", "Q4_K_S", "Q4_K_M", "MXFP4_MOE"),
    *("Q5_0", "Q5_1", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0", "F16", "BF16"),
)
_LOG_LEVEL_ERROR = 4
_errors: list[str] = []


@ll.llama_log_callback
def _keep_errors(level: int, text: bytes, _: object) -> None:
    if level == _LOG_LEVEL_ERROR:
        _errors.append(" ".join(text.decode(errors="replace").split()))


def cause() -> str:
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
        raise UserError(f"llama.cpp could not quantise the model to {quant} ({cause()}): check the free disk space.")


def _layers_of(path: Path) -> tuple[int, int]:
    """How many there are, and the last that is not for drafts."""
    # Late: only a model with GPUs or workers needs the library.
    from edgeserve.gguf_header import read_header

    metadata = read_header(path).metadata
    family = metadata.get("general.architecture")
    counts = (metadata.get(f"{family}.{key}") for key in ("block_count", "nextn_predict_layers"))
    layers, drafts = (count if isinstance(count, int) else 0 for count in counts)
    return layers, layers - 1 - drafts


class Model(AbstractContextManager["Model"]):
    def __init__(
        self,
        path: Path,
        vocabulary_only: bool = False,
        unread: bool = False,
        remotes: Sequence[Remote] = (),
        with_head: bool = False,
        gpu: GpuPlan | None = None,
    ) -> None:
        """`unread` suits a context on our kernels, which reads the weights by itself. With `remotes`, it must agree."""
        self.files = ModelFiles.stamped(filter(Path.exists, map(path.with_name, shard_names(path.name))))
        parameters = ll.llama_model_default_params()
        parameters.vocab_only = vocabulary_only
        self.has_head = parameters.load_mtp = with_head
        parameters.load_mode = ll.LLAMA_LOAD_MODE_MMAP
        # Repacking would make a second copy of the weights, in a layout that our kernels cannot read.
        parameters.use_extra_bufts = False
        parameters.n_gpu_layers = 0
        no_gpus = (ctypes.c_void_p * 1)()
        parameters.devices = ctypes.addressof(no_gpus)
        _errors.clear()
        with ExitStack() as cleanup:
            self.split: Split | None = None
            self.gpus = cleanup.enter_context(Gpus(gpu)) if gpu and gpu.shares else None
            extents = extents_in(self.files.paths) if remotes or self.gpus else {}
            if extents:
                layers, last_layer = _layers_of(path)
                self._devices = devices = Devices(layers)
                if remotes:
                    self.split = cleanup.enter_context(Split(remotes, layers, extents))
                    self.split.place(devices, last_layer)
                if self.gpus:
                    self.gpus.place(devices, last_layer)
                here = ctypes.addressof(DEVICE if unread else abi.cpu_device())
                devices.fill_in(parameters, None if self.gpus else here)
            with self.gpus.loading(extents) if self.gpus else nullcontext():
                with mapped_tensors(unread) as self.tensors:
                    handle = ll.llama_model_load_from_file(os.fsencode(path), parameters)
                if not handle:
                    self.check_workers_had_room()
                    advice = "`edgeserve models` lists models that work"
                    raise UserError(f"llama.cpp cannot load {path} ({cause()}): {advice}.")
                cleanup.callback(ll.llama_model_free, handle)
            if self.split:
                self.split.upload()
            if self.gpus:
                self.gpus.stream(self.tensors)
            self.files.check()
            self._cleanup = cleanup.pop_all()
        self.handle: Any = handle
        self._vocabulary: Any = ll.llama_model_get_vocab(handle)
        self.vocabulary_size: int = ll.llama_vocab_n_tokens(self._vocabulary)
        self.architecture = self._metadata("general.architecture")
        # llama.cpp's BPE skips this step of the makers' tokeniser.
        self._composes_accents = self._metadata("tokenizer.ggml.normalizer.nfc") == "true"

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def check_workers_had_room(self) -> None:
        """After llama.cpp has failed."""
        if self.split:
            self.split.check_room()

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

    def uses_long_rope(self, context_tokens: int) -> bool:
        """Some families rotate their keys differently in a context that is longer than their first training's."""
        return context_tokens > self._first_training_tokens() > 0

    def positions(self, context_tokens: int) -> int:
        """How many it knows, with its keys rotated as they are in such a context."""
        first = self._first_training_tokens()
        return first if context_tokens <= first else ll.llama_model_n_ctx_train(self.handle)

    def _first_training_tokens(self) -> int:
        original = self._metadata(f"{self.architecture}.rope.scaling.original_context_length")
        return int(original) if original.isdecimal() else 0

    def _has(self, part: str | int, attribute: int) -> bool:
        return isinstance(part, int) and bool(ll.llama_vocab_get_attr(self._vocabulary, part) & attribute)

    def piece(self, token: int, spelled: bool = False) -> bytes:
        """A control token has none unless it is `spelled`."""
        size = -ll.llama_token_to_piece(self._vocabulary, token, ctypes.create_string_buffer(0), 0, 0, spelled)
        room = ctypes.create_string_buffer(size)
        ll.llama_token_to_piece(self._vocabulary, token, room, size, 0, spelled)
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
