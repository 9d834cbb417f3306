"""The models that can draft tokens: the served model's own head, and a smaller model. Each sees only recent text."""

import ctypes
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import llama_cpp as ll
import numpy as np
from numpy.typing import NDArray

from edgeserve.engine.llama.context import Context, Run, keep_states
from edgeserve.engine.llama.model import Model, cause
from edgeserve.engine.records import DRAFTER_BATCH_TOKENS, DRAFTER_CONTEXT_TOKENS, EngineOptions
from edgeserve.errors import UserError
from edgeserve.kv.pages import Chain
from edgeserve.kv.routes import Layout
from experts.ggml.abi import function
from experts.ggml.device import registered
from experts.ggml.lazy_memory import lazy_buffers

Floats = NDArray[np.float32]
# Vocabularies are padded to different sizes.
_MOST_EXTRA_TOKENS, _EVERY_NTH_COMPARED = 1024, 37
_states_of = function("llama_get_embeddings_nextn", ctypes.c_void_p, ctypes.c_void_p)


class Head:
    """A layer after the last, which takes a token and the model's state before it, and predicts the next token."""

    name = "head"

    def __init__(self, model: Model, target: Context, cleanup: ExitStack) -> None:
        self._model, self._target, self._width = model, target, ll.llama_model_n_embd_out(model.handle)
        parameters = ll.llama_context_default_params()
        parameters.ctx_type, parameters.n_outputs_max = ll.LLAMA_CONTEXT_TYPE_MTP, 1
        parameters.n_ctx = DRAFTER_CONTEXT_TOKENS
        parameters.n_batch = parameters.n_ubatch = DRAFTER_BATCH_TOKENS
        parameters.n_threads = parameters.n_threads_batch = target.threads
        parameters.kv_unified = parameters.no_perf = True
        with lazy_buffers(DRAFTER_CONTEXT_TOKENS), ExitStack() as meanwhile:
            if target.kernels:
                meanwhile.enter_context(target.kernels.backend.offered())
                meanwhile.enter_context(registered())
            self._handle: Any = ll.llama_init_from_model(model.handle, parameters)
        if not self._handle:
            raise UserError(f"The model's draft head cannot be run ({cause()}): start with --speculate off.")
        cleanup.callback(ll.llama_free, self._handle)
        self._batch: Any = ll.llama_batch_ext_init(self._handle)
        cleanup.callback(ll.llama_batch_ext_free, self._batch)
        keep_states(self._handle, True, True)
        self._chain: Chain | None = None
        # The model's states that the head has yet to see. They end before this position.
        self._states: deque[Floats] = deque(maxlen=DRAFTER_BATCH_TOKENS)
        self._end = 0

    def follow(self, chain: Chain, position: int, tokens: int) -> None:
        if chain is not self._chain or position != self._end:
            self._states.clear()
            self._forget(0, -1)
        states = _floats(_states_of(self._target.handle), tokens * self._width)
        self._states.extend(map(np.copy, states.reshape(tokens, -1)[-DRAFTER_BATCH_TOKENS:]))
        self._chain, self._end = chain, position + tokens

    def draft(self, chain: Chain, count: int) -> list[int]:
        if chain is not self._chain or len(chain) != self._end + 1 or not self._states:
            return []
        start, oldest = len(chain) - len(self._states), len(chain) + count - DRAFTER_CONTEXT_TOKENS
        # llama.cpp allows no gap in a sequence.
        has_gap = ll.llama_memory_seq_pos_max(ll.llama_get_memory(self._handle), 0) != start - 1
        self._forget(0, -1 if has_gap else max(0, oldest))
        states = list(self._states)
        self._states.clear()
        # Some families give the head's own state only for a batch of one token.
        if count > 1 and len(states) > 1:
            self._compute(start, chain.tokens[start:-1], states[:-1], with_logits=False)
            start, states = self._end, states[-1:]
        tokens = [self._predict(start, chain.tokens[start:], states)]
        for position in range(len(chain), len(chain) + count - 1):
            state = _floats(_states_of(self._handle), self._width).copy()
            tokens.append(self._predict(position, tokens[-1:], [state]))
        self._forget(len(chain), -1)
        return tokens

    def _forget(self, start: int, end: int) -> None:
        ll.llama_memory_seq_rm(ll.llama_get_memory(self._handle), 0, start, end)

    def _predict(self, start: int, tokens: Sequence[int], states: Sequence[Floats]) -> int:
        self._compute(start, tokens, states, with_logits=True)
        return int(_floats(ll.llama_get_logits_ith(self._handle, -1), self._model.vocabulary_size).argmax())

    def _compute(self, start: int, tokens: Sequence[int], states: Sequence[Floats], with_logits: bool) -> None:
        batch = self._batch
        ll.llama_batch_ext_clear(batch)
        for position, (token, state) in enumerate(zip(tokens, states, strict=True), start):
            index = ll.llama_batch_ext_add_token(batch, 0, token)
            ll.llama_batch_ext_set_pos(batch, index, ctypes.byref(ll.llama_pos(position)))
            data = ctypes.cast(state.__array_interface__["data"][0], ctypes.POINTER(ctypes.c_float))
            ll.llama_batch_ext_set_embd_state(batch, index, ll.llama_embd(data, 1, self._width))
        ll.llama_batch_ext_set_output_logits(batch, index, with_logits)
        if status := ll.llama_process(self._handle, ll.LLAMA_PROCESS_TYPE_DECODE, batch):
            raise RuntimeError(f"llama.cpp failed on a draft with status {status} ({cause()})")
        if self._target.kernels:
            self._target.kernels.supply.check()


