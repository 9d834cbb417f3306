"""Reads what a GGUF file says about itself. gguf.GGUFReader takes seconds on a large vocabulary; this skips it."""

import math
import mmap
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUFValueType

from edgeserve.errors import UserError

VERSIONS = (2, 3)
MAX_KEYS = 10_000
MAX_TENSORS = 100_000
MAX_ARRAY_STRINGS = 4_000_000
MAX_NAME_BYTES = 1024
MAX_DIMENSIONS = 4
# Enough for one value a layer. Longer arrays belong to the vocabulary.
MAX_KEPT_NUMBERS = 1024

# Elements and bytes in a block, by tensor type. llama.cpp has Q2_0 and F8_E4M3, which the gguf package still lacks.
BLOCKS = {42: (64, 18), 43: (1, 1)} | {int(kind): block for kind, block in GGML_QUANT_SIZES.items()}
NUMBERS = {
    kind: struct.Struct(f"<{code}")
    for kind, code in zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True)
}
U32, U64 = NUMBERS[GGUFValueType.UINT32], NUMBERS[GGUFValueType.UINT64]

Value = str | int | float | tuple[int | float, ...]
Data = mmap.mmap | bytearray


class Tensor(NamedTuple):
    name: str
    # The length of a row comes first.
    shape: tuple[int, ...]
    size_bytes: int


@dataclass(frozen=True)
class Header:
    # Numbers, short strings and short arrays of numbers only.
    metadata: Mapping[str, Value]
    tensors: tuple[Tensor, ...]
    whole_bytes: int


def joined(shards: Sequence[Header]) -> Header:
    """As if they were one file. Only the first shard describes the model."""
    tensors = tuple(tensor for shard in shards for tensor in shard.tensors)
    return Header(shards[0].metadata, tensors, sum(shard.whole_bytes for shard in shards))


class CutShort(Exception):
    """The data ends inside the header."""


class _Malformed(Exception):
    pass


class _Reader:
    """Raises struct.error or OverflowError on reading past the end."""

    def __init__(self, data: Data) -> None:
        self._data, self.position = data, 4
        self._strings_left = MAX_ARRAY_STRINGS

    def integer(self, layout: struct.Struct) -> int:
        self.position += layout.size
        return layout.unpack_from(self._data, self.position - layout.size)[0]

    def count(self, layout: struct.Struct, limit: int, what: str) -> int:
        if (count := self.integer(layout)) > limit:
            raise _Malformed(f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def short_text(self) -> str:
        length = self.integer(U64)
        self.position += length
        text = self._data[self.position - length : self.position] if length <= MAX_NAME_BYTES else b""
        return text.decode(errors="replace")

    def value(self) -> Value | None:
        kind = self.integer(U32)
        if kind == GGUFValueType.STRING:
            return self.short_text()
        if kind != GGUFValueType.ARRAY:
            return self.integer(_number_layout(kind))
        if (kind := self.integer(U32)) == GGUFValueType.STRING:
            self._skip_strings()
            return None
        count, layout = self.integer(U64), _number_layout(kind)
        if count <= MAX_KEPT_NUMBERS:
            return tuple(self.integer(layout) for _ in range(count))
        self.position += count * layout.size
        return None

    def _skip_strings(self) -> None:
        count = self.count(U64, self._strings_left, "strings in an array")
        self._strings_left -= count
        # Nearly all of the time goes here, hence the locals.
        unpack, data, position = U64.unpack_from, self._data, self.position
        for _ in range(count):
            position += unpack(data, position)[0] + 8
        self.position = position

    def tensor(self) -> tuple[Tensor, int]:
        """With its offset."""
        name = self.short_text()
        shape = tuple(self.integer(U64) for _ in range(self.count(U32, MAX_DIMENSIONS, "dimensions in a tensor")))
        if (kind := self.integer(U32)) not in BLOCKS:
            raise _Malformed(f"it has tensors of type {kind}, which llama.cpp does not know")
        elements, size = BLOCKS[kind]
        return Tensor(name, shape, math.prod(shape) // elements * size), self.integer(U64)


def _number_layout(kind: int) -> struct.Struct:
    if kind not in NUMBERS:
        raise _Malformed(f"it has metadata of the unknown type {kind}")
    return NUMBERS[kind]


def _parse(data: Data) -> Header:
    reader = _Reader(data)
    if (version := reader.integer(U32)) not in VERSIONS:
        raise _Malformed("it is big-endian" if version > 0xFFFF else f"it is version {version}, not 2 or 3")
    tensors = reader.count(U64, MAX_TENSORS, "tensors")
    pairs = [(reader.short_text(), reader.value()) for _ in range(reader.count(U64, MAX_KEYS, "metadata keys"))]
    metadata = {key: value for key, value in pairs if value is not None}
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
        raise _Malformed("its alignment is not a power of two")
    placed = [reader.tensor() for _ in range(tensors)]
    data_bytes = max((offset + tensor.size_bytes for tensor, offset in placed), default=0)
    padding = -reader.position % alignment if tensors else 0
    return Header(metadata, tuple(tensor for tensor, _ in placed), reader.position + padding + data_bytes)


def parse_header(data: Data, name: str) -> Header:
    """`data` is the start of a file, or all of it."""
    if data[:24] == b"version https://git-lfs.":
        raise UserError(f"{name} is a Git LFS pointer, not a GGUF file: run `git lfs pull` in its folder.")
    if not b"GGUF".startswith(data[:4]):
        raise UserError(f"{name} is not a GGUF file: give a .gguf file, or the folder of a safetensors checkpoint.")
    try:
        return _parse(data)
    except (struct.error, OverflowError):
        raise CutShort from None
    except _Malformed as fault:
        raise UserError(f"{name} is an unsupported GGUF file ({fault}): get another build of the model.") from None


def read_header(path: Path) -> Header:
    """The header of a file that is as long as the header promises."""
    size = path.stat().st_size
    if not path.is_file():
        raise UserError(f"{path} is not a regular file: give a .gguf file or a model's folder.")
    if not size:
        raise UserError(f"{path} is incomplete (it is empty): download or copy it again.")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            header = parse_header(data, str(path))
        except CutShort:
            raise UserError(f"{path} is incomplete (it ends inside its header): download or copy it again.") from None
    if size < header.whole_bytes:
        raise UserError(f"{path} is incomplete ({size:,} of {header.whole_bytes:,} bytes): download or copy it again.")
    return header
