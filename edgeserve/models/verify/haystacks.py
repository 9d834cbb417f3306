"""Lays out what `verify --lossy` reads: a long text with facts in it, its sequel, and questions. Pure."""

import random
from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

from edgeserve.errors import UserError
from edgeserve.models.verify import needles

LEAST_CONTEXT_TOKENS = 512
# Further tokens would depend more on each other than on the text before them.
_CONTEXT_PER_SCORED_TOKEN = 3


class Haystack(NamedTuple):
    """One sequence that is never taken back, so that any model needs to compute its context only once."""

    tokens: list[int]
    # The places of the tokens whose predictions count. All before them is the context.
    scored: range
    # For each fact: its depth, and the places of its answer.
    answers: list[tuple[float, range]]

    def found(self, guesses: Sequence[int]) -> list[tuple[float, bool]]:
        """`guesses` are the likeliest tokens for each place after the context."""
        is_right = dict(enumerate(map(int.__eq__, guesses, self.tokens[self.scored.start :]), self.scored.start))
        return [(depth, all(is_right[place] for place in places)) for depth, places in self.answers]


class Wanted(NamedTuple):
    context_tokens: int
    scored_tokens: int
    # The model's own limit, within which the context gives way to the rest.
    most_tokens: int


def lay_out(
    texts: Sequence[list[int]], wanted: Wanted, leading: list[int], tokenise: Callable[[str], list[int]]
) -> list[Haystack]:
    """From the texts in turn, as far as they go. No part of one is read twice."""
    haystacks, unread, left = list[Haystack](), list(texts), wanted.scored_tokens
    for seed in count():
        facts = needles.invent(wanted.context_tokens, seed, tokenise)
        room = wanted.most_tokens - sum(len(fact.asked) + len(fact.answer) for fact in facts)
        scored = min(left, min(wanted.context_tokens, room) // _CONTEXT_PER_SCORED_TOKEN)
        filler = min(wanted.context_tokens, room - scored) - len(leading) - sum(len(fact.stated) for fact in facts)
        if filler < len(facts):
            raise UserError("The context leaves no room for text between the planted facts: raise --context.")
        if not (unread := [text for text in unread if len(text) >= filler + scored]):
            break
        text, *others = unread
        unread = [*others, text[filler + scored :]]
        haystacks.append(_ask(leading + needles.plant(text[:filler], facts), text[filler:][:scored], facts, seed))
        if not (left := left - scored):
            break
    if not haystacks:
        raise UserError(
            f"The text has only {max(map(len, texts)):,} tokens: give a --text of {filler + scored:,} or more, "
            "or lower --context."
        )
    return haystacks


def _ask(context: list[int], sequel: list[int], facts: list[needles.Fact], seed: int) -> Haystack:
    """In no order, or each answer would point to the next."""
    tokens, answers = context + sequel, []
    for fact in random.Random(seed).sample(facts, len(facts)):
        tokens += fact.asked + fact.answer
        answers.append((fact.depth, range(len(tokens) - len(fact.answer), len(tokens))))
    return Haystack(tokens, range(len(context), len(context) + len(sequel)), answers)
