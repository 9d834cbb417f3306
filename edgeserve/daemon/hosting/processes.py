"""Looking at a process, and making it stop."""

import time
from contextlib import suppress
from functools import lru_cache

import psutil

# Making the object costs more than asking it.
_process = lru_cache(64)(psutil.Process)


def resident_bytes(pid: int | None) -> int:
    """0 for a process that is not there."""
    try:
        return _process(pid).memory_info().rss if pid else 0
    except psutil.NoSuchProcess:
        return 0


def end_process(pid: int, grace_seconds: float = 10) -> None:
    """Asks it to stop, then kills whatever is left of it and its descendants. Returns when all are gone."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        family = [process, *process.children(recursive=True)]
        process.terminate()
        _wait([process], grace_seconds)
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        _wait(family, grace_seconds)


def kill_children() -> None:
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()


def _wait(processes: list[psutil.Process], seconds: float) -> None:
    # Not psutil's own wait: it takes a zombie for alive, and would steal a child's exit status from asyncio.
    deadline = time.monotonic() + seconds
    while any(map(_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
