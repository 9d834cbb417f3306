"""Pages on disk. A prompt can be recovered from its KV, so each is encrypted under a key of the user's."""

import os
import secrets
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import AEADDecryptionContext, Cipher, algorithms, modes
from filelock import FileLock
from numpy.typing import NDArray

from edgeserve.errors import UserError
from edgeserve.home import home, write_secret
from experts.pages import untouched
from experts.store.disk import ALIGNMENT, open_direct
from experts.store.reader import room_for

# A file is: this, which ends in the format's version; a nonce; the page in AES-256-GCM; the tag.
_MAGIC = b"EKV\x01"
_KEY_BYTES, _NONCE_BYTES, _TAG_BYTES = 32, 12, 16
_HEAD_BYTES = len(_MAGIC) + _NONCE_BYTES
# Small enough to stay in the CPU's cache between the cipher and the file.
_PIECE_BYTES = 1 << 19
_SUFFIX, _UNFINISHED, _SECONDS_TO_FINISH = ".page", ".part", 600
Bytes = NDArray[np.uint8]


class Damaged(Exception):
    """A file is not what was written under its name, with this key, in this format."""


class StoredFile(NamedTuple):
    name: bytes
    size: int
    used_at: float


def folder() -> Path:
    return home() / "cache"


def stored_files() -> Iterator[StoredFile]:
    """Of all models. It also removes what a killed writer has left."""
    # Streams wait for this, and a Path for each of many thousand files would take most of its time.
    with suppress(OSError), os.scandir(folder()) as entries:
        for entry in entries:
            with suppress(OSError, ValueError):
                status = entry.stat()
                if entry.name.endswith(_SUFFIX):
                    yield StoredFile(bytes.fromhex(entry.name.removesuffix(_SUFFIX)), status.st_size, status.st_mtime)
                elif entry.name.endswith(_UNFINISHED) and time.time() - status.st_mtime > _SECONDS_TO_FINISH:
                    Path(entry).unlink()


def clear() -> None:
    try:
        for path in folder().glob("*"):
            if path.suffix in (_SUFFIX, _UNFINISHED):
                path.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"Cannot clear the cache ({error}): check who owns its files.") from None


def size_on_disk(page_bytes: int) -> int:
    return _HEAD_BYTES + page_bytes + _TAG_BYTES


def room_for_pieces() -> memoryview:
    return memoryview(untouched(3 * 2 * _PIECE_BYTES))


class Vault:
    """Every method may raise OSError."""

    def __init__(self) -> None:
        self.folder = folder()
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        secret = own_secret()
        # Names are keyed too, so that nobody else can tell whether a guessed text is here.
        self.naming_key, self._key = (blake2b(use, digest_size=32, key=secret).digest() for use in (b"name", b"page"))

    def write(self, name: bytes, page: Bytes) -> None:
        """Not synced: after a power cut a page that is not whole fails its check, and is computed again."""
        nonce = secrets.token_bytes(_NONCE_BYTES)
        cipher = Cipher(algorithms.AES(self._key), modes.GCM(nonce)).encryptor()
        cipher.authenticate_additional_data(_MAGIC + name)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        descriptor, unfinished = tempfile.mkstemp(_UNFINISHED, dir=self.folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_MAGIC + nonce)
                piece = memoryview(bytearray(_PIECE_BYTES))
                for start in range(0, len(page), _PIECE_BYTES):
                    file.write(piece[: cipher.update_into(page[start : start + _PIECE_BYTES].data, piece)])
                file.write(cipher.finalize() + cipher.tag)
            Path(unfinished).replace(self._path(name))
        finally:
            Path(unfinished).unlink(missing_ok=True)

    def read(self, name: bytes, size: int, spent: Bytes | None = None) -> Bytes | None:
        """None if the file is not what was written under this name, with this key, in this format.

        `spent` is an earlier result that is no longer needed, whose memory may serve again.
        """
        # The cipher cannot work in place, so each piece is decrypted into the room that the one before has left.
        room, memory = _PIECE_BYTES + room_for(size), None if spent is None else spent.base
        if not (isinstance(memory, np.ndarray) and room <= len(memory) < 2 * room):
            memory = np.frombuffer(untouched(room), np.uint8)
        data, filled = memory[_PIECE_BYTES:], 0
        with open_direct(self._path(name)) as file:
            while filled < size and not filled % ALIGNMENT and (count := file.readinto(data[filled:].data)):
                filled += count
        if filled != size or size <= size_on_disk(0) or data[: len(_MAGIC)].tobytes() != _MAGIC:
            return None
        _, nonce, secret, tag, _ = np.split(data, [len(_MAGIC), _HEAD_BYTES, size - _TAG_BYTES, size])
        cipher = self._decryptor(name, nonce.tobytes())
        page = memory[: len(secret)]
        for start in range(0, len(page), _PIECE_BYTES):
            cipher.update_into(secret[start:][:_PIECE_BYTES].data, page[start:][:_PIECE_BYTES].data)
        try:
            cipher.finalize_with_tag(tag.tobytes())
        except InvalidTag:
            return None
        return page

    def page_bytes(self, name: bytes) -> int:
        """0 if there is no such page. It raises nothing."""
        try:
            return max(0, self._path(name).stat().st_size - size_on_disk(0))
        except OSError:
            return 0

    def pieces(self, name: bytes, page_bytes: int, room: memoryview) -> Iterator[memoryview]:
        """None of the page may be used unless the end is reached without `Damaged`.

        `room` is from `room_for_pieces`. Each piece is overwritten by the next but one.
        """
        space, *plain = (room[start:][: len(room) // 3] for start in range(0, len(room), len(room) // 3))
        tag, left = b"", page_bytes
        with open_direct(self._path(name)) as file:
            data = space[: file.readinto(space)]
            if len(data) < _HEAD_BYTES or data[: len(_MAGIC)] != _MAGIC:
                raise Damaged
            cipher, data = self._decryptor(name, bytes(data[len(_MAGIC) : _HEAD_BYTES])), data[_HEAD_BYTES:]
            while data and len(tag) < _TAG_BYTES:
                secret, tag = data[:left], tag + data[left:]
                left -= len(secret)
                plain.reverse()
                yield plain[0][: cipher.update_into(secret, plain[0])]
                data = space[: file.readinto(space) if len(tag) < _TAG_BYTES and not file.tell() % ALIGNMENT else 0]
        if len(tag) != _TAG_BYTES:
            raise Damaged
        try:
            cipher.finalize_with_tag(tag)
        except InvalidTag:
            raise Damaged from None

    def delete(self, name: bytes) -> None:
        self._path(name).unlink(missing_ok=True)

    def mark_used(self, names: list[bytes]) -> None:
        for name in names:
            with suppress(OSError):
                os.utime(self._path(name))

    def _decryptor(self, name: bytes, nonce: bytes) -> AEADDecryptionContext:
        cipher = Cipher(algorithms.AES(self._key), modes.GCM(nonce)).decryptor()
        cipher.authenticate_additional_data(_MAGIC + name)
        return cipher

    def _path(self, name: bytes) -> Path:
        return self.folder / f"{name.hex()}{_SUFFIX}"


def own_secret() -> bytes:
    """A lost or damaged key is made anew. The pages written under the old one are never found again, and age out."""
    path = home() / "cache.key"
    with FileLock(path.with_suffix(".lock")):
        with suppress(FileNotFoundError):
            if len(secret := path.read_bytes()) == _KEY_BYTES:
                path.chmod(0o600)
                return secret
        write_secret(path, secret := secrets.token_bytes(_KEY_BYTES))
        return secret
