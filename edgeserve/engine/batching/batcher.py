"""Carries out the scheduler's decisions: one batch a step, for all running requests."""

import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, wait
from itertools import islice

from edgeserve.engine.batching import scheduler
from edgeserve.engine.batching.answering import Answering
from edgeserve.engine.batching.requests import Part, Request, Seat
from edgeserve.engine.batching.scheduler import Limits
from edgeserve.engine.batching.tally import Tally
from edgeserve.engine.guides import Guides
from edgeserve.engine.llama import Context, Model
from edgeserve.engine.messages import Admitted, Failed, Generate, Reply
from edgeserve.engine.pace import Pace
from edgeserve.engine.records import Cached, Finish
from edgeserve.engine.reports import Progress
from edgeserve.engine.residency.resident import Resident
from edgeserve.engine.residency.residents import Residents
from edgeserve.engine.sliding import Window
from edgeserve.engine.speculator import Speculator, Stream
from edgeserve.kv.pages import Chain
from edgeserve.kv.routes import Layout, Route
from experts.kernels.jobs import DECODE_TOKENS

# Waking the daemon and the client takes a core from the kernels, so very fast streams go out a few tokens at a time.
_SECONDS_BETWEEN_SENDS = 0.06
_SECONDS_TO_RESTORE = 0.1
_SECONDS_FOR_GRAMMAR, _SECONDS_FOR_PEERS = 0.02, 0.01
# With experts on the disk, any piece of a prompt reads nearly all of them.
_LEAST_CHUNK_TOKENS, _LEAST_CHUNK_TOKENS_FROM_DISK = 16, 64
# A request waits for a running one that is about to compute this much of its text.
_TOKENS_WORTH_WAITING_FOR = 64
# Or to restore this much. Each would else restore a copy, into cells of its own.
_CELLS_WORTH_WAITING_FOR = 1024
Replies = list[tuple[int, Reply]]


_Running = list[tuple[Request, Seat]]


