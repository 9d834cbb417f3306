"""Another program, which holds memory. If memory runs out, the system ends it and nothing else. Linux only."""

import subprocess
import sys
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from edgeserve.placement.memory.machine import system_memory
from experts.pages import untouched

_BLOCK_WORDS = 1 << 17


@contextmanager
def holding(size_bytes: int) -> Iterator[None]:
    """Enters once every page has been written."""
    command = [sys.executable, "-m", __name__, str(size_bytes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout
        if held := process.stdout.readline():
            yield
        if not held or process.poll() is not None:
            sys.exit("Memory ran out, and the system ended the program that held the rest of it.")


def leaving(room_bytes: int) -> AbstractContextManager[None]:
    """Holds all memory but so much that edgeserve, which keeps a reserve for other programs, may use `room_bytes`."""
    memory = system_memory()
    sizes = range(memory.available_bytes)
    free = bisect_left(sizes, room_bytes, key=lambda size: replace(memory, available_bytes=size).room_bytes(0))
    if free == memory.available_bytes:
        sys.exit(f"This case needs more than {room_bytes / 1e9:.1f} GB of free memory.")
    return holding(memory.available_bytes - free)


def _hold(size_bytes: int) -> None:
    Path("/proc/self/oom_score_adj").write_text("1000")
    blocks = np.frombuffer(untouched(-(-size_bytes // (8 * _BLOCK_WORDS)) * 8 * _BLOCK_WORDS), np.uint64)
    noise = np.random.default_rng().integers(1 << 64, size=_BLOCK_WORDS, dtype=np.uint64)
    # No page can be compressed, and no two can be merged.
    for number, block in enumerate(blocks.reshape(-1, _BLOCK_WORDS)):
        np.add(noise, number, out=block)
    print("held", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _hold(int(sys.argv[1]))
