"""Tokenises prompts, and remembers their parts: a new turn then costs only what it adds."""

import marshal
from array import array
from collections.abc import Iterator
from hashlib import blake2b
from itertools import chain
from typing import NamedTuple

from cachetools import LRUCache

from edgeserve.engine.records import Prompt
from edgeserve.engine.supervision.supervisor import Engine

# About two million tokens.
MAX_BYTES = 8 * 2**20
_BYTES_PER_ENTRY = 400


class _Run(NamedTuple):
    """The texts between two control tokens. Those may swallow white space, so they are part of what it is."""

    before: tuple[int, ...]
    texts: tuple[str, ...]
    after: tuple[int, ...]


class Tokeniser:
    def __init__(self, engine: Engine, max_bytes: int = MAX_BYTES) -> None:
        self._engine = engine
        self._known: LRUCache[bytes, array[int]] = LRUCache(max_bytes, _size)

    async def tokenise(self, prompt: Prompt, owner: bytes) -> "array[int]":
        """Owners share nothing, since a quick answer would tell one what another has sent."""
        runs = [(_name(run, owner), run) for run in _runs(prompt)]
        found = {name: self._known.get(name) if run.texts else array("i") for name, run in runs}
        if new := {name: run for name, run in runs if found[name] is None}:
            flat = await self._engine.tokenise(list(chain.from_iterable(chain(*run) for run in new.values())))
            end = 0
            for name, run in new.items():
                start = end + len(run.before)
                stop = flat.index(run.after[0], start) if run.after else len(flat)
                end = stop + len(run.after)
                found[name] = inner = array("i", flat[start:stop])
                if _size(inner) <= self._known.maxsize:
                    self._known[name] = inner
        tokens = array("i")
        for name, run in runs:
            tokens.extend(found[name] or ())
            tokens.extend(run.after)
        return tokens


def slices(prompt: Prompt, characters: int) -> Iterator[Prompt]:
    """The prompt in parts of that length, and what is left."""
    current: list[str | int] = []
    room = characters
    for part in prompt:
        start, size = 0, len(part) if isinstance(part, str) else 1
        while start < size:
            if not room:
                yield current
                current, room = [], characters
            taken = min(room, size - start)
            current.append(part[start : start + taken] if isinstance(part, str) else part)
            start, room = start + taken, room - taken
    yield current


def _name(run: _Run, owner: bytes) -> bytes:
    # Version 2 spells equal values alike, whichever objects hold them.
    return blake2b(marshal.dumps((owner, *run), 2), digest_size=16).digest()


def _size(tokens: "array[int]") -> int:
    return len(tokens) * tokens.itemsize + _BYTES_PER_ENTRY


def _runs(prompt: Prompt) -> Iterator[_Run]:
    before: tuple[int, ...] = ()
    texts: list[str] = []
    for part in prompt:
        if isinstance(part, str):
            texts.append(part)
        else:
            yield _Run(before, tuple(texts), (part,))
            before, texts = (part,), []
    yield _Run(before, tuple(texts), ())
