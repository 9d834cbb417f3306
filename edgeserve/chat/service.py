"""Answers chat requests from one loaded model."""

import time
from array import array
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from datetime import date
from itertools import islice, takewhile

from cachetools import TTLCache

from edgeserve.chat import beams
from edgeserve.chat.answer import Answer
from edgeserve.chat.records import ChatRequest, Event, Refusal, ToolChoice, TooLong
from edgeserve.chat.rendered import Rendered
from edgeserve.chat.renderer import Renderer
from edgeserve.chat.tokens import Tokeniser, slices
from edgeserve.engine.records import Cached, Finish, Output, Prompt, Sampling
from edgeserve.engine.sliding import Window, why_it_cannot_slide
from edgeserve.engine.supervision.supervisor import Engine

# Cutting a text changes how its last word or so is tokenised, by far fewer tokens than this.
CUT_MARGIN_TOKENS = 1024
# A conversation that has rested for this long is told the new date.
SECONDS_TO_KEEP_DATE = 4 * 3600


class Chat:
    def __init__(
        self, engine: Engine, renderer: Renderer, sampling_defaults: Mapping[str, float], window: int | None = None
    ) -> None:
        self._engine, self._renderer, self._sampling_defaults = engine, renderer, sampling_defaults
        self._tokeniser, self._window = Tokeniser(engine), window
        self._days: TTLCache[int, date] = TTLCache(1024, SECONDS_TO_KEEP_DATE)
        # Tokenising megabytes takes many seconds, and holds up other requests.
        self._slice_characters = max(2**18, 8 * engine.facts.context_tokens)

    async def start(self, request: ChatRequest) -> list[AsyncGenerator[Event, None]]:
        """One stream for each answer. Raises every Refusal before it returns. Closing a stream cancels its work."""
        sampling = Sampling(**{**self._sampling_defaults, **request.sampling})
        self._check_ids(sampling.logit_bias, "logit_bias")
        if self._window and (reason := why_it_cannot_slide(self._engine.facts)):
            raise Refusal(reason, param="model")
        rendered = await self._render(request)
        if request.beams:
            beams.check(request, rendered, self._engine.facts)
        prompt = await self._fitting(rendered.prompt, request)
        # The streams keep only what they need, for as long as they wait.
        rendered, request = replace(rendered, prompt=()), replace(request, messages=(), prompt=None)
        if request.beams:
            outputs = beams.dealt(self._generate(prompt, sampling, request, rendered), request.answers)
        else:
            seeds = [None if sampling.seed is None else sampling.seed + index for index in range(request.answers)]
            outputs = [self._generate(prompt, replace(sampling, seed=seed), request, rendered) for seed in seeds]
        return [self._answer(each, prompt, request, rendered) for each in outputs]

    async def count(self, request: ChatRequest) -> int:
        """The prompt's tokens. Far beyond the context, it may be off by a few."""
        prompt = (await self._render(replace(request, tool_choice=ToolChoice("none")))).prompt
        first, *rest = slices(prompt, self._slice_characters)
        tokens = len(await self._tokenise(first, request))
        return tokens + sum([len(await self._tokeniser.tokenise(part, request.owner)) for part in rest])

    async def tokenise(self, request: ChatRequest) -> "array[int]":
        return await self._fitting((await self._render(request)).prompt, request)

    async def _render(self, request: ChatRequest) -> Rendered:
        if request.prompt is not None and request.schema is not None:
            raise Refusal("A schema needs messages: use a chat endpoint.", param="response_format")
        if isinstance(request.prompt, tuple):
            self._check_ids(request.prompt, "prompt")
            return Rendered(request.prompt)
        return await self._renderer.render(request, self._day(request))

    def _day(self, request: ChatRequest) -> date:
        """Templates put the date first, so at midnight a running conversation would be computed again."""
        opening = tuple(takewhile(lambda message: message.role != "assistant", request.messages))
        name, is_new = hash((request.owner, opening)), len(opening) == len(request.messages)
        self._days[name] = day = date.today() if is_new else self._days.get(name, date.today())
        return day

    async def _fitting(self, prompt: Prompt, request: ChatRequest) -> "array[int]":
        """The prompt's tokens, which leave room in the context for at least one more."""
        context = self._engine.facts.context_tokens
        head, *more = islice(slices(prompt, self._slice_characters), 2)
        if more and (at_least := len(await self._tokenise(head, request)) - CUT_MARGIN_TOKENS) >= context:
            raise TooLong(at_least, context, counted_whole=False)
        tokens = await self._tokenise(prompt, request)
        if len(tokens) >= context:
            raise TooLong(len(tokens), context)
        if not tokens and request.prompt is not None:
            raise Refusal("The prompt is empty: give some text to go on from.", param="prompt")
        if not tokens:
            raise Refusal("The chat template made an empty prompt: check the messages or --template.", "template_error")
        return tokens

    async def _tokenise(self, prompt: Prompt, request: ChatRequest) -> "array[int]":
        if isinstance(request.prompt, tuple):
            return array("i", request.prompt[: len(prompt)])
        tokens, leading = await self._tokeniser.tokenise(prompt, request.owner), self._engine.facts.leading_token
        if leading is not None and leading not in tokens[:1]:
            tokens.insert(0, leading)
        return tokens

    def _check_ids(self, tokens: Iterable[int], field: str) -> None:
        size = self._engine.facts.vocabulary_size
        if not all(0 <= token < size for token in tokens):
            raise Refusal(f"{field}: this model's token ids run from 0 to {size - 1}.", param=field)

    def _generate(
        self, prompt: Sequence[int], sampling: Sampling, request: ChatRequest, rendered: Rendered
    ) -> beams.Outputs:
        """Nothing is sent to the engine until this is read."""
        facts, window = self._engine.facts, None if request.beams else self._window
        room = Window(len(prompt), window).answer_room(facts)
        markup = facts.control_tokens.keys() & (rendered.format.tokens if rendered.format else ())
        spelled = frozenset(map(facts.control_tokens.__getitem__, markup))
        wanted = Output(rendered.constraint, request.top_logprobs, spelled, request.meter.id, request.beams, window)
        return self._engine.generate(prompt, sampling, min(request.max_tokens or room, room), request.owner, wanted)

    async def _answer(
        self, outputs: beams.Outputs, prompt: Sequence[int], request: ChatRequest, rendered: Rendered
    ) -> AsyncGenerator[Event, None]:
        meter = request.meter
        meter.prompt_tokens += len(prompt)
        answer, cached, cut_short = Answer(request, rendered), 0, False
        async with aclosing(outputs):
            async for output in outputs:
                if isinstance(output, Cached):
                    cached = output.tokens
                    meter.cached_tokens += cached
                    meter.first_token_at = meter.first_token_at or time.monotonic()
                elif isinstance(output, Finish):
                    cut_short = output.reason == "length"
                else:
                    meter.generated_tokens += 1
                    for piece in answer.feed(output):
                        yield piece
                if answer.over:
                    break
        for piece in answer.finish(cut_short):
            yield piece
        yield answer.done(cut_short, len(prompt), cached)
