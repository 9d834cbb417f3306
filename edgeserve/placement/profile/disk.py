"""Measures a disk by reading a file the way the expert store does."""

import os
import random
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path

from edgeserve.engine.records import Reading
from edgeserve.placement.profile import figures
from edgeserve.placement.profile.ledger import Figures
from experts.pages import untouched
from experts.store.disk import ALIGNMENT, open_direct

# A smaller file is read so often that a cache in the disk, or under a virtual one, answers in its place.
LEAST_FILE_BYTES = 128 << 20
STAND_IN_BYTES = 32 << 20
# Reading into the same memory again and again would be faster than the store can be: it stays in the CPU's cache.
_DESTINATION_BYTES = 64 << 20
_SECONDS, _TURNS = 0.7, 2


def measure(path: Path, readings: Sequence[Reading] = figures.READINGS, seconds: float = _SECONDS) -> Figures:
    """Leaves out a reading that would keep a slow disk busy for long, but never the first."""
    turns: dict[str, list[float]] = defaultdict(list)
    # A disk that sleeps must wake first.
    _bytes_per_s(path, Reading(ALIGNMENT, 1), 0)
    fastest, deadline = 0.0, time.perf_counter() + 2 * seconds
    for reading in [*readings] * _TURNS:
        if not turns or reading.piece_bytes * reading.depth <= fastest * (deadline - time.perf_counter()):
            rate = _bytes_per_s(path, reading, seconds / (_TURNS * len(readings)))
            turns[figures.read(reading)].append(rate)
            fastest = max(fastest, rate)
    return {name: max(rates) for name, rates in turns.items()}


def write_stand_in(path: Path) -> None:
    """For a disk that holds no model yet. The bytes are random, since disks and file systems may compress."""
    with path.open("wb") as file:
        for _ in range(STAND_IN_BYTES >> 20):
            file.write(os.urandom(1 << 20))
        file.flush()
        os.fsync(file.fileno())


def _bytes_per_s(path: Path, reading: Reading, seconds: float) -> float:
    last_start = max(0, path.stat().st_size - reading.piece_bytes) // ALIGNMENT
    pieces_each = max(1, _DESTINATION_BYTES // (reading.piece_bytes * reading.depth))
    memory = untouched(reading.piece_bytes * reading.depth * pieces_each)
    # Touched now, or the first reads would pay for it.
    memory[::ALIGNMENT] = bytes(len(memory) // ALIGNMENT)

    def read_until_time_is_up(thread: int) -> int:
        places, total = cycle(range(thread * pieces_each, (thread + 1) * pieces_each)), 0
        with open_direct(path) as file:
            while not total or time.perf_counter() < start + seconds:
                file.seek(random.randint(0, last_start) * ALIGNMENT)
                piece = memoryview(memory)[next(places) * reading.piece_bytes :][: reading.piece_bytes]
                if not (count := file.readinto(piece)):
                    raise OSError(0, "it became shorter while it was read", str(path))
                total += count
        return total

    with ThreadPoolExecutor(reading.depth) as pool:
        start = time.perf_counter()
        return sum(pool.map(read_until_time_is_up, range(reading.depth))) / (time.perf_counter() - start)
