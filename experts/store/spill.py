"""Where blocks of a KV cache wait outside RAM. A prompt can be recovered from its KV, so they are encrypted.

The file has no name and the key never leaves this process, so nothing of either outlives it.
"""

import os
import secrets
import tempfile
from collections.abc import Hashable
from pathlib import Path

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_NONCE_BYTES, _TAG_BYTES = 12, 16


class Spill:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self._cipher = AESGCM(secrets.token_bytes(32))
        # Each piece's offset, and the count of writes that is its nonce. So an older or a moved one does not open.
        self._offsets: dict[Hashable, int] = {}
        self._nonces: dict[Hashable, bytes] = {}
        self._writes = self._end = 0

    def close(self) -> None:
        self._file.close()

    def write(self, name: Hashable, piece: memoryview) -> None:
        """A name always has the same size. After an OSError it has nothing."""
        if name not in self._offsets:
            self._offsets[name], self._end = self._end, self._end + len(piece) + _TAG_BYTES
        self._writes += 1
        self._nonces[name] = nonce = self._writes.to_bytes(_NONCE_BYTES)
        sealed, done = self._cipher.encrypt(nonce, piece, None), 0
        while done < len(sealed):
            done += os.pwrite(self._file.fileno(), sealed[done:], self._offsets[name] + done)

    def read(self, name: Hashable, piece: memoryview) -> None:
        """Raises OSError or InvalidTag unless the piece then holds what was last written."""
        sealed = os.pread(self._file.fileno(), len(piece) + _TAG_BYTES, self._offsets[name])
        piece[:] = self._cipher.decrypt(self._nonces[name], sealed, None)
