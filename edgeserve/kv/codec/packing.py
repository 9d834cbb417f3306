"""The format of a packed page or checkpoint. Pure.

A head names the method and the codebook, and gives the sizes of the parts. The first part is the skeleton, which is
llama.cpp's state with zeros in place of what is coded. The others are the entropy coder's runs. A CRC-32 ends it.
"""

import struct
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from enum import IntEnum
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from edgeserve.kv.codec import integers
from edgeserve.kv.codec.codebook import Codebook
from edgeserve.kv.codec.integers import Integers
from edgeserve.kv.codec.tensors import Cells, Tensor, tensors_in
from edgeserve.kv.pages import NAME_BYTES
from edgeserve.kv.vault import Bytes, Damaged

_MAGIC = b"EKC\x02"
# Each run has code tables of its own.
_MOST_RUNS, _LEAST_RUN_NUMBERS = 32, 16384
# The magic, the method, the codebook's digest, and the sizes of the state, the skeleton and the runs.
_HEAD, _CHECK = struct.Struct(f"<4sB{NAME_BYTES}s2Q{_MOST_RUNS}I"), struct.Struct("<I")
# A text's first token draws much of all attention, and is like no other.
EXACT_POSITIONS = 1
# In a checkpoint, so many values share an exponent, and keep up to so many bits beside their sign.
_BLOCK_VALUES, _BLOCK_BITS = 32, 7
# The skeleton leaves out each piece of this size that is all zeros, since zlib would take long over them.
_PIECE_BYTES = 1024
_Result = TypeVar("_Result")


class Method(IntEnum):
    EXACT, TRANSFORM, BLOCKS = range(3)


class Head(NamedTuple):
    method: Method
    codebook: bytes
    state_bytes: int
    part_bytes: Sequence[int]


def pack_page(state: Bytes, codebook: Codebook, digest: bytes, threads: int = 1) -> Bytes:
    """The state is overwritten. One that the codebook cannot take stays exact."""
    if codebook.fits(tensors := tensors_in(state)):
        with suppress(OverflowError):
            numbers = np.empty((sum(codebook.widths), len(cells := coded_cells(tensors))), np.int16)
            _shared_out(len(tensors), threads, lambda index: codebook.analyse(index, tensors[index], cells, numbers))
            for tensor in tensors:
                tensor.data[cells] = 0
            return _join(Method.TRANSFORM, digest, state, _encoded(numbers, threads))
    return pack_exactly(state)


def pack_checkpoint(state: Bytes, threads: int = 1) -> Bytes:
    """The state is overwritten. It is only rounded: recurrent state has no rows of tokens to learn from."""
    exponents, mantissas = [], []
    for tensor in (tensors := _in_blocks(state)):
        if not np.isfinite(blocks := tensor.read().reshape(-1, _BLOCK_VALUES)).all():
            return pack_exactly(state)
        exponents.append(exponent := np.frexp(np.abs(blocks).max(1))[1].astype(np.int16))
        mantissas.append(np.rint(np.ldexp(blocks, _BLOCK_BITS - exponent[:, None])).astype(np.int16).ravel())
    if not tensors:
        return pack_exactly(state)
    for tensor in tensors:
        tensor.data[:] = 0
    return _join(Method.BLOCKS, b"", state, _encoded(np.concatenate(exponents + mantissas), threads))


def pack_exactly(state: Bytes) -> Bytes:
    return _join(Method.EXACT, b"", state, [])


def head_of(packed: Bytes) -> Head:
    """Raises Damaged."""
    body, check = packed[: -_CHECK.size].data, packed[-_CHECK.size :].tobytes()
    if len(body) < _HEAD.size or _CHECK.pack(zlib.crc32(body)) != check:
        raise Damaged
    magic, method, digest, state_bytes, *part_bytes = _HEAD.unpack_from(body)
    if magic != _MAGIC or method not in list(Method) or _HEAD.size + sum(part_bytes) != len(body):
        raise Damaged
    return Head(Method(method), digest, state_bytes, part_bytes)


