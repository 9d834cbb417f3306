"""Turns the logits of a request's part of a batch into its next tokens."""

from collections.abc import Sequence
from functools import partial

from edgeserve.engine.batching.requests import Part, Request, Seat
from edgeserve.engine.batching.tally import Tally
from edgeserve.engine.beam_slots import BeamSlots
from edgeserve.engine.beams import BeamSearch
from edgeserve.engine.guides import GuideFault
from edgeserve.engine.llama import Context, Model
from edgeserve.engine.logprobs import logprob
from edgeserve.engine.messages import Failed, Reply
from edgeserve.engine.records import Beams, Cached, Finish, Output, Token
from edgeserve.engine.residency.residents import Residents
from edgeserve.engine.sampling import Floats, Sampler


class Answering:
    def __init__(self, model: Model, context: Context, residents: Residents, tally: Tally) -> None:
        self._model, self._context, self._residents, self._tally = model, context, residents, tally
        self.endings, self._suppressed = model.ending_tokens(), model.suppressed_tokens()

    def sampler(self, request: Request) -> Sampler:
        order, size = request.order, self._model.vocabulary_size
        generated = request.chain.tokens[len(order.prompt) :]
        return Sampler(order.sampling, size, self._banned(request), order.prompt, generated)

    def answer(self, part: Part, logits: Sequence[Floats]) -> tuple[list[Reply], int]:
        """The events, and how many tokens of the draft were right.

        Each token is drawn just as without a draft. If it is the draft's, the logits after it are there already.
        """
        request, events, accepted = part.request, list[Reply](), 0
        if beams := request.order.output.beams:
            return self._search(request, part.seat, beams, logits), 0
        for row, guess in zip(logits, [*part.draft, None], strict=True):
            events += self._sample(request, part.seat.sampler, row)
            if isinstance(events[-1], Finish | Failed) or request.chain.tokens[-1] != guess:
                break
            accepted += 1
        if rejected := len(part.draft) - accepted:
            resident = part.seat.resident
            self._context.sequences.take_back(resident.slot, resident.end + part.tokens + accepted, rejected)
        return events, accepted

    def _search(self, request: Request, seat: Seat, beams: Beams, logits: Sequence[Floats]) -> list[Reply]:
        search, slots = seat.search = seat.search or (
            BeamSearch(beams, self.endings, self._banned(request)),
            BeamSlots(seat.resident, beams.width, self._residents, self._context.sequences),
        )
        try:
            slots.follow(search.extend(logits, partial(self._describe, wanted=request.order.output)))
        except FloatingPointError as error:
            return [_damaged(error)]
        if search.is_settled or search.length >= request.order.max_tokens or slots.fill_the_cache:
            return [self._count_cached(request), Finish("stop", search.finish())]
        return []

    def _sample(self, request: Request, sampler: Sampler, logits: Floats) -> Sequence[Reply]:
        events: list[Reply] = []
        if not request.generated:
            events.append(self._count_cached(request))
        try:
            guide = request.guide.result() if request.guide else None
            token = sampler.sample(logits, guide)
            if token in self.endings:
                request.chain.append(token)
                return [*events, Finish("stop")]
            if guide:
                guide.accept([token])
        except FloatingPointError as error:
            return [_damaged(error)]
        except GuideFault as fault:
            return [Failed(f"The answer could not be held to its schema ({fault}): simplify the schema.")]
        request.chain.append(token)
        events.append(self._describe(token, logits, request.order.output))
        if guide and guide.is_complete:
            return [*events, Finish("stop")]
        return [*events, Finish("length")] if request.generated >= request.order.max_tokens else events

    def _count_cached(self, request: Request) -> Cached:
        cached = max(0, len(request.chain) - request.computed_tokens)
        self._tally.count_prompt(len(request.chain), cached)
        return Cached(cached)

    def _describe(self, token: int, logits: Floats, wanted: Output) -> Token:
        piece = self._model.piece(token, token in wanted.spelled)
        if wanted.top_logprobs is None:
            return Token(token, piece)
        return Token(
            token, piece, logprob(logits, token, wanted.top_logprobs, partial(self._model.piece, spelled=True))
        )

    def _banned(self, request: Request) -> list[int]:
        return self._suppressed + self.endings * request.order.sampling.ignore_eos


def _damaged(error: FloatingPointError) -> Failed:
    return Failed(f"Generation failed because {error}: the model file may be damaged.")
