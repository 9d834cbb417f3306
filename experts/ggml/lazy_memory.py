"""Lets a KV cache cost memory only as it fills. llama.cpp would zero all of it at once, and so make it resident."""

import ctypes
import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_int, c_size_t, c_uint8

from experts.ggml import abi
from experts.ggml.abi import Address, Tensor
from experts.pages import LARGE_PAGE, advise, untouched

_POPULATE_FOR_WRITING, _CELLS_AT_ONCE = 23, 1024
_memory: dict[int, mmap.mmap] = {}
_still_zero: set[int] = set()
_tensors: list[Tensor] = []


class Buffers:
    """What a context has allocated: its KV cache and its working memory."""

    def __init__(self) -> None:
        self.total_bytes = 0
        self.tensors: list[Tensor] = []
        # Those that have a row for every cell of the context.
        self.growing: list[Tensor] = []

    def bytes_at(self, cells: int) -> int:
        """The most that can be resident while only the first cells of the KV cache have been used."""
        return self.total_bytes - sum(max(0, t.nb[2] - cells * t.nb[1] - LARGE_PAGE) for t in self.growing)

    def fault_in(self, first_cell: int, end_cell: int) -> None:
        """Makes those cells resident without changing them: from the end, as they are filled from the start."""
        if sys.platform != "linux":
            return
        for end in range(end_cell, first_cell, -_CELLS_AT_ONCE):
            for address, row in ((tensor.data, tensor.nb[1]) for tensor in self.growing):
                start = (address + max(first_cell, end - _CELLS_AT_ONCE) * row) & -mmap.PAGESIZE
                advise(start, address + end * row - start, _POPULATE_FOR_WRITING)


@contextmanager
def lazy_buffers(context_tokens: int) -> Iterator[Buffers]:
    """CPU buffers that are made meanwhile start as untouched pages, which the system gives out as zeros."""
    earlier, buffers = set(_memory), Buffers()
    try:
        with abi.swapped(abi.BufferType.from_address(abi.cpu_buffer_type()), "alloc_buffer", _ALLOCATE):
            yield buffers
        made = _memory.keys() - earlier
        buffers.total_bytes = sum(len(_memory[address]) for address in made)
        buffers.tensors = caches = [tensor for tensor in _tensors if tensor.buffer in made and not tensor.view_src]
        buffers.growing = [t for t in caches if t.ne[1] >= context_tokens and t.ne[2] == 1]
    finally:
        for address in _memory:
            abi.Buffer.from_address(address).init_tensor = 0
        _still_zero.clear()
        _tensors.clear()


def allocate(kind: int, size: int) -> int:
    """A buffer of untouched pages, or 0."""
    try:
        memory = untouched(size)
    except OSError:
        return 0
    buffer = abi.buffer_over(ctypes.addressof(ctypes.c_char.from_buffer(memory)), size)
    buffer.buft, buffer.clear, buffer.free_buffer = kind, _CLEAR, _FREE
    _memory[ctypes.addressof(buffer)] = memory
    return ctypes.addressof(buffer)


def allocated_bytes() -> int:
    return sum(map(len, _memory.values()))


def _allocate_and_watch(kind: int, size: int) -> int:
    if address := allocate(kind, size):
        abi.Buffer.from_address(address).init_tensor = _NOTE
        _still_zero.add(address)
    return address


def _clear(address: int, value: int) -> None:
    if sys.platform == "linux" and not value:
        # Only there do pages that were given back read as zeros.
        _memory[address].madvise(mmap.MADV_DONTNEED)
    elif value or address not in _still_zero:
        buffer = abi.Buffer.from_address(address)
        ctypes.memset(buffer.context, value, buffer.size)
    _still_zero.discard(address)


def _note(_: int, tensor: int) -> int:
    _tensors.append(Tensor.from_buffer_copy(Tensor.from_address(tensor)))
    return 0


_callbacks = abi.Callbacks()
_ALLOCATE = _callbacks.add(_allocate_and_watch, Address, Address, c_size_t)
_CLEAR = _callbacks.add(_clear, None, Address, c_uint8)
_FREE = _callbacks.add(lambda address: _memory.pop(address).close(), None, Address)
_NOTE = _callbacks.add(_note, c_int, Address, Address)