def unpack(packed: Bytes, head: Head, codebook: Codebook | None, threads: int = 1) -> Bytes:
    """With the codebook that the head names. Raises Damaged."""
    ends = accumulate(head.part_bytes, initial=_HEAD.size)
    skeleton, *runs = (packed[start:end].tobytes() for start, end in pairwise(ends))
    try:
        state = _from_skeleton(skeleton, head.state_bytes)
        if head.method is Method.BLOCKS:
            _fill_blocks(_in_blocks(state), runs, threads)
        elif head.method is Method.TRANSFORM:
            if not (codebook and codebook.fits(tensors := tensors_in(state))):
                raise Damaged
            cells, axes = coded_cells(tensors), sum(codebook.widths)
            numbers = _decoded(runs, axes * len(cells), threads).reshape(axes, len(cells))
            _shared_out(len(tensors), threads, lambda index: codebook.synthesise(index, tensors[index], cells, numbers))
    except (ValueError, zlib.error):
        raise Damaged from None
    return state


def coded_cells(tensors: Sequence[Tensor]) -> Cells:
    return np.flatnonzero(tensors[0].positions >= EXACT_POSITIONS)


def _shared_out(tasks: int, threads: int, work: Callable[[int], _Result]) -> list[_Result]:
    """NumPy and zlib work without the GIL."""
    with ThreadPoolExecutor(threads, initializer=np.seterr, initargs=("ignore",)) as pool:
        return list(pool.map(work, range(tasks)))


def _runs_of(numbers: Integers) -> list[Integers]:
    return np.array_split(numbers.ravel(), max(1, min(_MOST_RUNS, numbers.size // _LEAST_RUN_NUMBERS)))


def _encoded(numbers: Integers, threads: int) -> list[bytes]:
    runs = _runs_of(numbers)
    return _shared_out(len(runs), threads, lambda index: integers.encode(runs[index]))


def _decoded(coded: Sequence[bytes], count: int, threads: int) -> Integers:
    runs = _runs_of(numbers := np.empty(count, np.int16))
    _shared_out(len(runs), threads, lambda i: np.copyto(runs[i], integers.decode(coded[i], len(runs[i]))))
    return numbers


def _in_blocks(state: Bytes) -> list[Tensor]:
    return [tensor for tensor in tensors_in(state) if not tensor.width % _BLOCK_VALUES]


def _fill_blocks(tensors: Sequence[Tensor], runs: Sequence[bytes], threads: int) -> None:
    counts = [len(tensor.data) * tensor.width // _BLOCK_VALUES for tensor in tensors]
    exponents, mantissas = np.split(_decoded(runs, sum(counts) * (1 + _BLOCK_VALUES), threads), [sum(counts)])
    for tensor, (start, end) in zip(tensors, pairwise(accumulate(counts, initial=0)), strict=True):
        blocks = mantissas.reshape(-1, _BLOCK_VALUES)[start:end].astype(np.float32)
        tensor.write(np.ldexp(blocks, exponents[start:end, None] - _BLOCK_BITS).reshape(-1, tensor.width))


def _pieces_of(state: Bytes) -> tuple[Bytes, Bytes]:
    """The whole ones, and the rest."""
    whole, rest = np.split(state, [len(state) - len(state) % _PIECE_BYTES])
    return whole.reshape(-1, _PIECE_BYTES), rest


def _skeleton_of(state: Bytes) -> bytes:
    pieces, rest = _pieces_of(state)
    kept, stream = pieces.max(1) > 0, zlib.compressobj(strategy=zlib.Z_RLE)
    return stream.compress(np.concatenate([kept, rest, pieces[kept].ravel()]).data) + stream.flush()


def _from_skeleton(skeleton: bytes, state_bytes: int) -> Bytes:
    pieces, rest = _pieces_of(state := np.zeros(state_bytes, np.uint8))
    data = np.frombuffer(zlib.decompressobj().decompress(skeleton, len(pieces) + state_bytes + 1), np.uint8)
    kept, rest[:], filled = np.split(data, [len(pieces), len(pieces) + len(rest)])
    pieces[np.flatnonzero(kept)] = filled.reshape(-1, _PIECE_BYTES)
    return state


def _join(method: Method, digest: bytes, state: Bytes, runs: list[bytes]) -> Bytes:
    parts = [_skeleton_of(state), *runs, *[b""] * (_MOST_RUNS - len(runs))]
    body = b"".join([_HEAD.pack(_MAGIC, method, digest, len(state), *map(len, parts)), *parts])
    return np.frombuffer(body + _CHECK.pack(zlib.crc32(body)), np.uint8)
