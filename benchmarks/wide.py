"""Granite at any width, kept in the home."""

import os
import shutil
import sys
from pathlib import Path

from benchmarks.widen import widen
from edgeserve.home import home
from edgeserve.models.library import obtain
from edgeserve.placement.costs.footprint import buffer_bytes, kv_bytes, process_bytes
from edgeserve.placement.memory.machine import server_bytes
from edgeserve.placement.records import Wishes
from edgeserve.placement.shape.reading import read_shape
from edgeserve.sizes import describe_bytes


def granite(width: int = 1) -> Path:
    narrow, path = obtain("granite-1b").path, home() / "benchmarks" / f"granite-x{width}.gguf"
    if width == 1:
        return narrow
    if not path.exists():
        if shutil.disk_usage(home()).free < (size := width * narrow.stat().st_size):
            sys.exit(f"This case needs {describe_bytes(size)} of free disk space in {home()}.")
        widen(narrow, path, width)
    return path


def memory_for(path: Path, share: float) -> int:
    """For all of edgeserve's processes, with a short context and about this share of the experts."""
    shape, wishes = read_shape(path), Wishes()
    working = process_bytes(shape) + kv_bytes(shape, wishes, 512) + buffer_bytes(shape, wishes, 512)
    return server_bytes(models=1) + working + shape.trunk_bytes + int(share * shape.expert_bytes)


def forget(path: Path) -> None:
    """Drops the file from the system's cache, so that a server starts as it would after a reboot."""
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
