"""A model's identity on any node: the SHA-256 of its file or, for shards, of their hashes in order.

Each file's hash is kept with the file's size, times and inode, and counts only while those stay the same.
"""

import hashlib
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from edgeserve.errors import UserError
from edgeserve.home import home
from edgeserve.shards import shard_names

SHA256 = re.compile(r"[0-9a-f]{64}")
CHUNK_BYTES = 4 << 20
# Files' times come from a coarse clock, so a write in the same tick as the last would not show.
SECONDS_PER_TICK = 0.02

# As on disk, which may be full. By file: its stamp and its hash.
_remembered: dict[Path, tuple[str, str]] = {}


def known_digest(model: Path) -> str | None:
    """Reads no weights. None until `digest_of` or a download has hashed the files as they are now."""
    return combined([known_hash(shard) for shard in shards_of(model)])


def digest_of(model: Path, between_chunks: Callable[[], None] = lambda: None) -> str:
    """Blocks, for about a second a gigabyte the first time."""
    return str(combined([known_hash(shard) or _hash(shard, between_chunks) for shard in shards_of(model)]))


def combined(hashes: Sequence[str | None]) -> str | None:
    if None in hashes:
        return None
    return hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(map(str, hashes)).encode()).hexdigest()


def shards_of(model: Path) -> list[Path]:
    shards = [model.with_name(name) for name in shard_names(model.name)]
    if len(shards) == 1 or all(map(Path.exists, shards)):
        return shards
    # A file that was merged from shards may still be named like one.
    return [model] if is_whole(model) else shards


def is_whole(model: Path) -> bool:
    """Its headers are read again only if a file has changed."""
    try:
        stamps = tuple(stamp(shard) for name in shard_names(model.name) if (shard := model.with_name(name)).exists())
    except OSError:
        return False
    return _was_whole(model, stamps)


@lru_cache(4096)
def _was_whole(model: Path, _stamps: object) -> bool:
    from edgeserve.models.gguf_files import whole_or_none

    return bool(whole_or_none(model))


def stamp(file: Path) -> str:
    """ctime catches a write that puts the old mtime back."""
    state = file.stat()
    return f"{state.st_size}-{state.st_mtime_ns}-{state.st_ctime_ns}-{state.st_ino}"


def known_hash(file: Path) -> str | None:
    with suppress(OSError):
        now = stamp(file)
        then, found = _remembered.get(file, ("", ""))
        if then != now:
            then, found = _read_record(file)
        if then == now and SHA256.fullmatch(found):
            _remembered[file] = then, found
            return found
        return _hash_from_hub(file)
    return None


def remember(file: Path, sha256: str, stamped: str | None = None) -> None:
    _remembered[file] = entry = stamped or stamp(file), sha256
    with suppress(OSError):
        _record(file).parent.mkdir(parents=True, exist_ok=True)
        _record(file).write_text(" ".join(entry), encoding="ascii")


def _record(file: Path) -> Path:
    return home() / "digests" / hashlib.sha256(bytes(file.resolve())).hexdigest()[:32]


def _read_record(file: Path) -> tuple[str, str]:
    with suppress(OSError):
        then, _, found = _record(file).read_text(encoding="ascii", errors="replace").partition(" ")
        return then, found
    return "", ""


def _hash_from_hub(file: Path) -> str | None:
    """huggingface_hub names a blob by its hash, and links to it once it is whole. A later write is someone else's."""
    blob = file.resolve()
    is_linked = file.is_symlink() and file.parent != blob.parent and blob.parent.name == "blobs"
    is_untouched = is_linked and blob.stat().st_ctime_ns <= file.lstat().st_ctime_ns
    return blob.name if is_untouched and SHA256.fullmatch(blob.name) else None


def _hash(file: Path, between_chunks: Callable[[], None]) -> str:
    before, digest, space = stamp(file), hashlib.sha256(), memoryview(bytearray(CHUNK_BYTES))
    time.sleep(SECONDS_PER_TICK)
    with file.open("rb", buffering=0) as data:
        while count := data.readinto(space):
            digest.update(space[:count])
            between_chunks()
    if stamp(file) != before:
        raise UserError(f"{file} is being written: try again when that has ended.")
    remember(file, digest.hexdigest(), before)
    return digest.hexdigest()
