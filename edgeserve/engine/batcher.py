"""Carries out the scheduler's decisions: one batch a step, for all running requests."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from edgeserve.engine.llama import Context, Model, Run
from edgeserve.engine.messages import TOKENS_TO_CLEAR_SUSPICION, Activity, Admitted, Failed, Generate, Reply
from edgeserve.engine.records import Finish, StoreReport, Token, Work
from edgeserve.engine.sampling import Sampler
from edgeserve.engine.scheduler import Demand, Limits, how_many_run, share_batch

# Waking the daemon and the client takes a core from the kernels, so very fast streams go out a few tokens at a time.
_SECONDS_BETWEEN_SENDS = 0.03
_SHORTEST_TIMED_PROMPT = 64
Replies = list[tuple[int, Reply]]


@dataclass
class _Seat:
    """What a request holds while it runs."""

    slot: int
    sampler: Sampler
    computed: int = 0


@dataclass
class _Request:
    id: int
    order: Generate
    tokens: list[int]
    seat: _Seat | None = None

    def demand(self) -> Demand:
        resumed_at = len(self.order.prompt) + len(self.order.generated)
        alone = self.order.alone and len(self.tokens) - resumed_at < TOKENS_TO_CLEAR_SUSPICION
        return Demand(len(self.tokens), self.seat.computed if self.seat else 0, bool(self.seat), alone)


class Batcher:
    def __init__(self, model: Model, context: Context, send: Callable[[Replies], None]) -> None:
        self._model, self._context, self._send = model, context, send
        self._limits = Limits(context.tokens, context.batch_tokens, min(context.parallel, context.batch_tokens))
        self._endings, self._suppressed = model.ending_tokens(), model.suppressed_tokens()
        self._requests: dict[int, _Request] = {}
        self._free_slots = set(range(context.parallel))
        self._widest_batch = 0
        self._decode_work = self._prompt_work = Work()
        self._held: Replies = []
        self._send_by = 0.0

    @property
    def idle(self) -> bool:
        return not self._requests

    def add(self, request_id: int, order: Generate) -> None:
        self._requests[request_id] = _Request(request_id, order, [*order.prompt, *order.generated])

    def remove(self, request_id: int) -> None:
        if request := self._requests.pop(request_id, None):
            self._unseat(request)

    def activity(self) -> Activity:
        """Safe to call from another thread while a batch is computed."""
        seated = [bool(request.seat) for request in list(self._requests.values())]
        counts, kernels = (sum(seated), seated.count(False), self._widest_batch), self._context.kernels
        store = kernels.store_report() if kernels else StoreReport()
        return Activity(*counts, self._context.kernel_report(), store, self._decode_work, self._prompt_work)

    def step(self) -> None:
        queue = list(islice(self._requests.values(), self._limits.parallel))
        count = how_many_run([request.demand() for request in queue], self._limits)
        for request in queue[count:]:
            self._unseat(request)
        running = [(request, request.seat or self._seat(request)) for request in queue[:count]]
        shares = share_batch([request.demand() for request, _ in running], self._limits)
        runs, due = [], []
        for (request, seat), share in zip(running, shares, strict=True):
            if share:
                start, seat.computed = seat.computed, seat.computed + share
                caught_up = seat.computed == len(request.tokens)
                runs.append(Run(seat.slot, start, request.tokens[start : seat.computed], int(caught_up)))
                due += [(request, seat)] * caught_up
        self._widest_batch = max(self._widest_batch, len(runs))
        start_time, missed_before, urgent = time.monotonic(), self._missed_bytes(), max(shares) > 1
        for (request, seat), logits in zip(due, self._context.decode(runs), strict=True):
            events = self._advance(request, seat.sampler, logits)
            self._held += [(request.id, event) for event in events]
            if not isinstance(events[-1], Token):
                self.remove(request.id)
                urgent = True
        self._count_work(runs, time.monotonic() - start_time, self._missed_bytes() - missed_before)
        # If another step like this one would end too late, what is held goes now.
        if urgent or 2 * time.monotonic() - start_time > self._send_by:
            self._flush()

    def _missed_bytes(self) -> int:
        return self._context.kernels.supply.misses.bytes if self._context.kernels else 0

    def _count_work(self, runs: list[Run], seconds: float, missed_bytes: int) -> None:
        tokens = sum(len(run.tokens) for run in runs)
        positions = sum(sum(range(run.position, run.position + len(run.tokens))) for run in runs)
        if tokens == 1:
            self._decode_work += Work(tokens, positions, seconds, missed_bytes)
        elif tokens > _SHORTEST_TIMED_PROMPT:
            self._prompt_work += Work(tokens, positions, seconds, missed_bytes)

    def _flush(self) -> None:
        if self._held:
            self._send(self._held)
            self._held, self._send_by = [], time.monotonic() + _SECONDS_BETWEEN_SENDS

    def _advance(self, request: _Request, sampler: Sampler, logits: NDArray[np.float32]) -> list[Reply]:
        try:
            token = sampler.sample(logits)
        except FloatingPointError as error:
            return [Failed(f"Generation failed because {error}: the model file may be damaged.")]
        if token in self._endings:
            return [Finish("stop")]
        request.tokens.append(token)
        event = Token(token, self._model.piece(token))
        full = len(request.tokens) - len(request.order.prompt) >= request.order.max_tokens
        return [event, Finish("length")] if full else [event]

    def _seat(self, request: _Request) -> _Seat:
        sampling, prompt = request.order.sampling, request.order.prompt
        banned = self._suppressed + self._endings * sampling.ignore_eos
        sampler = Sampler(sampling, self._model.vocabulary_size, banned, prompt, request.tokens[len(prompt) :])
        request.seat = _Seat(min(self._free_slots), sampler)
        self._free_slots.remove(request.seat.slot)
        self._held.append((request.id, Admitted()))
        self._flush()
        return request.seat

    def _unseat(self, request: _Request) -> None:
        if request.seat:
            self._context.forget(request.seat.slot)
            self._free_slots.add(request.seat.slot)
            request.seat = None