class Batcher:
    def __init__(
        self,
        model: Model,
        context: Context,
        residents: Residents,
        pace: Pace,
        speculator: Speculator,
        send: Callable[[Replies], None],
    ) -> None:
        self._context, self._residents, self._pace, self._send = context, residents, pace, send
        self._speculator, self._slots = speculator, min(context.parallel, context.batch_tokens)
        self.most_beams = self._slots * context.sequences.can_fork
        self.tally = Tally(context)
        self.answering = Answering(model, context, residents, self.tally)
        self.guides = Guides(model, self.answering.endings)
        self._requests: dict[int, Request] = {}
        self._held: Replies = []
        self._send_by = 0.0

    @property
    def idle(self) -> bool:
        return not self._requests

    def counts(self) -> tuple[int, int]:
        """Running and waiting. Safe to call from another thread while a batch is computed."""
        seated = [bool(request.seat) for request in list(self._requests.values())]
        return sum(seated), seated.count(False)

    def progress(self) -> list[Progress]:
        """For any thread."""
        return [request.progress() for request in list(self._requests.values())]

    def add(self, request_id: int, order: Generate, chain: Chain) -> None:
        if (beams := order.output.beams) and beams.width > self.most_beams:
            self._send([(request_id, Failed("The model has moved to where it has too few slots for these beams."))])
            return
        request = Request(request_id, order, chain, Window(len(order.prompt), order.output.window))
        exact = request.exact_chain
        seconds = self._pace.seconds(self._residents.route(exact).reused_tokens, len(exact))
        request.due = scheduler.due_time(time.monotonic(), seconds)
        if constraint := order.output.constraint:
            request.guide = self.guides.prepare(constraint, order.generated)
            # The experts make way for what it took.
            request.guide.add_done_callback(lambda _: self._context.footprint.review())
        if order.sources:
            request.inquiry = self._residents.borrowing.inquire(order.sources, exact, seconds)
        self._requests[request_id] = request

    def remove(self, request_id: int) -> None:
        if request := self._requests.pop(request_id, None):
            self._unseat(request)
            if request.guide:
                request.guide.cancel()

    def park_all(self) -> None:
        for request in self._requests.values():
            self._unseat(request)

    def step(self) -> None:
        start_time = time.monotonic()
        running = self._admit()
        if not running:
            wait(
                [request.guide for request in self._requests.values() if request.guide],
                _SECONDS_FOR_GRAMMAR,
                FIRST_COMPLETED,
            )
        until = time.monotonic() + _SECONDS_TO_RESTORE
        for request, seat in running:
            self._residents.restore(seat.resident, until)
            self._residents.slide(seat.resident, request.window)
        # The last in the order give way when the cache is full. They come back from their pages.
        while not self._residents.make_room(sum(shares := self._shares(running))):
            self._unseat(running.pop()[0])
        self._compute(
            [Part(*seated, share) for seated, share in zip(running, shares, strict=True) if share], start_time
        )

    def _compute(self, batch: list[Part], start_time: float) -> None:
        drafting_began = time.monotonic()
        batch = self._with_draft(batch)
        drafting_seconds = time.monotonic() - drafting_began
        runs_by_part = [part.runs for part in batch]
        runs = [run for its_runs in runs_by_part for run in its_runs]
        if not runs and any(request.awaits_peers for request in self._requests.values()):
            self._residents.borrowing.wait_for_news(_SECONDS_FOR_PEERS)
        with self.tally.timing(runs, self._pace):
            logits = iter(self._context.decode(runs) if runs else [])
        ended, kept = [], []
        for part, its_runs in zip(batch, runs_by_part, strict=True):
            request, rows = part.request, list(islice(logits, sum(run.outputs for run in its_runs)))
            tokens = 0 if part.seat.search else part.tokens
            request.computed_tokens += tokens
            events, accepted = self.answering.answer(part, rows) if rows else ([], 0)
            kept.append(tokens + accepted)
            if events and isinstance(events[0], Cached):
                self._send_by = 0
            self._held += [(request.id, event) for event in events]
            ended += [(request, event) for event in events if isinstance(event, Finish | Failed)]
        self.tally.end_step(kept[-1] - 1 if batch and batch[-1].draft else 0, drafting_seconds)
        # Before their clients hear of it, or a status could still count them.
        for request, _ in ended:
            del self._requests[request.id]
        # If another step like this one would end too late, what is held goes now.
        if ended or any(part.tokens > 1 for part in batch) or 2 * time.monotonic() - start_time > self._send_by:
            self._flush()
        if runs:
            self._speculator.note(runs, self.tally.last_seconds, batch[-1].request.chain, kept[-1])
        for part, tokens in zip(batch, kept, strict=True):
            if tokens:
                self._residents.advance(part.seat.resident, tokens)
        for request, event in ended:
            self._unseat(request, keep=isinstance(event, Finish))

    def _with_draft(self, batch: list[Part]) -> list[Part]:
        """Only among streams that need no checkpoint. A first token never waits for a draft."""
        for request, seat, _, _ in batch:
            end = seat.resident.end + 1
            if end < len(request.chain) or end in seat.resident.checkpoints_due or not request.generated:
                return batch
        cells = self._residents.free_cells(DECODE_TOKENS) - len(batch)
        if not (drafted := self._speculator.draft([part.seat.stream for part in batch], cells)):
            return batch
        *others, last = sorted(batch, key=lambda part: part.seat.stream is drafted[0])
        end = last.seat.resident.end
        return [*others, last._replace(draft=drafted[1][: last.request.window.next_drop(end) - end - 1])]

    def _limits(self) -> Limits:
        context, waits = self._context, len(self._requests) > 1
        least = _LEAST_CHUNK_TOKENS_FROM_DISK if waits and context.footprint.experts_are_short else _LEAST_CHUNK_TOKENS
        return Limits(context.tokens, context.batch_tokens, least)

    def _shares(self, running: _Running) -> list[int]:
        demands = [request.demand(seat.resident.end, self._stop(request, seat.resident)) for request, seat in running]
        return scheduler.share_batch(demands, self._limits(), self._pace.chunk_seconds)

    def _stop(self, request: Request, resident: Resident) -> int:
        """Sent again, a prompt has only its last token computed. To give the same answer, it must round alike now."""
        sampling, last = request.order.sampling, len(request.chain) - 1
        repeatable = self._residents.layout is Layout.RANGES and (sampling.seed is not None or not sampling.temperature)
        stop = min(len(request.chain) if resident.dropped else resident.stop, request.window.next_drop(resident.end))
        return min(stop, last) if repeatable and last - resident.end >= DECODE_TOKENS else stop

    def _admit(self) -> _Running:
        queue = sorted(self._requests.values(), key=lambda request: request.due)
        running = [(request, request.seat) for request in queue if request.seat]
        for request in queue:
            if request.seat or request.awaits_peers or (request.guide and not request.guide.done()):
                continue
            is_full = sum(other.slots for other, _ in running) + request.slots > self._slots
            if running and (is_full or request.alone or running[0][0].alone):
                break
            if running and self._context.footprint.is_over_target():
                break
            others = {seat.resident for _, seat in running}
            if request.too_large_beside == others:
                break
            if (waits := request.waits_for) and waits[0] in others and waits[0].has_yet_to_share(waits[1]):
                continue
            route = self._residents.route(request.exact_chain)
            if any(self._must_wait(request, route, other) for other in others):
                continue
            demands = [other.demand(seat.resident.end) for other, seat in running]
            candidate = request.demand(self._residents.shared_with_running(route))
            if not scheduler.can_admit(candidate, demands, self._residents.running_cells(), self._limits()):
                request.too_large_beside = others
                break
            running.append((request, self._seat(request)))
        return [(request, request.seat) for request in queue if request.seat]

    def _must_wait(self, request: Request, route: Route, other: Resident) -> bool:
        """If so, it also has the other leave a checkpoint where their texts part."""
        chain, needs_checkpoint = request.exact_chain, self._residents.layout is not Layout.RANGES
        common = min(chain.common_length(other.chain), len(chain) - 1)
        if needs_checkpoint:
            common = chain.last_cut(common)
        least = route.reused_tokens + _TOKENS_WORTH_WAITING_FOR
        if other.to_restore and not needs_checkpoint:
            least = min(least, (route.taken.tokens if route.taken else 0) + _CELLS_WORTH_WAITING_FOR)
        if waits := other.length < common >= least:
            request.waits_for = other, common
            if needs_checkpoint:
                other.checkpoints_due.add(common)
        return waits

    def _flush(self) -> None:
        if self._held:
            self._send(self._held)
            self._held, self._send_by = [], time.monotonic() + _SECONDS_BETWEEN_SENDS

    def _seat(self, request: Request) -> Seat:
        sampler, prompt = self.answering.sampler(request), request.order.prompt
        # First, so that it is a suspect if the engine dies over its pages.
        self._held.append((request.id, Admitted()))
        self._flush()
        resident = self._residents.seat(request.exact_chain, len(prompt), request.inquiry)
        request.seat = Seat(resident, sampler, Stream(request.chain, len(prompt) + request.order.max_tokens))
        return request.seat

    def _unseat(self, request: Request, keep: bool = True) -> None:
        if seat := request.seat:
            if seat.search:
                seat.search[1].close()
            if not keep:
                self._residents.drop(seat.resident)
            elif seat.search:
                self._residents.rest_on_prompt(seat.resident)
            else:
                self._residents.rest(seat.resident)
            request.seat = None
