"""Calibrates the codec for a model, once, on built-in text that shares nothing with a prompt or with `verify`."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from edgeserve.engine.llama import Context, Model, Run
from edgeserve.errors import UserError
from edgeserve.home import unwritable
from edgeserve.kv.codec import MEMORY_BYTES_PER_VALUE, fitting, packing
from edgeserve.kv.codec.codebook import Codebook
from edgeserve.kv.codec.lossy import LossyCoder, read_codebook
from edgeserve.kv.codec.rope import PROBED_POSITIONS, Rope, learn_rope
from edgeserve.kv.codec.tensors import tensors_in
from edgeserve.kv.pages import PAGE_TOKENS, Page, model_key
from edgeserve.kv.shelf import Shelf, digest_of
from edgeserve.kv.vault import Bytes

# On text like the built-in. Text that is far from it takes up to a tenth more, and is still 8 times smaller than f16.
BITS_PER_VALUE = 1.81
PASSAGE_TOKENS, MOST_WRITTEN_TOKENS = 1024, 5120
# Random tokens stand for all the words and scripts that the text lacks.
RANDOM_TOKENS = 512
_LONE_TOKENS = 4
_log = logging.getLogger(__name__)


def open_codec(model: Model, context: Context, leading_token: int | None, kv_format: str) -> LossyCoder:
    """The context must be empty."""
    shelf, label = Shelf(), model_key(b"", model.files, kv_format)
    if not (codebook := read_codebook(shelf, digest := shelf.own_digest(label))):
        if context.tokens < PASSAGE_TOKENS:
            raise UserError(f"--kv-codec is calibrated on {PASSAGE_TOKENS} tokens at a time: raise --context.")
        _log.warning("Calibrating the KV codec for this model, once.")
        codebook = _Calibration(model, context, leading_token).codebook()
        context.sequences.drop(0)
        context.footprint.set_aside(0)
        try:
            shelf.add_own(label, data := codebook.to_bytes())
        except OSError as error:
            raise unwritable(error) from None
        digest = digest_of(data)
    return LossyCoder(shelf, codebook, digest, context.threads)


class _Calibration:
    def __init__(self, model: Model, context: Context, leading_token: int | None) -> None:
        self._context, self._known_positions = context, model.positions(context.tokens)
        self._leading = [] if leading_token is None else [leading_token]
        self._written = model.tokenise([Path(__file__).with_suffix(".txt").read_text(encoding="utf-8")])
        self._random = np.random.default_rng(0).integers(0, model.vocabulary_size, RANDOM_TOKENS).tolist()

    def codebook(self) -> Codebook:
        tensors = tensors_in(self._alone(0, 0))
        if not (widths := [tensor.width for tensor in tensors]):
            return Codebook(1, [], [], [])
        if not self._context.footprint.set_aside(MEMORY_BYTES_PER_VALUE * sum(widths)):
            raise UserError("There is too little memory to calibrate --kv-codec: raise --memory, or lower --context.")
        # The step is set on a page that the bands were not fitted to.
        fitted, held_out = self._written[:-PAGE_TOKENS][:MOST_WRITTEN_TOKENS], self._written[-PAGE_TOKENS:]
        moments = list(map(fitting.Moments, tensors, ropes := self._ropes()))
        for state in self._pages(fitted + self._random):
            cells = packing.coded_cells(tensors := tensors_in(state))
            for sums, tensor in zip(moments, tensors, strict=True):
                sums.add(tensor, cells)
        # One at a time, so that the codebook takes the memory of the sums.
        draft = Codebook(1, widths, ropes, [moments.pop(0).bands() for _ in widths])
        opening = self._leading or fitted[-1:]
        self._compute(opening + held_out)
        state = self._page(len(opening), len(opening) + PAGE_TOKENS)

        def bits_at(step: float) -> float:
            packed = packing.pack_page(state.copy(), replace(draft, step=step), b"", self._context.threads)
            return 8 * len(packed) / (PAGE_TOKENS * sum(widths))

        return replace(draft, step=fitting.step_for(BITS_PER_VALUE, bits_at))

    def _pages(self, tokens: list[int]) -> Iterator[Bytes]:
        length = PASSAGE_TOKENS - len(self._leading)
        for passage in (self._leading + tokens[start : start + length] for start in range(0, len(tokens), length)):
            self._compute(passage)
            for start in range(0, len(passage), PAGE_TOKENS):
                yield self._page(start, min(start + PAGE_TOKENS, len(passage)))

    def _ropes(self) -> list[Rope]:
        # A model with a table of positions would abort beyond it.
        places = [place for place in PROBED_POSITIONS if place < self._known_positions]
        tokens = self._random[:_LONE_TOKENS]
        alone = {place: [tensors_in(self._alone(token, place)) for token in tokens] for place in places}
        return [
            learn_rope({place: np.concatenate([each[index].read() for each in alone[place]]) for place in alone})
            for index in range(len(alone[0][0]))
        ]

    def _alone(self, token: int, position: int) -> Bytes:
        self._compute([token], position)
        return self._page(position, position + 1)

    def _compute(self, tokens: Sequence[int], position: int = 0) -> None:
        """In place of those before."""
        self._context.sequences.drop(0)
        for start in range(0, len(tokens), batch := self._context.batch_tokens):
            self._context.decode([Run(0, position + start, tokens[start : start + batch], 0)])

    def _page(self, start: int, end: int) -> Bytes:
        state = self._context.sequences.get_page(0, Page(start, end, b""), lambda _: True)
        assert state is not None
        return state
