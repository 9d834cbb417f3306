"""Memory that costs nothing until it is written."""

import contextlib
import mmap
import sys

LARGE_PAGE = 2 << 20


def untouched(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":
        # Kernels stride through it, so small pages would miss the TLB. Linux may be built without large ones.
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
