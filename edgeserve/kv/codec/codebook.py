"""The transform between a page's tensors and small integers. Pure.

Keys lose their rotation. Each tensor is then cut into bands of columns, and a band is turned onto its principal axes
across all its heads. One step rounds everything, after gains that stand for how much the model minds an error in each
column: so the bits go where they matter most.
"""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from edgeserve.kv.codec import BAND_COLUMNS
from edgeserve.kv.codec.integers import LARGEST, Integers
from edgeserve.kv.codec.rope import Rope
from edgeserve.kv.codec.tensors import Cells, Floats, Tensor


class Band(NamedTuple):
    mean: Floats
    gain: Floats
    # A row for each axis, which has length 1 once it is multiplied by its scale.
    axes: NDArray[np.int8]
    scales: Floats
    # Along each axis, during calibration.
    spread: Floats


def band_columns(width: int) -> list[slice]:
    count = -(-width // BAND_COLUMNS)
    return [slice(width * index // count, width * (index + 1) // count) for index in range(count)]


@dataclass(frozen=True)
class Codebook:
    """Its `numbers` have a row for each axis, and a column for each coded cell."""

    step: float
    widths: Sequence[int]
    # These two have an entry for each tensor.
    ropes: Sequence[Rope]
    bands: Sequence[Sequence[Band]]

    def fits(self, tensors: Sequence[Tensor]) -> bool:
        same_cells = all(np.array_equal(tensor.positions, tensors[0].positions) for tensor in tensors)
        return bool(tensors) and same_cells and [tensor.width for tensor in tensors] == list(self.widths)

    def analyse(self, index: int, tensor: Tensor, cells: Cells, numbers: Integers) -> None:
        """Writes the numbers of the tensor with that index. Raises OverflowError for wild values."""
        values = self.ropes[index].turned(tensor.read(cells), -tensor.positions[cells])
        for columns, band in zip(band_columns(tensor.width), self.bands[index], strict=True):
            steps = band.axes.astype(np.float32) @ ((values[:, columns] - band.mean) * band.gain).T
            steps *= band.scales[:, None] / np.float32(self.step)
            if not np.abs(steps).max(initial=0) < LARGEST:
                raise OverflowError
            # Rounding toward zero would save bits, but weakens all that is cached, which costs more than noise does.
            numbers[self._rows[index][columns]] = np.rint(steps, out=steps)

    def synthesise(self, index: int, tensor: Tensor, cells: Cells, numbers: Integers) -> None:
        """Writes those cells of the tensor with that index."""
        values = np.empty((len(cells), tensor.width), np.float32)
        for columns, band in zip(band_columns(tensor.width), self.bands[index], strict=True):
            steps = numbers[self._rows[index][columns]]
            used = steps.any(1)
            along = steps[used] * (band.scales[used, None] * np.float32(self.step))
            values[:, columns] = along.T @ band.axes[used].astype(np.float32) / band.gain + band.mean
        tensor.write(self.ropes[index].turned(values, tensor.positions[cells]), cells)

    @cached_property
    def _rows(self) -> list[NDArray[np.intp]]:
        """Where each tensor's axes are among all, which are ordered by spread for the sake of the entropy coder."""
        spreads = np.concatenate([band.spread for bands in self.bands for band in bands])
        return np.split(np.argsort(np.argsort(spreads, kind="stable")), np.cumsum(self.widths)[:-1])

    def to_bytes(self) -> bytes:
        arrays = [np.array(self.step), np.array(self.widths, np.int64), *(rope.frequencies for rope in self.ropes)]
        file = io.BytesIO()
        for array in (*arrays, *(array for bands in self.bands for band in bands for array in band)):
            np.save(file, array)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Raises ValueError or EOFError if that is not a codebook."""
        file = io.BytesIO(data)

        def take() -> NDArray:
            return np.load(file, allow_pickle=False)

        step, widths = float(take()), take().tolist()
        ropes = [Rope(take()) for _ in widths]
        bands = [[Band(*(take() for _ in Band._fields)) for _ in band_columns(width)] for width in widths]
        return cls(step, widths, ropes, bands)
