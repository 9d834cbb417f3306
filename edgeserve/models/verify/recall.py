"""Computes a haystack as the server would: its context as a prompt, and the rest as an answer. It runs in a child."""

import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgeserve.engine.core import Core
from edgeserve.engine.llama import Model, Run
from edgeserve.engine.logprobs import kl_divergence, surprise
from edgeserve.engine.pace import Pace
from edgeserve.engine.records import PAGE_TRANSIT_BYTES, PromptCost
from edgeserve.engine.residency.residents import Residents
from edgeserve.engine.sliding import Window, why_it_cannot_slide
from edgeserve.errors import UserError
from edgeserve.kv.pages import Chain
from edgeserve.kv.tiers import Tiers
from edgeserve.models.verify import corpus
from edgeserve.models.verify.haystacks import Haystack, Wanted, lay_out
from edgeserve.models.verify.lossy_records import Reading, Setup
from experts.kernels.jobs import DECODE_TOKENS

# Sliding attention never cuts a prompt, so for it only this much is one, and the rest of the context is an answer.
PROMPT_TOKENS = 32


class _Unbounded:
    def spare_bytes(self) -> int:
        return sys.maxsize

    def set_aside(self, size_bytes: int) -> bool:
        return True


class Reader:
    """Of one haystack, in an empty engine."""

    def __init__(self, core: Core, haystack: Haystack, window: int | None) -> None:
        self._core, self._haystack, self._window = core, haystack, Window(PROMPT_TOKENS, window)
        self._residents = core.residents
        if core.coder.is_lossy:
            # Every page is kept, and at this cost every one is worth restoring.
            tiers = Tiers(0, PAGE_TRANSIT_BYTES, _Unbounded())
            self._residents = Residents(core.context, tiers, Pace(PromptCost(1e3)), "", core.coder)
        self._chain = Chain(b"", (), haystack.tokens)
        self._resident = self._residents.seat(self._chain, haystack.scored.start, None)
        self.times_smaller = 1.0

    def logits(self) -> Iterator[NDArray[np.float32]]:
        """For each token after the context. They come from batches that our kernels compute as single tokens."""
        core, residents, last = self._core, self._residents, self._haystack.scored.start - 1
        while self._resident.end < last:
            self._compute(min(last, self._resident.end + core.context.batch_tokens), with_logits=False)
        if core.coder.is_lossy:
            residents.rest(self._resident)
            residents.evict_all(save=True)
            self._resident = residents.seat(self._chain, last + 1, None)
            residents.restore(self._resident, math.inf)
            assert self._resident.length == last
        self.times_smaller = core.coder.ratio * last / (last - self._resident.dropped)
        while self._resident.end < len(self._chain) - 1:
            yield from self._compute(min(len(self._chain) - 1, self._resident.end + DECODE_TOKENS), with_logits=True)
        residents.drop(self._resident)
        core.clear_pages()

    def _compute(self, most: int, with_logits: bool) -> list[NDArray[np.float32]]:
        resident, start = self._resident, self._resident.end
        self._residents.slide(resident, self._window)
        tokens = self._chain.tokens[start : min(most, self._window.next_drop(start))]
        run = Run(resident.slot, start, tokens, len(tokens) * with_logits, resident.dropped)
        logits = self._core.context.decode([run])
        self._residents.advance(resident, len(tokens))
        return logits


def choose_haystacks(path: Path, own_text: str | None, wanted: Wanted) -> list[Haystack]:
    with Model(path, vocabulary_only=True) as model:
        texts = [model.tokenise([text]) for text in (corpus.long_texts() if own_text is None else [own_text])]
        leading = model.facts(0, 0).leading_token
        return lay_out(texts, wanted, [] if leading is None else [leading], lambda text: model.tokenise([text]))


def read(setup: Setup, haystacks: Sequence[Haystack], reference: Path) -> Reading | None:
    """The first reading leaves its logits in that file, for the others. None if the model cannot have the option."""
    kl, surprises, found, is_first = [], [], [], not reference.exists()
    with (
        Core(setup.engine, lambda _: None) as core,
        core.context.with_outputs(DECODE_TOKENS),
        reference.open("wb" if is_first else "rb") as file,
    ):
        is_on = setup.engine.kv_codec == core.facts.kv_codec and setup.engine.sparse == bool(core.facts.sparse_layers)
        if not is_on or (setup.window and why_it_cannot_slide(core.facts)):
            return None
        for haystack in haystacks:
            reader, guesses = Reader(core, haystack, setup.window), []
            for place, logits in enumerate(reader.logits(), haystack.scored.start):
                if not np.isfinite(logits).all():
                    raise UserError("The model's logits are not finite: try another file of this model.")
                guesses.append(int(logits.argmax()))
                if place in haystack.scored:
                    expected = logits if is_first else np.frombuffer(file.read(logits.nbytes), np.float32)
                    kl.append(kl_divergence(expected, logits))
                    surprises.append(surprise(logits, haystack.tokens[place]))
                    if is_first:
                        file.write(logits.data)
            found += haystack.found(guesses)
        return Reading(np.array(kl), np.array(surprises), found, reader.times_smaller)
