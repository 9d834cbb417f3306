"""Reads that go straight from the disk into our memory. The system's cache would hold each expert a second time."""

import errno
import io
import os
import sys
from pathlib import Path

# A direct read starts and ends on such a boundary, in the file and in memory.
ALIGNMENT = 4096


def open_direct(path: Path) -> io.FileIO:
    return io.FileIO(_descriptor(path))


def _descriptor(path: Path) -> int:
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        share_all, no_buffering = 7, 0x20000000
        handle = _winapi.CreateFile(
            str(path), _winapi.GENERIC_READ, share_all, 0, _winapi.OPEN_EXISTING, no_buffering, 0
        )
        return msvcrt.open_osfhandle(handle, os.O_RDONLY)
    if sys.platform == "darwin":
        import fcntl

        descriptor = os.open(path, os.O_RDONLY)
        fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
        return descriptor
    try:
        return os.open(path, os.O_RDONLY | os.O_DIRECT)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    # Some file systems, such as FUSE mounts, have no direct reads.
    return os.open(path, os.O_RDONLY)
