"""Fits a codebook's bands and step to samples of a model's KV. Pure."""

import math
from collections.abc import Callable

import numpy as np

from edgeserve.kv.codec.codebook import Band, band_columns
from edgeserve.kv.codec.rope import Rope
from edgeserve.kv.codec.tensors import Cells, Tensor

# Both follow the gradients of Granite's loss. An error in a key counts as far as queries are large in that column,
# and they are large where keys are.
_KEY_GAIN, _KEY_ENERGY_POWER = 1.5, 0.25
_STEP_TRIALS = 3
_TINY = 1e-12


class Moments:
    """All that is kept of one tensor's samples."""

    def __init__(self, like: Tensor, rope: Rope) -> None:
        self._rope, self._has_keys, self._columns = rope, like.has_keys, band_columns(like.width)
        self._count, self._sums = 0, np.zeros(like.width)
        self._products = [np.zeros((part.stop - part.start,) * 2, np.float32) for part in self._columns]

    def add(self, tensor: Tensor, cells: Cells) -> None:
        rows = self._rope.turned(tensor.read(cells), -tensor.positions[cells])
        self._count += len(rows)
        self._sums += rows.sum(0)
        for columns, products in zip(self._columns, self._products, strict=True):
            products += rows[:, columns].T @ rows[:, columns]

    def bands(self) -> list[Band]:
        mean = self._sums / self._count
        energy = np.concatenate([products.diagonal() for products in self._products]) / self._count + _TINY
        gain = self._rope.mean_of_pairs(energy) ** _KEY_ENERGY_POWER if self._has_keys else np.ones(len(mean))
        spread = math.sqrt(np.mean(gain**2 * (energy - mean**2)).clip(_TINY))
        gain = gain * (_KEY_GAIN if self._has_keys else 1) / spread
        bands = []
        for columns, products in zip(self._columns, self._products, strict=True):
            covariance = products / self._count - np.outer(mean[columns], mean[columns])
            variances, axes = np.linalg.eigh(covariance * np.outer(gain[columns], gain[columns]))
            scales = np.abs(axes).max(0) / 127
            centre, gains, spreads = np.array([mean[columns], gain[columns], np.sqrt(variances.clip(0))], np.float32)
            rounded = np.rint(axes / scales).T.astype(np.int8, order="C")
            bands.append(Band(centre, gains, rounded, scales.astype(np.float32), spreads))
        return bands


def step_for(bits: float, bits_at: Callable[[float], float]) -> float:
    """The step at which a value takes about that many bits. Doubling it saves about one."""
    step = math.exp2(1 - bits)
    for _ in range(_STEP_TRIALS):
        step *= math.exp2(bits_at(step) - bits)
    return step
