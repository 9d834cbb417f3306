"""Finds the tensors in llama.cpp's saved state. What is not recognised is left alone, and so stays exact. Pure."""

import struct
from typing import NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from numpy.typing import NDArray

from edgeserve.kv.state import CELL_WORDS
from edgeserve.kv.vault import Bytes

Floats = NDArray[np.float32]
Positions = NDArray[np.int32]
# Rows, by their indices.
Cells = NDArray[np.intp]

_STATE_HEAD_BYTES = 8
_TYPES = (GGMLQuantizationType.F32, GGMLQuantizationType.F16, GGMLQuantizationType.Q8_0)
# Its type, and the bytes of a row.
_TENSOR_HEAD = struct.Struct("<iQ")
# After a cache's cells: whether its values are transposed, its layers, and two sizes of rotations.
_LAYERS_HEAD_WORDS = 4
# One cell, its position, no sequences, not transposed, and the layers.
_RECURRENT_HEAD_WORDS = 5


class Tensor(NamedTuple):
    """A row for each cell. `data` is a view into the state."""

    data: Bytes
    kind: GGMLQuantizationType
    positions: Positions
    has_keys: bool = False

    @property
    def width(self) -> int:
        values, size = GGML_QUANT_SIZES[self.kind]
        return self.data.shape[1] // size * values

    def read(self, rows: slice | Cells = slice(None)) -> Floats:
        return quants.dequantize(self.data[rows], self.kind)

    def write(self, values: Floats, rows: slice | Cells = slice(None)) -> None:
        self.data[rows] = quants.quantize(values, self.kind).view(np.uint8)


class _Head(NamedTuple):
    positions: Positions
    # Of the tensors that may follow, so many hold keys.
    keys: int
    most_tensors: int
    rest: Bytes


def tensors_in(state: Bytes) -> list[Tensor]:
    found: list[Tensor] = []
    rest = state[_STATE_HEAD_BYTES:]
    while head := _cache_head(rest) or _recurrent_head(rest):
        positions, keys, most, rest = head
        table: list[Tensor] = []
        # Some caches have no values, so the next thing may be another cache.
        while len(table) < most and not _cache_head(rest) and (tensor := _tensor(rest, positions)):
            table.append(tensor._replace(has_keys=len(table) < keys))
            rest = rest[_TENSOR_HEAD.size + tensor.data.size :]
        found += table
    return found


def _words(data: Bytes) -> Positions:
    return data[: len(data) // 4 * 4].view(np.int32)


def _cache_head(data: Bytes) -> _Head | None:
    words = _words(data)
    if len(words) < 2 or words[0] != 1 or (cells := int(words[1])) <= 0:
        return None
    for width in CELL_WORDS:
        end = 2 + cells * width + _LAYERS_HEAD_WORDS
        if end >= len(words) or words[3] != 1:
            return None
        table, (is_transposed, layers, *_) = words[2:][: cells * width].reshape(cells, width), words[end - 4 : end]
        if (
            (table[:, 1] == 1).all()
            and is_transposed in (0, 1)
            and layers > 0
            and _tensor(data[4 * end :], table[:, 0])
        ):
            return _Head(table[:, 0], int(layers), int(layers) * (1 if is_transposed else 2), data[4 * end :])
    return None


def _recurrent_head(data: Bytes) -> _Head | None:
    words = _words(data)[:_RECURRENT_HEAD_WORDS]
    if len(words) < _RECURRENT_HEAD_WORDS or words[0] != 1 or words[2] or words[3] or words[4] <= 0:
        return None
    return _Head(words[1:2], 0, 2 * int(words[4]), data[words.nbytes :])


def _tensor(data: Bytes, positions: Positions) -> Tensor | None:
    if len(data) < _TENSOR_HEAD.size:
        return None
    kind, row_bytes = _TENSOR_HEAD.unpack_from(data.data)
    size = len(positions) * row_bytes
    if kind not in _TYPES or not 0 < size <= len(data) - _TENSOR_HEAD.size or row_bytes % GGML_QUANT_SIZES[kind][1]:
        return None
    return Tensor(data[_TENSOR_HEAD.size :][:size].reshape(-1, row_bytes), GGMLQuantizationType(kind), positions)
