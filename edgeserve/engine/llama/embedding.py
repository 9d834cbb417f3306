"""Computes an embedding model's vectors."""

import ctypes
from array import array
from collections.abc import Sequence
from typing import Any

import llama_cpp as ll
import numpy as np
from numpy.typing import NDArray

from edgeserve.engine.embedding.records import BATCH_INPUTS, BATCH_TOKENS, Input
from edgeserve.engine.llama.model import Model, cause
from edgeserve.errors import UserError
from experts.ggml.crowding import Crowding
from experts.ggml.lazy_memory import lazy_buffers


class EmbeddingContext:
    """It lasts as long as its process."""

    def __init__(self, model: Model, context_tokens: int, threads: int) -> None:
        parameters = ll.llama_context_default_params()
        # A model that looks both ways must see an input in one piece.
        parameters.n_ctx = parameters.n_batch = parameters.n_ubatch = max(context_tokens, BATCH_TOKENS)
        parameters.n_seq_max, parameters.n_threads, parameters.n_threads_batch = BATCH_INPUTS, threads, threads
        parameters.embeddings = parameters.kv_unified = parameters.no_perf = True
        with lazy_buffers(parameters.n_ctx):
            self._handle: Any = ll.llama_init_from_model(model.handle, parameters)
        if not self._handle:
            raise UserError(f"No context could be made for it ({cause()}): use another embedding model.")
        self._model, self._batch = model, ll.llama_batch_ext_init(self._handle)
        self._row = ctypes.POINTER(ctypes.c_float * ll.llama_model_n_embd_out(model.handle))
        self._opening, self._closing = _frame_of(model)
        self._threads, self._crowding = threads, Crowding()

    def frame(self, given: Input) -> Sequence[int]:
        """Tokens that the client has framed itself are not framed twice."""
        if isinstance(given, str):
            return array("i", self._opening + self._model.tokenise([given]) + self._closing)
        tokens = list(given)
        opening = [] if tokens[: len(self._opening)] == self._opening else self._opening
        closing = [] if tokens[len(tokens) - len(self._closing) :] == self._closing else self._closing
        return array("i", opening + tokens + closing)

    def embed(self, inputs: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        """Pooled as the model's file says."""
        batch: Any = self._batch
        if memory := ll.llama_get_memory(self._handle):
            ll.llama_memory_clear(memory, False)
        ll.llama_batch_ext_clear(batch)
        for sequence, tokens in enumerate(inputs):
            for position, token in enumerate(tokens):
                index = ll.llama_batch_ext_add_token(batch, sequence, token)
                if index < 0:
                    raise ValueError(f"llama.cpp refused a token with code {index}")
                ll.llama_batch_ext_set_pos(batch, index, ctypes.byref(ll.llama_pos(position)))
                ll.llama_batch_ext_set_output_embd(batch, index, True)
        threads = min(self._threads, self._crowding.free_cores())
        ll.llama_set_n_threads(self._handle, threads, threads)
        # A model without a KV cache is encoded by this, too.
        if status := ll.llama_process(self._handle, ll.LLAMA_PROCESS_TYPE_DECODE, batch):
            raise RuntimeError(f"llama.cpp failed on a batch with status {status} ({cause()})")
        self._crowding.computed()
        rows = (ctypes.cast(ll.llama_get_embeddings_seq(self._handle, at), self._row) for at in range(len(inputs)))
        return np.stack([np.frombuffer(memoryview(row.contents), np.float32) for row in rows])


def _frame_of(model: Model) -> tuple[list[int], list[int]]:
    """Such as [CLS] and [SEP]. Each kind of tokeniser has rules of its own for them, so they are read off a sample."""
    vocabulary: Any = ll.llama_model_get_vocab(model.handle)
    room = (ll.llama_token * 16)()
    framed, plain = room[: ll.llama_tokenize(vocabulary, b"a", 1, room, len(room), True, False)], model.tokenise(["a"])
    start = framed.index(plain[0])
    return framed[:start], framed[start + len(plain) :]
