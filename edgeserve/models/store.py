"""The folder in which edgeserve keeps models. docs/models.md describes the layout, which every release must read."""

import errno
import glob
import hashlib
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.filesize import decimal

from edgeserve import progress
from edgeserve.errors import UserError
from edgeserve.home import home

# In the folder of a local checkpoint's conversions: the file that holds the checkpoint's path.
SOURCE_FILE = "source.txt"
FULL_DISK = (errno.ENOSPC, errno.EDQUOT)
# Nothing that could lead out of the folder, on any system.
_SAFE_NAME = re.compile(r"[^./\\:][^/\\:]*(/[^./\\:][^/\\:]*){0,2}")


class DiskFull(UserError):
    pass


def root() -> Path:
    return home() / "models"


def downloads() -> Path:
    return root() / "downloads"


def conversions() -> Path:
    return root() / "converted"


def local_conversions() -> Path:
    return root() / "local"


def from_peers() -> Path:
    """For copies that have no place under a repository's name, in a folder for each digest."""
    return root() / "copied"


def is_safe_name(name: str) -> bool:
    """For a relative name that the hub or a peer has chosen."""
    return bool(_SAFE_NAME.fullmatch(name)) and name.isprintable()


def file_stem_for(model_name: str) -> str:
    return re.sub(r"^\.|[/\\:]", "-", model_name)


def short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]


def conversions_of(checkpoint: Path) -> Path:
    return local_conversions() / short_hash(str(checkpoint))


def converted_name(quant: str) -> str:
    return f"model-{quant}.gguf"


def repositories_in(shelf: Path, pattern: str = "*/*") -> Iterator[tuple[str, Path]]:
    """The folders of a tree laid out as ORG/REPO."""
    for folder in sorted(shelf.glob(f"{pattern}/")):
        yield folder.relative_to(shelf).as_posix(), folder


def in_any_case(name: str) -> str:
    """As a pattern for `glob`."""
    return re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", glob.escape(name.lower()))


def folder_for(shelf: Path, repository: str) -> Path:
    """The hub ignores letter case, so another spelling must not start a second copy."""
    existing = (folder for _, folder in repositories_in(shelf, in_any_case(repository)))
    return next(existing, shelf / repository)


def files_in(folder: Path) -> list[str]:
    """Relative names, down to the depth at which repositories keep their quantisations."""
    paths = (path for pattern in ("*", "*/*", "*/*/*") for path in folder.glob(pattern))
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def say(message: str) -> None:
    with progress.cleared():
        print(message, file=sys.stderr, flush=True)


@contextmanager
def locked(key: str, *, wait: bool = True) -> Iterator[None]:
    """Only one process at a time writes the files of a repository or checkpoint. A dead one holds no lock."""
    # Only here, since it brings asyncio with it.
    from filelock import FileLock, Timeout

    (root() / "locks").mkdir(parents=True, exist_ok=True)
    lock = FileLock(root() / "locks" / f"{short_hash(key.lower())}.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        if not wait:
            raise UserError(f"Another edgeserve is pulling {key}: stop it, or wait until it ends.") from None
        say("Waiting for another edgeserve, which is pulling the same model.")
        with progress.step("Waiting for the other pull"):
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


def free_bytes() -> int:
    return shutil.disk_usage(root()).free


def disk_full(needed_bytes: int) -> DiskFull:
    free = free_bytes()
    return DiskFull(
        f"Not enough disk space in {root()}, with {decimal(needed_bytes)} ({needed_bytes:,} bytes) needed and "
        f"{decimal(free)} ({free:,} bytes) free: make room and run this again to resume, or set EDGESERVE_HOME."
    )


@contextmanager
def explained() -> Iterator[None]:
    """Turns a refusal by the file system into one sentence."""
    try:
        yield
    except OSError as error:
        way_out = "make room on the disk" if error.errno in FULL_DISK else "check the path and its permissions"
        raise UserError(f"Cannot use {error.filename or root()} ({error.strerror or error}): {way_out}.") from error
