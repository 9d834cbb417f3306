"""What the daemon asks of an embedding model's process, and how inputs are grouped for it."""

from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import TypeVar

# Attention costs the square of a batch's tokens, though inputs do not see each other. A longer input runs alone.
BATCH_TOKENS, BATCH_INPUTS = 256, 32
Input = str | Sequence[int]
_Item = TypeVar("_Item", bound=Sized)


@dataclass(frozen=True)
class Frame:
    """Gives each input's tokens, with those that the model wants around them."""

    inputs: Sequence[Input]


@dataclass(frozen=True)
class Embed:
    """Gives a row for each."""

    inputs: Sequence[Sequence[int]]


def groups(items: Sequence[_Item], most_length: int, most_items: int) -> Iterator[Sequence[_Item]]:
    """In order. An item that is longer than a group may be has one to itself."""
    start = length = 0
    for index, item in enumerate(items):
        if index > start and (length + len(item) > most_length or index - start == most_items):
            yield items[start:index]
            start, length = index, 0
        length += len(item)
    if items:
        yield items[start:]
