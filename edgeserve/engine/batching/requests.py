"""A request in the engine, what it holds while it runs, and its part of a batch."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from edgeserve.engine.batching.scheduler import Demand
from edgeserve.engine.beam_slots import BeamSlots
from edgeserve.engine.beams import BeamSearch
from edgeserve.engine.guides import Guide
from edgeserve.engine.llama import Run
from edgeserve.engine.messages import TOKENS_TO_CLEAR_SUSPICION, Generate
from edgeserve.engine.reports import Progress
from edgeserve.engine.residency.borrowing import Inquiry
from edgeserve.engine.residency.resident import Resident
from edgeserve.engine.sampling import Sampler
from edgeserve.engine.sliding import Window
from edgeserve.engine.speculator import Stream
from edgeserve.kv.pages import Chain


@dataclass
class Seat:
    """What a request holds while it runs."""

    resident: Resident
    sampler: Sampler
    stream: Stream
    # Of a beam search, once its prompt is computed.
    search: tuple[BeamSearch, BeamSlots] | None = None


@dataclass
class Request:
    id: int
    order: Generate
    chain: Chain
    window: Window
    due: float = 0.0
    guide: Future[Guide] | None = None
    inquiry: Inquiry | None = None
    computed_tokens: int = 0
    seat: Seat | None = None
    # Why it was last passed over. Finding its route again for every token would slow the streams.
    waits_for: tuple[Resident, int] | None = None
    too_large_beside: set[Resident] | None = None

    @property
    def generated(self) -> int:
        return len(self.chain) - len(self.order.prompt)

    @property
    def exact_chain(self) -> Chain:
        """What it may take from other sequences and from pages. As in any chain, that is all but the last token."""
        return self.chain if len(self.chain) <= self.window.first_drop else self._chain_to_first_drop

    @cached_property
    def _chain_to_first_drop(self) -> Chain:
        return self.chain.first(self.window.first_drop + 1)

    @property
    def alone(self) -> bool:
        return self.order.alone and self.generated - len(self.order.generated) < TOKENS_TO_CLEAR_SUSPICION

    @property
    def awaits_peers(self) -> bool:
        if self.seat:
            return self.seat.resident.awaits_peer
        return self.inquiry is not None and not self.inquiry.is_settled

    @property
    def slots(self) -> int:
        return beams.width if (beams := self.order.output.beams) else 1

    def demand(self, computed: int, stop: int = 0) -> Demand:
        if self.seat and self.seat.search:
            search, length = self.seat.search[0], len(self.chain)
            return Demand(length, length - 1, self.order.max_tokens - search.length, length, self.slots)
        allowance, gone = (self.order.max_tokens - self.generated) * self.slots, self.window.dropped_at(computed)
        return Demand(len(self.chain) - gone, computed - gone, allowance, stop - gone, 1, self.window.first_drop)

    def progress(self) -> Progress:
        seat, prompt = self.seat, len(self.order.prompt)
        length = seat.resident.length if seat else 0
        cached = min(max(0, length - self.computed_tokens), prompt)
        generated = seat.search[0].length if seat and seat.search else self.generated
        return Progress(self.order.output.label, bool(seat), prompt, min(length, prompt), cached, generated)


class Part(NamedTuple):
    """Of a batch."""

    request: Request
    seat: Seat
    tokens: int
    draft: Sequence[int] = ()

    @property
    def runs(self) -> list[Run]:
        if self.seat.search:
            search, slots = self.seat.search
            return slots.runs(search.last_tokens)
        resident, chain = self.seat.resident, self.request.chain
        start, end = resident.end, resident.end + self.tokens
        outputs = (end == len(chain)) + len(self.draft)
        return [Run(resident.slot, start, [*chain.tokens[start:end], *self.draft], outputs, resident.dropped)]