class DraftModel:
    """A smaller model with the same vocabulary."""

    name = "draft model"

    def __init__(self, path: Path, target: Model, threads: int, own_kernels: bool, cleanup: ExitStack) -> None:
        model = cleanup.enter_context(Model(path, unread=own_kernels))
        self._shared = min(model.vocabulary_size, target.vocabulary_size)
        compared = range(
            0, self._shared - _MOST_EXTRA_TOKENS * (self._shared > 8 * _MOST_EXTRA_TOKENS), _EVERY_NTH_COMPARED
        )
        if abs(model.vocabulary_size - target.vocabulary_size) > _MOST_EXTRA_TOKENS or any(
            model.piece(token) != target.piece(token) for token in compared
        ):
            raise UserError(f"{path} has another vocabulary than the model: give --draft-model one of its family.")
        tokens = min(DRAFTER_CONTEXT_TOKENS, ll.llama_model_n_ctx_train(model.handle))
        options = EngineOptions(path, tokens, threads, parallel=1, own_kernels=own_kernels)
        self._context = context = cleanup.enter_context(Context(model, options, 1))
        if context.sequences.layout is Layout.SNAPSHOTS:
            raise UserError(f"A model of {path}'s family cannot take tokens back: give --draft-model another.")
        # Its kernels are compiled and its experts read now, and not in the middle of a stream.
        self._predict(0, [0])
        while context.kernels and context.kernels.supply.fill():
            pass
        self._chain: Chain | None = None
        # The part of the chain that it has computed.
        self._start = self._end = 0

    def follow(self, chain: Chain, position: int, tokens: int) -> None:
        """It needs only the text."""

    def draft(self, chain: Chain, count: int) -> list[int]:
        context = self._context
        fresh_start = max(0, len(chain) - min(DRAFTER_BATCH_TOKENS, context.tokens // 2))
        is_full = len(chain) - self._start + count > context.tokens
        if chain is not self._chain or is_full or not fresh_start <= self._end < len(chain):
            context.sequences.drop(0)
            self._chain, self._start, self._end = chain, fresh_start, fresh_start
        unseen = [min(token, self._shared - 1) for token in chain.tokens[self._end :]]
        tokens, self._end = [self._predict(self._end - self._start, unseen)], len(chain)
        length = self._end - self._start
        if count > 1:
            with self._returning_to(length):
                for position in range(length, length + count - 1):
                    tokens.append(self._predict(position, tokens[-1:]))
        return tokens

    @contextmanager
    def _returning_to(self, length: int) -> Iterator[None]:
        sequences = self._context.sequences
        state = sequences.get_checkpoint(0, lambda _: sequences.layout is Layout.CHECKPOINTS)
        yield
        sequences.branch(0, 0, length)
        if state is not None and not sequences.put_checkpoint(0, length, state):
            self._chain = None

    def _predict(self, position: int, tokens: Sequence[int]) -> int:
        return int(self._context.decode([Run(0, position, tokens, 1)])[0][: self._shared].argmax())


def _floats(pointer: Any, count: int) -> Floats:
    return np.frombuffer(memoryview(ctypes.cast(pointer, ctypes.POINTER(ctypes.c_float * count)).contents), np.float32)
