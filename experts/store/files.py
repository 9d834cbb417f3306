"""A model's files, and whether they are still the ones that were loaded."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self


class StoreFault(Exception):
    """The weights can no longer be trusted, or had. The message is a sentence for the user."""


class Extent(NamedTuple):
    path: Path
    offset: int
    size: int


def unreadable(path: Path, error: OSError) -> StoreFault:
    return StoreFault(f"{path} can no longer be read ({error.strerror}): check its disk, then send the request again.")


def changed(path: Path) -> StoreFault:
    return StoreFault(f"{path} was changed or cut while it was served: send the request again to load it afresh.")


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError as error:
        raise unreadable(path, error) from None
    return status.st_ino, status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class ModelFiles:
    stamps: tuple[tuple[Path, tuple[int, ...]], ...] = ()

    @classmethod
    def stamped(cls, paths: Iterable[Path]) -> Self:
        return cls(tuple((path, _stamp(path)) for path in paths))

    @property
    def paths(self) -> list[Path]:
        return [path for path, _ in self.stamps]

    def check(self) -> None:
        """A write moves the time before it changes any byte, so this vouches for all that has been read so far."""
        for path, stamp in self.stamps:
            if _stamp(path) != stamp:
                raise changed(path)
