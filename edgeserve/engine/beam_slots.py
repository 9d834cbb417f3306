"""Keeps the texts of a beam search in the KV cache, where they share the cells of all that they have in common."""

from collections.abc import Sequence

from edgeserve.engine.llama import Run
from edgeserve.engine.llama.sequences import Sequences
from edgeserve.engine.residency.resident import Resident
from edgeserve.engine.residency.residents import Residents


class BeamSlots:
    """They are the prompt's own slot, and one more for each further beam."""

    def __init__(self, prompt: Resident, width: int, residents: Residents, sequences: Sequences) -> None:
        self._residents, self._sequences = residents, sequences
        self._lent = [residents.lend_slot() for _ in range(width - 1)]
        self._all = [prompt.slot, *(resident.slot for resident in self._lent)]
        # Of each live text, and how many tokens each has there.
        self._slots, self._length = [prompt.slot], len(prompt.chain) - 1

    def follow(self, parents: Sequence[int]) -> None:
        """After a batch. A text's first child keeps its slot, and the others take those of texts that are given up."""
        self._length += 1
        sources = [self._slots[parent] for parent in parents]
        free, self._slots = [slot for slot in self._all if slot not in sources], []
        for source in sources:
            slot = free.pop() if source in self._slots else source
            if slot != source:
                self._sequences.branch(source, slot, self._length)
            self._slots.append(slot)

    def runs(self, tokens: Sequence[int]) -> list[Run]:
        return [Run(slot, self._length, [token], 1) for slot, token in zip(self._slots, tokens, strict=True)]

    @property
    def fill_the_cache(self) -> bool:
        """Whether one more token for each would not fit, even with no other request."""
        return self._sequences.cells.used_by(self._all) + len(self._slots) > self._sequences.capacity

    def close(self) -> None:
        for resident in self._lent:
            self._residents.drop(resident)
