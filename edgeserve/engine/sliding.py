"""Sliding attention: which tokens of an answer are still seen, and how long the answer may become. Pure."""

from dataclasses import dataclass

from edgeserve.engine.records import ModelFacts

USUAL_WINDOW, SHORTEST_WINDOW = 4096, 16
# Tokens are dropped some at a time, since a draft, or a batch of an answer that is computed again, cannot span a drop.
_LONGEST_STEP, _STEPS_IN_A_WINDOW = 256, 8
_ENDLESS = 2**40


@dataclass(frozen=True)
class Window:
    """What a token sees follows from its position alone, so an answer goes on alike wherever it is computed again."""

    prompt_tokens: int
    # None is exact attention.
    tokens: int | None

    @property
    def first_drop(self) -> int:
        """All before this position is exact. It is also the most cells that the text ever holds."""
        return self.next_drop(0)

    def dropped_at(self, position: int) -> int:
        """How many tokens after the prompt the one there does not see."""
        return max(0, position - self.prompt_tokens - self._kept) // self._step * self._step

    def seen_at(self, position: int) -> int:
        return position - self.dropped_at(position)

    def next_drop(self, position: int) -> int:
        """The next position from which fewer are seen."""
        return self.prompt_tokens + self._kept + self.dropped_at(position) + self._step

    def answer_room(self, facts: ModelFacts) -> int:
        """A window that does not fit beside the prompt never slides."""
        slides = facts.sliding_tokens and self.first_drop <= facts.context_tokens
        return (facts.sliding_tokens if slides else facts.context_tokens) - self.prompt_tokens

    @property
    def _kept(self) -> int:
        return self.tokens or _ENDLESS

    @property
    def _step(self) -> int:
        return min(_LONGEST_STEP, self._kept // _STEPS_IN_A_WINDOW)


def why_it_cannot_slide(facts: ModelFacts) -> str | None:
    if facts.sliding_tokens:
        return None
    return (
        f"Sliding attention cannot be used with this model, since the cache of its family ({facts.architecture}) "
        "cannot give up tokens from the middle of a text: start edgeserve with --attention exact."
    )


def why_it_never_slides(window: int, facts: ModelFacts) -> str | None:
    """Even after the shortest prompt."""
    if Window(1, window).first_drop <= facts.context_tokens:
        return why_it_cannot_slide(facts)
    return (
        f"A window of {window:,} tokens leaves no room for a prompt in a context of {facts.context_tokens:,}: "
        "lower --window, or raise --context."
    )
