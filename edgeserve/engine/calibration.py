"""Calibrates the codec for a model, once, on built-in text."""

import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from edgeserve.engine.calibration_text import texts
from edgeserve.engine.llama import Context, Model, Run
from edgeserve.engine.logprobs import kl_divergence
from edgeserve.errors import UserError
from edgeserve.home import home, unwritable
from edgeserve.kv.codec import fitting, packing
from edgeserve.kv.codec.codebook import Codebook
from edgeserve.kv.codec.lossy import LossyCoder, read_codebook
from edgeserve.kv.codec.rope import PROBED_POSITIONS, Rope, learn_rope
from edgeserve.kv.codec.samples import Samples
from edgeserve.kv.codec.tensors import Floats, Tensor, tensors_in
from edgeserve.kv.pages import PAGE_TOKENS, Page, model_key
from edgeserve.kv.routes import Layout
from edgeserve.kv.shelf import Shelf, digest_of
from edgeserve.kv.vault import Bytes

BITS_PER_VALUE = 1.9
PASSAGES, PASSAGE_TOKENS = 8, 1024
_LONE_TOKENS, _PROBED_TOKENS = 4, 64
# The step is set on pages that the stages were not fitted to.
_FIRST_HELD_OUT, _PAGES_PER_HELD_OUT = 2, 13
# A sample of a few stages, their products, and the pages that are held out.
_WORKING_BYTES = 192 << 20
_log = logging.getLogger(__name__)


def open_codec(model: Model, context: Context, leading_token: int | None, kv_format: str) -> LossyCoder:
    """The context must be empty."""
    shelf, label = Shelf(), model_key(b"", model.files, kv_format)
    codebook = read_codebook(shelf, digest := shelf.own_digest(label))
    if not codebook or codebook.label != label:
        if context.tokens < PASSAGE_TOKENS:
            raise UserError(f"--kv-codec is calibrated on {PASSAGE_TOKENS} tokens at a time: raise --context.")
        if not context.footprint.set_aside(_WORKING_BYTES):
            raise UserError("There is too little memory to calibrate --kv-codec: raise --memory, or lower --context.")
        _log.warning("Calibrating the KV codec for this model, once.")
        try:
            home().mkdir(mode=0o700, parents=True, exist_ok=True)
            with context.with_outputs(_PROBED_TOKENS):
                codebook = _Calibration(model, context, leading_token).codebook(label)
            shelf.add_own(label, data := codebook.to_bytes())
        except OSError as error:
            raise unwritable(error) from None
        digest = digest_of(data)
        context.footprint.set_aside(0)
    return LossyCoder(shelf, codebook, digest, context.threads)


class _Calibration:
    def __init__(self, model: Model, context: Context, leading_token: int | None) -> None:
        self._context, self._sequences, self._chance = context, context.sequences, np.random.default_rng(0)
        leading = [] if leading_token is None else [leading_token]
        length, written = PASSAGE_TOKENS - len(leading), model.tokenise(["\n\n".join(texts())])
        # Random tokens stand for all the words and scripts that the text lacks.
        self._random = self._chance.integers(0, model.vocabulary_size, length).tolist()
        parts = [written[start : start + length] for start in range(0, len(written) - length, length)]
        self._passages = [leading + part for part in (*parts[: PASSAGES - 1], self._random)]

    def codebook(self, label: bytes) -> Codebook:
        widths = [tensor.width for tensor in tensors_in(self._alone(0, 0))]
        if not widths:
            return Codebook(label, 1, [], [], [])
        ropes = self._ropes()
        with tempfile.TemporaryFile(dir=home()) as file:
            samples, held_out = Samples(file, widths), []
            for index, state in enumerate(self._pages()):
                if index % _PAGES_PER_HELD_OUT == _FIRST_HELD_OUT:
                    held_out.append(state)
                else:
                    pairs = zip(tensors_in(state), ropes, strict=True)
                    samples.add([_unrotated(tensor, rope) for tensor, rope in pairs])
            spreads = np.array([np.sqrt(rows.var(0).mean()) for rows in samples]).clip(1e-6)
            gains = self._gains(spreads)
            stages = list(fitting.fit_stages(zip(samples, gains.tolist(), strict=True)))
        draft = Codebook(label, 1, widths, ropes, stages)

        def bits_at(step: float) -> float:
            packed = (packing.pack_page(state.copy(), replace(draft, step=step), b"") for state in held_out)
            return 8 * sum(map(len, packed)) / (len(held_out) * PAGE_TOKENS * sum(widths))

        guess = float(np.median(np.concatenate([stage.spread for stage in stages])))
        return replace(draft, step=fitting.step_for(BITS_PER_VALUE, bits_at, guess))

    def _pages(self) -> Iterator[Bytes]:
        for passage in self._passages:
            for start in range(0, len(passage), PAGE_TOKENS):
                yield self._computed(passage[start : start + PAGE_TOKENS], start)
            self._sequences.drop(0)

    def _ropes(self) -> list[Rope]:
        tokens = self._random[:_LONE_TOKENS]
        alone = {place: [tensors_in(self._alone(token, place)) for token in tokens] for place in PROBED_POSITIONS}
        return [
            learn_rope({place: np.concatenate([each[index].read() for each in alone[place]]) for place in alone})
            for index in range(len(alone[0][0]))
        ]

    def _gains(self, spreads: NDArray[np.float64]) -> NDArray[np.float64]:
        """How far an error in each tensor moves the predictions, as found by adding noise to a few at a time."""
        before, after = self._passages[0][:PAGE_TOKENS], self._passages[0][PAGE_TOKENS:][:_PROBED_TOKENS]
        state, is_paged = self._computed(before, 0), self._sequences.layout is Layout.RANGES
        checkpoint = None if is_paged else self._sequences.get_checkpoint(0, _has_room)

        def logits(noise: Mapping[int, float]) -> Floats:
            tensors = tensors_in(noisy := state.copy())
            for index, size in noise.items():
                rows, cells = tensors[index].read(), packing.coded_cells(tensors)
                tensors[index].write((rows + self._chance.normal(0, size, rows.shape))[cells].astype(np.float32), cells)
            self._sequences.drop(0)
            self._sequences.put_page(0, Page(0, len(before), b""), 0, len(before), noisy)
            if checkpoint is not None:
                self._sequences.put_checkpoint(0, len(before), checkpoint)
            return np.stack(self._context.decode([Run(0, len(before), after, len(after))]))

        exact, gains = logits({}), np.empty(len(spreads))

        def harm(group: list[int], noise: float) -> float:
            noisy = logits({index: noise * spreads[index] for index in group})
            return float(np.mean(list(map(kl_divergence, exact, noisy))))

        for group in fitting.probed_groups(len(spreads)):
            gains[group] = fitting.sensitivity(partial(harm, group)) / np.sqrt(len(group)) / spreads[group]
        self._sequences.drop(0)
        return gains

    def _alone(self, token: int, position: int) -> Bytes:
        state = self._computed([token], position)
        self._sequences.drop(0)
        return state

    def _computed(self, tokens: Sequence[int], position: int) -> Bytes:
        self._context.decode([Run(0, position, tokens, 0)])
        state = self._sequences.get_page(0, Page(position, position + len(tokens), b""), _has_room)
        assert state is not None
        return state


def _has_room(_: int) -> bool:
    return True


def _unrotated(tensor: Tensor, rope: Rope) -> Floats:
    cells = packing.coded_cells([tensor])
    return rope.turned(tensor.read(cells), -tensor.positions[cells])
