"""Guesses how a text goes on from where its last tokens stood before. Pure."""

from array import array
from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from edgeserve.engine.drafting import Average

# By the least length of a match: how often the token after it is right, until this text has shown otherwise. The first
# figure is for new text, and the second for the tokens that follow a long copy.
_USUAL_CHANCES = {
    1: (0.12, 0.15),
    2: (0.25, 0.35),
    4: (0.45, 0.5),
    6: (0.6, 0.75),
    7: (0.7, 0.85),
    9: (0.8, 0.93),
    14: (0.92, 0.96),
    24: (0.97, 0.98),
}
_LENGTHS = list(_USUAL_CHANCES)
_LONGEST = _LENGTHS[-1]
_FIRMNESS, _FADING, _TOKENS_AFTER_COPY = 16, 0.98, 48
# An edit breaks a copy, which mostly goes on a little further. A match there counts as this much longer.
_SHORTEST_COPY, _EDIT_TOKENS, _HEAD_START = 8, 24, 3
# So does one near an answer's start that has no rival, and lies too far from the prompt's end to be in its question.
_OPENING_TOKENS, _QUESTION_TOKENS = 32, 48
# An edit this short, such as a new name or another indentation, is likely to be made again.
_REPEATED_TOKENS = 4


class _Cursor(NamedTuple):
    """In the text that is being copied."""

    place: int
    # Of the tokens that replace those at the place.
    done: int = 0


class _Break(NamedTuple):
    """Where a copy's source and the text parted."""

    source: int
    place: int


class _Matches:
    """For each place: how many tokens before it equal the text's last ones."""

    def __init__(self, tokens: "array[int]", most_tokens: int) -> None:
        self._tokens, self.seen = tokens, max(0, len(tokens) - _LONGEST)
        self.lengths, self._places = np.zeros(most_tokens + 1, np.uint8), np.empty(0, np.intp)

    def extend(self) -> tuple[list[int], int]:
        """By the text's next token. Returns the last two places that match furthest, and how far."""
        places = np.flatnonzero(np.frombuffer(self._tokens, np.intc, self.seen) == self._tokens[self.seen])
        lengths = np.minimum(self.lengths[places] + 1, _LONGEST)
        places += 1
        self.lengths[self._places] = 0
        self.lengths[places], self._places = lengths, places
        self.seen += 1
        longest = int(lengths.max(initial=0))
        return places[lengths == longest][-2:].tolist(), longest


class Lookup:
    """It checks its guess for every token, drafted or not, so it knows its chances without any cost."""

    def __init__(self, tokens: "array[int]", most_tokens: int) -> None:
        """`tokens` grows, up to `most_tokens`."""
        self._tokens, self._prompt_tokens, self._matches = tokens, len(tokens), _Matches(tokens, most_tokens)
        self._chances = [[Average(chance, _FIRMNESS) for chance in pair] for pair in _USUAL_CHANCES.values()]
        # Up to this place, the second of each pair counts.
        self._editing_until = 0
        # The copy that is under way, and the length that its match counts as.
        self._cursor, self._length = _Cursor(0), 0
        self._break: _Break | None = None
        self._has_resumed = False
        # What was replaced by what, by the first token that was replaced.
        self._edits: dict[int, tuple[array[int], array[int]]] = {}
        while self._matches.seen < len(tokens):
            self._length = 0
            self._choose_copy()

    def catch_up(self) -> None:
        while self._matches.seen < len(self._tokens):
            if self._length:
                self._check_guess()
            self._choose_copy()

    def chances(self, count: int) -> list[float]:
        """Of each token of a draft, given that those before it are right."""
        return [self._chance(self._length + right).value for right in range(count)] if self._length else []

    def draft(self, count: int) -> list[int]:
        """A copy that reaches the text's end goes on with what it has copied."""
        tokens, cursor = [], self._cursor
        for _ in range(count):
            token, cursor = self._copy(cursor if cursor.place < len(self._tokens) else self._cursor)
            tokens.append(token)
        return tokens

    def _chance(self, length: int) -> Average:
        return self._chances[bisect_right(_LENGTHS, length) - 1][self._matches.seen < self._editing_until]

    def _copy(self, cursor: _Cursor) -> tuple[int, _Cursor]:
        place, done = cursor
        if edit := self._edits.get(self._tokens[place]):
            old, new = edit
            if self._tokens[place : place + len(old)] == old:
                return new[done], _Cursor(place, done + 1) if done + 1 < len(new) else _Cursor(place + len(old))
        return self._tokens[place], _Cursor(place + 1)

    def _check_guess(self) -> None:
        (source, done), place = self._cursor, self._matches.seen
        guess, self._cursor = self._copy(self._cursor)
        chance = self._chance(self._length)
        chance.fade(_FADING)
        chance.note(is_right := guess == self._tokens[place])
        if not is_right:
            self._edits.pop(self._tokens[source], None)
            if self._length >= _SHORTEST_COPY:
                self._break, self._has_resumed = _Break(source, place - done), False
        # Edits that shorten can make a copy catch up with the text's end.
        self._length = min(self._length + 1, _LONGEST) if is_right and self._cursor.place <= place else 0

    def _choose_copy(self) -> None:
        """Among equals: the copy that is under way, or else the latest."""
        places, length = self._matches.extend()
        seen = self._matches.seen
        generated, question = seen - self._prompt_tokens, self._prompt_tokens - _QUESTION_TOKENS
        if length == _LONGEST and generated > 0:
            self._editing_until = seen + _TOKENS_AFTER_COPY
        elif length > len(places) == 1 and 0 < generated < _OPENING_TOKENS and places[0] < question:
            self._editing_until, length = max(self._editing_until, seen + 1), length + _HEAD_START
        if length > self._length:
            self._cursor, self._length = _Cursor(places[-1]), length
        if self._break:
            self._resume_after(self._break)

    def _resume_after(self, parting: _Break) -> None:
        near = self._matches.lengths[parting.source :][:_EDIT_TOKENS]
        skipped, length = int(near.argmax()), int(near.max())
        if length and self._length < min(_SHORTEST_COPY, length + _HEAD_START):
            self._cursor, self._length = _Cursor(parting.source + skipped), length + _HEAD_START
        # The text's last token is the first that is copied again.
        if skipped and not self._has_resumed and (new := self._tokens[parting.place : self._matches.seen - 1]):
            self._has_resumed, old = True, self._tokens[parting.source : parting.source + skipped - 1]
            if old and max(len(old), len(new)) <= _REPEATED_TOKENS:
                self._edits[old[0]] = old, new
