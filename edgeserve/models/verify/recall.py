"""Reads texts as the server does when their beginning comes from the prompt cache. It runs in a child."""

import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgeserve.engine.core import Core
from edgeserve.engine.llama import Run
from edgeserve.engine.pace import Pace
from edgeserve.engine.records import PAGE_TRANSIT_BYTES, EngineOptions, PromptCost
from edgeserve.engine.residency.residents import Residents
from edgeserve.errors import UserError
from edgeserve.kv.pages import Chain
from edgeserve.kv.tiers import Tiers
from edgeserve.models.verify import corpus, needles
from edgeserve.models.verify.lossy_records import CACHED_TOKENS, SCORED_TOKENS, Reading, Work
from edgeserve.models.verify.statistics import kl_divergence, surprise

_TOKENS_FOR_FACTS = 512


class _Continued(NamedTuple):
    cached: list[int]
    # With one more token than is scored, since each is scored by the next.
    following: list[int]


class _Cache:
    """A prompt cache for one text, in RAM and apart from the user's."""

    def __init__(self, core: Core) -> None:
        self._context, self._tiers = core.context, Tiers(0, PAGE_TRANSIT_BYTES, self)
        # At this cost, every page is worth restoring.
        self._residents = Residents(core.context, self._tiers, Pace(PromptCost(1e3)), "", core.coder)

    def spare_bytes(self) -> int:
        return sys.maxsize

    def set_aside(self, size_bytes: int) -> bool:
        return True

    def store(self, tokens: list[int]) -> None:
        """Computes them, and leaves them as pages and nowhere else."""
        self._residents.evict_all(save=False)
        self._tiers.clear()
        resident = self._residents.seat(Chain(b"", (), tokens), len(tokens), None)
        while resident.length < len(tokens):
            end = min(resident.stop, resident.length + self._context.batch_tokens)
            self._context.decode([Run(resident.slot, resident.length, tokens[resident.length : end], 0)])
            self._residents.advance(resident, end - resident.length)
        self._residents.rest(resident)
        self._residents.evict_all(save=True)

    def go_on(self, stored: list[int], tokens: Sequence[int]) -> NDArray[np.float32]:
        """The logits after each of the tokens."""
        resident = self._residents.seat(Chain(b"", (), [*stored, *tokens]), len(stored), None)
        self._residents.restore(resident, math.inf)
        assert resident.length == len(stored)
        logits = np.stack(self._context.decode([Run(resident.slot, len(stored), tokens, len(tokens))]))
        self._residents.rest_on_prompt(resident)
        return logits


def read(options: EngineOptions, work: Work, reference: Path, is_reference: bool) -> Reading:
    """The reference writes its logits to that file, and the others are compared with them."""
    kl, surprises, found = [], [], dict.fromkeys(needles.DEPTHS, 0)
    with (
        Core(options, lambda _: None) as core,
        core.context.with_outputs(SCORED_TOKENS),
        reference.open("wb" if is_reference else "rb") as file,
    ):
        cache = _Cache(core)
        for cached, following in _passages(core, work):
            cache.store(cached)
            for logits, token in zip(cache.go_on(cached, following[:-1]), following[1:], strict=True):
                if not np.isfinite(logits).all():
                    raise UserError("The model's logits are not finite: try another file of this model.")
                if is_reference:
                    file.write(logits.data)
                else:
                    kl.append(kl_divergence(np.frombuffer(file.read(logits.nbytes), np.float32), logits))
                surprises.append(surprise(logits, token))
        ratio = core.coder.ratio
        for text, questions in _haystacks(core, work):
            cache.store(text)
            for depth, asked, answer in questions:
                guesses = cache.go_on(text, [*asked, *answer[:-1]])[-len(answer) :].argmax(1)
                found[depth] += guesses.tolist() == answer
        return Reading(np.array(kl), np.array(surprises), found, ratio)


def _passages(core: Core, work: Work) -> Iterator[_Continued]:
    leading, left = _leading(core), work.tokens
    length = CACHED_TOKENS + SCORED_TOKENS + 1 - len(leading)
    if work.text is None:
        texts = (core.model.tokenise([text])[:length] for text in corpus.long_texts())
    else:
        tokens = core.model.tokenise([work.text])
        if len(tokens) < length:
            raise UserError(f"The text has only {len(tokens)} tokens: give one of {length} or more.")
        texts = (tokens[start : start + length] for start in range(0, len(tokens), length))
    for text in (leading + text for text in texts if len(text) == length):
        yield _Continued(text[:CACHED_TOKENS], text[CACHED_TOKENS:][: left + 1])
        if (left := left - SCORED_TOKENS) <= 0:
            return


def _haystacks(core: Core, work: Work) -> Iterator[tuple[list[int], list[needles.Question]]]:
    filler, size = core.model.tokenise(["\n\n".join(corpus.prose())]), core.context.tokens - _TOKENS_FOR_FACTS * 2
    for seed in range(work.haystacks):
        text, questions = needles.plant(filler[seed * size :][:size], seed, lambda text: core.model.tokenise([text]))
        yield _leading(core) + text, questions


def _leading(core: Core) -> list[int]:
    return [] if core.facts.leading_token is None else [core.facts.leading_token]
