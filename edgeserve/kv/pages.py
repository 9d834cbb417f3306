"""Cuts a text's tokens into pages, and names each by all the tokens up to its end. Pure."""

from array import array
from bisect import bisect_right
from collections.abc import Container, Iterable, Iterator
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

PAGE_TOKENS = 256
# Control tokens come in clusters. Only the first of a cluster ends a turn.
SHORTEST_TURN = 16
# A checkpoint costs a batch of its own and may be as large as thousands of tokens, so old turns get few.
_TOKENS_BETWEEN_CHECKPOINTS = 2048
_LAST_TURNS_CHECKPOINTED = 2


class Page(NamedTuple):
    start: int
    end: int
    name: bytes

    @property
    def checkpoint(self) -> "Page":
        """Stands for the state after this page that cannot be cut into ranges. It adds no tokens."""
        return Page(self.end, self.end, chained(self.name, b"checkpoint"))


def chained(name: bytes, data: bytes) -> bytes:
    return blake2b(data, digest_size=20, key=name).digest()


class Chain:
    """A page ends with a turn, which is where agents edit, or when it is full. So equal texts are cut alike.

    `root` stands for all else that the KV depends on or must be kept apart by. `markers` are the control tokens.
    """

    def __init__(self, root: bytes, markers: Container[int], tokens: Iterable[int]) -> None:
        self.root, self._markers = root, markers
        self.tokens = array("i")
        self.pages: list[Page] = []
        self.turn_ends: list[int] = []
        self._cut = 0
        for token in tokens:
            self.append(token)

    def __len__(self) -> int:
        return len(self.tokens)

    def append(self, token: int) -> None:
        position = len(self.tokens)
        ends_turn = token in self._markers and position - (self.turn_ends or [0])[-1] >= SHORTEST_TURN
        if ends_turn:
            self.turn_ends.append(position)
        if ends_turn or position - self._cut == PAGE_TOKENS:
            self.pages.append(self.page_to(position))
            self._cut = position
        self.tokens.append(token)

    def page_to(self, end: int) -> Page:
        """The page that holds the token before `end`, cut short there."""
        before = self.pages_within(end - 1)
        _, start, name = self.pages[before - 1] if before else (0, 0, self.root)
        return Page(start, end, chained(name, self.tokens[start:end].tobytes()))

    def pages_within(self, end: int) -> int:
        return bisect_right(self.pages, end, key=lambda page: page.end)

    def last_cut(self, end: int) -> int:
        return self.pages[count - 1].end if (count := self.pages_within(end)) else 0

    def beginnings(self, index: int) -> Iterator[Page]:
        """What a text that stopped inside the page of this index would have left, the longest first."""
        start = self.pages[index - 1].end if index else 0
        end = self.pages[index].end - 1 if index < len(self.pages) else len(self)
        return map(self.page_to, range(end, start, -1))

    def common_length(self, other: "Chain") -> int:
        length = min(len(self), len(other)) if self.root == other.root else 0
        own, others = (np.frombuffer(chain.tokens, np.intc)[:length] for chain in (self, other))
        differs = own != others
        return int(differs.argmax()) if differs.any() else length

    def checkpoint_places(self, whole: bool) -> set[int]:
        """After the first turn, which holds the system prompt and tools; after the last turns; and now and then.

        Those that hold the `whole` sequence grow with it, so they come ever more seldom.
        """
        places = {*self.turn_ends[:1], *self.turn_ends[-_LAST_TURNS_CHECKPOINTED:]}
        turn_ends, last = set(self.turn_ends), 0
        for _, end, _ in self.pages:
            spacing = max(_TOKENS_BETWEEN_CHECKPOINTS, 2 * last if whole else 0)
            if end in places or (end - last) * (2 if end in turn_ends else 1) >= spacing:
                places.add(last := end)
        return places
