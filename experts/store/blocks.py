"""Keeps only the blocks of a KV cache that were last used in RAM. The others' addresses stay theirs, but are empty."""

import ctypes
import mmap
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from experts.kernels.jobs import BLOCK_CELLS
from experts.pages import advise
from experts.store.files import StoreFault
from experts.store.spill import Spill

# Only there does memory that is given back leave the process at once.
CAN_SPILL = sys.platform == "linux"
_DONT_NEED, _NO_LARGE_PAGES = 4, 15
# Making room takes a look at every block, so a little more is made than is needed.
_SPARE_SHARE = 1 / 64
Blocks = NDArray[np.int64]
_NO_BLOCKS: Blocks = np.empty(0, np.int64)


def least_resident_bytes(all_bytes: int, layer_bytes: int) -> int:
    """A token reads about a fifth of a long text's blocks, and a prompt's batch all of a layer's."""
    return max(all_bytes // 4, layer_bytes)


class Rows(NamedTuple):
    """A layer's keys or values."""

    address: int
    row_bytes: int

    def block(self, block: int) -> memoryview:
        size = BLOCK_CELLS * self.row_bytes
        return memoryview((ctypes.c_char * size).from_address(self.address + block * size)).cast("B")


class Layer:
    """`before_leaving` is called while all blocks that were written since its last call are still in RAM."""

    def __init__(self, rows: Sequence[Rows], written: Blocks, before_leaving: Callable[[], None]) -> None:
        self.rows, self.written, self.before_leaving = rows, written, before_leaving
        self.block_bytes = BLOCK_CELLS * sum(part.row_bytes for part in rows)
        # When each block was last used, or 0 if it is not in RAM; and when the copy in the file had been written.
        self.used, self.spilled = np.zeros_like(written), np.zeros_like(written)
        # By the batch that is running. They stay in RAM.
        self.being_written = _NO_BLOCKS


class Pager:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._spill: Spill | None = None
        self.layers: list[Layer] = []
        self.fault: StoreFault | None = None
        self.room_bytes, self._clock = sys.maxsize, 0
        self.resident_bytes = self.read_bytes = 0
        # The bytes that are only on disk. Kernels read this.
        self.absent = ctypes.c_int64()

    def close(self) -> None:
        """Before the cache is freed."""
        if self._spill:
            self._spill.close()
        self._spill, self.layers, self.resident_bytes, self.absent.value = None, [], 0, 0

    @property
    def least_bytes(self) -> int:
        sizes = [len(layer.used) * layer.block_bytes for layer in self.layers]
        return least_resident_bytes(sum(sizes), max(sizes, default=0))

    def bytes_of(self, cells: int) -> int:
        return sum(min(len(layer.used), cells // BLOCK_CELLS) * layer.block_bytes for layer in self.layers)

    def resize(self, room_bytes: int) -> None:
        self.room_bytes = room_bytes
        self._make_room()

    def end_batch(self) -> None:
        for layer in self.layers:
            layer.being_written = _NO_BLOCKS
        self._make_room()
        if self.fault:
            raise self.fault

    def bring(self, layer: Layer, blocks: Blocks) -> None:
        """They stay until the next call at least."""
        self._clock += 1
        missing = blocks[layer.used[blocks] == 0]
        layer.used[blocks] = self._clock
        if not len(missing):
            return
        missing = np.unique(missing)
        self.resident_bytes += len(missing) * layer.block_bytes
        self._make_room()
        for block in missing[layer.spilled[missing] > 0].tolist():
            assert self._spill
            for rows in layer.rows:
                self._spill.read((rows.address, block), rows.block(block))
            self.absent.value -= layer.block_bytes
            self.read_bytes += layer.block_bytes

    def _make_room(self) -> None:
        if self.resident_bytes <= self.room_bytes:
            return
        used = np.concatenate([self._use_of_those_that_may_go(layer) for layer in self.layers])
        sizes = np.repeat([layer.block_bytes for layer in self.layers], [len(layer.used) for layer in self.layers])
        order = np.flatnonzero((used > 0) & (used < self._clock))
        order = order[used[order].argsort(kind="stable")]
        excess = self.resident_bytes - self.room_bytes * (1 - _SPARE_SHARE)
        leaving = np.zeros(len(used), bool)
        leaving[order[: np.searchsorted(sizes[order].cumsum(), excess) + 1]] = True
        try:
            for layer in self.layers:
                blocks, leaving = np.flatnonzero(leaving[: len(layer.used)]), leaving[len(layer.used) :]
                if len(blocks):
                    self._evict(layer, blocks)
        except OSError as error:
            # They are still in RAM, so the batch that is running is right.
            self.fault = StoreFault(
                f"The KV cache that does not fit in RAM cannot be written to {self._folder} ({error.strerror}): "
                "make room on that disk, then send the request again."
            )

    def _use_of_those_that_may_go(self, layer: Layer) -> Blocks:
        """Once the disk has refused, only blocks that are there already can."""
        used = layer.used * (layer.spilled == layer.written) if self.fault else layer.used.copy()
        used[layer.being_written] = 0
        return used

    def _evict(self, layer: Layer, blocks: Blocks) -> None:
        spill = self._spill or self._open()
        layer.before_leaving()
        for block in blocks[layer.spilled[blocks] != layer.written[blocks]].tolist():
            for rows in layer.rows:
                spill.write((rows.address, block), rows.block(block))
        layer.used[blocks], layer.spilled[blocks] = 0, layer.written[blocks]
        self.resident_bytes -= len(blocks) * layer.block_bytes
        self.absent.value += int(np.count_nonzero(layer.spilled[blocks])) * layer.block_bytes
        _release(layer, blocks)

    def _open(self) -> Spill:
        self._spill = Spill(self._folder)
        # The system would fill the gaps again to make large pages.
        for layer in self.layers:
            _advise(layer, 0, len(layer.used), _NO_LARGE_PAGES)
            _release(layer, np.flatnonzero(layer.used == 0))
        return self._spill


def _release(layer: Layer, blocks: Blocks) -> None:
    """With the absent blocks around them, since neighbours share pages of memory."""
    runs = np.flatnonzero(np.diff(layer.used == 0, prepend=False, append=False)).reshape(-1, 2)
    for first, end in runs[np.unique(np.searchsorted(runs[:, 1], blocks, "right"))].tolist():
        _advise(layer, first, end, _DONT_NEED)


def _advise(layer: Layer, first_block: int, end_block: int, advice: int) -> None:
    """Of the pages of memory that hold nothing else."""
    for rows in layer.rows:
        start, end = (rows.address + block * BLOCK_CELLS * rows.row_bytes for block in (first_block, end_block))
        start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if start < end:
            advise(start, end - start, advice)
