"""Memory that costs nothing until it is written."""

import contextlib
import ctypes
import mmap
import sys
from functools import cache

LARGE_PAGE = 2 << 20


def untouched(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":
        # Kernels stride through it, so small pages would miss the TLB. Linux may be built without large ones.
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def advise(address: int, size: int, advice: int) -> None:
    """madvise, for memory that is known only by its address. Unlike mmap's, it lets other threads run."""
    _libc().madvise(ctypes.c_size_t(address), ctypes.c_size_t(size), advice)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
