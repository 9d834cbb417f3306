"""Learns from a model's keys how it rotates them by position, and undoes that. Pure.

Nothing is read from the model's metadata, so any scaling of the frequencies, and any layer without them, is covered.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from edgeserve.kv.codec.tensors import Floats, Positions

# Each tells the angle closely enough to count the whole turns at the next.
PROBED_POSITIONS = (0, 1, 16, 256, 4096, 65536)
_DISTANCES = (1, 8, 16, 32, 64, 128, 256)
# Of a tensor's energy: less than this is rounding.
_NOISE = 0.01


class Rope(NamedTuple):
    # Radians for each position, by run of columns and pair within it. The pairs are as far apart as a run has pairs.
    frequencies: Floats

    def turned(self, rows: Floats, positions: Positions) -> Floats:
        if not self.frequencies.size:
            return rows
        angles = positions.astype(np.float32)[:, None, None] * self.frequencies
        cos, sin = np.cos(angles), np.sin(angles)
        (first, second), result = _pairs(rows, self.frequencies.shape[1]), np.empty_like(rows)
        new_first, new_second = _pairs(result, self.frequencies.shape[1])
        np.subtract(first * cos, second * sin, out=new_first)
        np.add(first * sin, second * cos, out=new_second)
        return result

    def mean_of_pairs(self, columns: Floats) -> Floats:
        """For both columns of each pair that turns together."""
        if not self.frequencies.size:
            return columns
        first, second = _pairs(columns[None], self.frequencies.shape[1])
        return np.stack([(first + second) / 2] * 2, axis=2).ravel()


NO_ROPE = Rope(np.zeros((0, 0), np.float32))


def learn_rope(lone_tokens: Mapping[int, Floats]) -> Rope:
    """From the rows of some tokens that were each alone at several positions, where only the rotation differs."""
    start, (far, end) = lone_tokens[0], max(lone_tokens.items())

    def error(rope: Rope) -> float:
        return float(np.square(rope.turned(start, np.full(len(start), far, np.int32)) - end).sum())

    if error(NO_ROPE) <= _NOISE * np.square(start).sum():
        return NO_ROPE
    fitting = (distance for distance in _DISTANCES if not start.shape[1] % (2 * distance))
    return min([NO_ROPE, *(_with_distance(lone_tokens, distance) for distance in fitting)], key=error)


def _with_distance(lone_tokens: Mapping[int, Floats], distance: int) -> Rope:
    pairs = {position: _pairs(rows, distance) for position, rows in lone_tokens.items()}
    points = {position: first + 1j * second for position, (first, second) in pairs.items()}
    frequencies = np.zeros(points[0].shape[1:])
    for position in sorted(points)[1:]:
        turn = (points[position] * points[0].conj()).sum(0)
        frequencies += np.angle(turn * np.exp(-1j * position * frequencies)) / position
    return Rope(frequencies.astype(np.float32))


def _pairs(rows: Floats, distance: int) -> tuple[Floats, Floats]:
    runs = rows.reshape(len(rows), -1, 2, distance)
    return runs[:, :, 0], runs[:, :, 1]
