"""Threads that keep the disk's queue full: first with what is needed now, then with what may be needed soon."""

import io
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from experts.store.disk import ALIGNMENT, open_direct
from experts.store.files import Extent, StoreFault, changed, unreadable


def room_for(size: int) -> int:
    """The memory that a direct read of this many bytes may fill, wherever in the file they start."""
    return -(-size // ALIGNMENT) * ALIGNMENT + ALIGNMENT


class Read:
    """Brings an extent into aligned memory, where it starts `lead` bytes in. It may be set aside and resumed."""

    def __init__(self, extent: Extent, memory: NDArray[np.uint8], when_complete: Callable[[], None] = lambda: None):
        self.extent, self.memory, self.when_complete = extent, memory, when_complete
        self.lead = extent.offset % ALIGNMENT
        self.length = self.lead + extent.size
        self.begun_bytes = self.pieces_under_way = 0
        self.complete = False


class Reader(AbstractContextManager["Reader"]):
    def __init__(self, piece_bytes: int, depth: int) -> None:
        self._piece_bytes = piece_bytes
        lock = threading.Lock()
        self._work, self._progress = threading.Condition(lock), threading.Condition(lock)
        self._needed: deque[Read] = deque()
        self._guessed: deque[Read] = deque()
        self._under_way, self._busy_since, self._open = 0, 0.0, True
        # After a fault nothing more is read.
        self.fault: StoreFault | None = None
        self.read_bytes, self.read_seconds = 0, 0.0
        self._threads = [threading.Thread(target=self._serve, daemon=True) for _ in range(depth)]
        for thread in self._threads:
            thread.start()

    def __exit__(self, *_: object) -> None:
        with self._work:
            self._open = False
            self._work.notify_all()
        for thread in self._threads:
            thread.join()

    def need(self, reads: Iterable[Read]) -> None:
        self._queue(self._needed, reads)

    def guess(self, reads: Iterable[Read]) -> None:
        self._queue(self._guessed, reads)

    def drop_guesses(self) -> None:
        """Pieces that are under way still arrive."""
        with self._work:
            self._guessed.clear()

    def wait(self, enough: Callable[[], object] = lambda: False) -> None:
        """Until that is true, or nothing is left to read."""
        with self._progress:
            self._progress.wait_for(lambda: enough() or not (self._needed or self._guessed or self._under_way))

    def _queue(self, queue: deque[Read], reads: Iterable[Read]) -> None:
        with self._work:
            queued = {*self._needed, *self._guessed}
            queue.extend(r for r in reads if r.begun_bytes < r.length and r not in queued and not self.fault)
            # Each thread that finds work wakes the next. All at once, they would only fight over the interpreter.
            if queue:
                self._work.notify()

    def _serve(self) -> None:
        # Files of its own: Windows has no read that leaves a shared position alone.
        files: dict[Path, io.FileIO] = {}
        while self._read_next_piece(files):
            pass
        for file in files.values():
            file.close()

    def _read_next_piece(self, files: dict[Path, io.FileIO]) -> bool:
        with self._work:
            self._work.wait_for(lambda: self._needed or self._guessed or not self._open)
            if not self._open:
                return False
            queue = self._needed or self._guessed
            read, start = queue[0], queue[0].begun_bytes
            # A small remainder is not worth a request of its own.
            last = read.length - start < 1.5 * self._piece_bytes
            end = read.begun_bytes = queue.popleft().length if last else start + self._piece_bytes
            read.pieces_under_way += 1
            if self._needed or self._guessed:
                self._work.notify()
            self._under_way += 1
            if self._under_way == 1:
                self._busy_since = time.perf_counter()
        fault = _read_piece(files, read, start, end)
        with self._progress:
            self._finish_piece(read, end - start, fault)
        return True

    def _finish_piece(self, read: Read, size: int, fault: StoreFault | None) -> None:
        if fault:
            self.fault = self.fault or fault
            self._needed.clear()
            self._guessed.clear()
        self.read_bytes += size
        self._under_way -= 1
        if not self._under_way:
            self.read_seconds += time.perf_counter() - self._busy_since
        if read.pieces_under_way == 1 and read.begun_bytes == read.length and not self.fault:
            read.when_complete()
            read.complete = True
        # Last, since the memory may be given to another expert from here on.
        read.pieces_under_way -= 1
        if read.complete or not self._under_way:
            self._progress.notify_all()


def _read_piece(files: dict[Path, io.FileIO], read: Read, start: int, end: int) -> StoreFault | None:
    path, offset, _ = read.extent
    try:
        file = files.get(path) or files.setdefault(path, open_direct(path))
        file.seek(offset - read.lead + start)
        count = file.readinto(read.memory[start : end + -end % ALIGNMENT].data)
    except OSError as error:
        return unreadable(path, error)
    return changed(path) if (count or 0) < end - start else None
