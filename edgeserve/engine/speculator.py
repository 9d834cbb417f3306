"""Drafts tokens for a batch of streams, where that is expected to pay."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

from edgeserve.engine.drafting import Average, Batch, BatchCosts, Choice, best_draft
from edgeserve.engine.llama import Context, Model, Run
from edgeserve.engine.llama.drafters import DraftModel, Head
from edgeserve.engine.lookup import Lookup
from edgeserve.engine.records import Speculation
from edgeserve.engine.reports import DraftReport
from edgeserve.kv.pages import Chain
from experts.kernels.jobs import DECODE_TOKENS

# Until a drafter has shown otherwise: its first token's chance, each later one's as a share of the chance before it,
# and a token's time as a share of a batch of one token.
_USUAL_CHANCE, _USUAL_DECLINE, _USUAL_COST = 0.75, 0.93, 0.1
_FIRMNESS, _FADING = 4, 1 - 1 / 256


class Drafter(Protocol):
    """A model that drafts, for one text at a time."""

    name: str

    def follow(self, chain: Chain, position: int, tokens: int) -> None:
        """After a batch of that text alone, of which so many tokens were kept."""

    def draft(self, chain: Chain, count: int) -> list[int]:
        """That many, or none."""


@dataclass(eq=False)
class Stream:
    chain: Chain
    # The longest that its chain may become.
    most_tokens: int
    lookup: Lookup | None = None
    # When it last had a draft.
    turn: int = 0


class Speculator:
    """A batch has one draft, at its end.

    The cells of its rejected tokens are then the last that were taken, so every sequence keeps its cells in the order
    that it would have without drafts. Attention rounds by that order.
    """

    def __init__(self, longest: int, drafter: Drafter | None) -> None:
        self._longest, self._drafter = longest, drafter
        self._costs = BatchCosts()
        self._chances = [Average(_USUAL_CHANCE, _FIRMNESS) for _ in range(longest if drafter else 0)]
        self._drafter_cost = Average(_USUAL_COST, 1)
        # Whether the latest draft is the drafter's, and whether that has seen all but the last batch's tokens.
        self._is_drafters = self._is_caught_up = False
        self._turns = self._drafted = self._accepted = 0

    def report(self) -> DraftReport:
        sources = ["lookup", *([self._drafter.name] if self._drafter else [])] if self._longest else []
        return DraftReport(sources, self._longest, self._drafted, self._accepted)

    def draft(self, streams: Sequence[Stream], free_cells: int) -> tuple[Stream, list[int]] | None:
        # In a larger batch, a token would not be rounded as it is alone.
        room = min(self._longest, free_cells, DECODE_TOKENS - len(streams))
        for stream in sorted(streams, key=lambda stream: stream.turn) if room > 0 else ():
            if tokens := self._draft(stream, len(streams), min(room, stream.most_tokens - len(stream.chain) - 1)):
                stream.turn = self._turns = self._turns + 1
                return stream, tokens
        return None

    def note(self, runs: Sequence[Run], seconds: float, last: Chain, kept: int) -> None:
        """After every batch. `last` is its last run's text, and `kept` how many of that run's tokens stay."""
        if not self._longest:
            return
        self._is_caught_up = self._is_drafters and runs[-1].outputs > 1
        if self._drafter and kept and len(runs) == 1:
            self._drafter.follow(last, runs[0].position, kept)
        if not kept or any(len(run.tokens) != run.outputs for run in runs):
            self._costs.interrupt()
            return
        drafted, accepted = runs[-1].outputs - 1, kept - 1
        self._costs.note(len(runs), drafted, seconds)
        self._drafted += drafted
        self._accepted += accepted
        for average in (*self._chances, self._drafter_cost):
            average.fade(_FADING)
        for index, chance in enumerate(self._chances[: min(drafted, kept) * self._is_drafters]):
            chance.note(index < accepted)
        for earlier, later in pairwise(self._chances):
            later.assumed = earlier.value * _USUAL_DECLINE

    def _draft(self, stream: Stream, streams: int, room: int) -> list[int]:
        lookup = stream.lookup = stream.lookup or Lookup(stream.chain.tokens, stream.most_tokens)
        lookup.catch_up()
        costs = self._costs

        def copy_cost(tokens: int) -> float:
            """The first of a series of drafts also pays for the way back."""
            changes = costs.changes_for(streams, tokens) + (not costs.changes_for(streams, 0))
            return costs.relative(Batch(streams, tokens, changes if tokens else 0))

        def drafter_cost(tokens: int) -> float:
            return costs.relative(Batch(1, tokens)) + tokens * self._drafter_cost.value

        copied, predicted = best_draft(lookup.chances(room), streams, copy_cost), Choice()
        if self._drafter and streams == 1 and costs.unit_seconds:
            predicted = best_draft([chance.value for chance in self._chances[:room]], 1, drafter_cost)
        self._is_drafters = predicted.gain > copied.gain
        if not (self._drafter and self._is_drafters):
            return lookup.draft(copied.tokens)
        started = time.perf_counter()
        tokens = self._drafter.draft(stream.chain, predicted.tokens)
        # Catching up is paid only once. If it counted, a drafter would never get a second turn.
        if tokens and self._is_caught_up:
            self._drafter_cost.note(min(1, (time.perf_counter() - started) / len(tokens) / costs.unit_seconds))
        return tokens


@contextmanager
def open_speculator(wanted: Speculation, model: Model, context: Context) -> Iterator[Speculator]:
    longest = context.sequences.longest_draft(wanted.tokens)
    with ExitStack() as cleanup:
        drafter: Drafter | None = None
        if longest and wanted.model_path:
            drafter = DraftModel(wanted.model_path, model, context.threads, bool(context.kernels), cleanup)
        elif longest and model.has_head:
            drafter = Head(model, context, cleanup)
        yield Speculator(longest, drafter)
