"""Plants facts at several depths of a long text, and asks for each. Pure."""

import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

DEPTHS = (0.1, 0.3, 0.5, 0.7, 0.9)
_PLACES = (
    *("harbour", "library", "orchard", "museum", "bakery", "stadium", "lighthouse", "vineyard", "airport", "castle"),
    *("garage", "chapel", "factory", "island", "tunnel", "theatre", "clinic", "market", "bridge", "prison"),
)
_TOKENS_FOR_A_ROUND = 1024


class Fact(NamedTuple):
    depth: float
    stated: list[int]
    asked: list[int]
    answer: list[int]


def invent(text_tokens: int, seed: int, tokenise: Callable[[str], list[int]]) -> list[Fact]:
    """By depth, and as many at each. A short text gets few, so that it stays mostly what it was."""
    chance, facts = random.Random(seed), []
    count = min(len(_PLACES), len(DEPTHS) * -(-text_tokens // _TOKENS_FOR_A_ROUND))
    for index, place in enumerate(chance.sample(_PLACES, count)):
        opening, code = f"\nThe secret code of the {place} is", tokenise(f" {chance.randrange(10**5, 10**6)}")
        stated = [*tokenise(opening), *code, *tokenise(".\n")]
        asked = tokenise(f"\n\nWhat is the secret code of the {place}?{opening}")
        facts.append(Fact(DEPTHS[index * len(DEPTHS) // count], stated, asked, code))
    return facts


def plant(filler: Sequence[int], facts: Sequence[Fact]) -> list[int]:
    text: list[int] = []
    taken = 0
    for index, fact in enumerate(facts):
        end = len(filler) * (2 * index + 1) // (2 * len(facts))
        text += [*filler[taken:end], *fact.stated]
        taken = end
    return [*text, *filler[taken:]]
