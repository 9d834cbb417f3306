"""Packs with this node's codebook, and unpacks with whichever one a page names: a peer's pages bring the peer's."""

import time
from collections.abc import Callable
from contextlib import suppress

from edgeserve.kv.codec import packing
from edgeserve.kv.codec.codebook import Codebook
from edgeserve.kv.codec.packing import Method
from edgeserve.kv.coder import Coder
from edgeserve.kv.shelf import Shelf, digest_of
from edgeserve.kv.vault import Bytes, Damaged

# Until some have been measured.
_FIRST_RATIO, _FIRST_BYTES, _FIRST_SECONDS = 8, 10**6, 0.1


class LossyCoder(Coder):
    is_lossy, size_margin = True, 2
    # Reading is far quicker than unpacking, which needs the memory more.
    pages_read_ahead = 2

    def __init__(self, shelf: Shelf, own: Codebook, digest: bytes, threads: int) -> None:
        self._shelf, self._own, self._digest, self._threads = shelf, own, digest, threads
        self._borrowed: dict[bytes, Codebook] = {}
        self._state_bytes = self._packed_bytes = 0
        self._unpacked_bytes, self._unpacking_seconds = _FIRST_BYTES, _FIRST_SECONDS

    @property
    def ratio(self) -> float:
        return self._state_bytes / self._packed_bytes if self._packed_bytes else _FIRST_RATIO

    @property
    def handled_bytes_per_s(self) -> float:
        return self._unpacked_bytes / self._unpacking_seconds

    def pack_page(self, state: Bytes) -> Bytes:
        packed = packing.pack_page(state, self._own, self._digest, self._threads)
        self._state_bytes, self._packed_bytes = self._state_bytes + len(state), self._packed_bytes + len(packed)
        return packed

    def pack_checkpoint(self, state: Bytes) -> Bytes:
        return packing.pack_checkpoint(state, self._threads)

    def unpacking_bytes(self, packed: Bytes) -> int:
        with suppress(Damaged):
            # The numbers take as much as a state in f16.
            return 2 * packing.head_of(packed).state_bytes
        return 0

    def unpack(self, packed: Bytes) -> Bytes | None:
        with suppress(Damaged):
            head = packing.head_of(packed)
            codebook = self._codebook(head.codebook) if head.method is Method.TRANSFORM else None
            start, state = time.perf_counter(), packing.unpack(packed, head, codebook, self._threads)
            self._unpacked_bytes += len(packed)
            self._unpacking_seconds += time.perf_counter() - start
            return state
        return None

    def prepare_for(self, packed: Bytes, fetch_codebook: Callable[[bytes], bytes]) -> None:
        with suppress(Damaged):
            head = packing.head_of(packed)
            is_here = head.codebook == self._digest or self._shelf.path(head.codebook).exists()
            if head.method is Method.TRANSFORM and not is_here:
                if digest_of(data := fetch_codebook(head.codebook)) != head.codebook:
                    raise ConnectionAbortedError
                self._shelf.add(data)

    def _codebook(self, digest: bytes) -> Codebook | None:
        if digest == self._digest:
            return self._own
        if digest not in self._borrowed:
            # Only one is kept in memory.
            self._borrowed.clear()
            if codebook := read_codebook(self._shelf, digest):
                self._borrowed[digest] = codebook
        return self._borrowed.get(digest)


def read_codebook(shelf: Shelf, digest: bytes) -> Codebook | None:
    with suppress(ValueError, TypeError, EOFError):
        return Codebook.from_bytes(shelf.read(digest) or b"")
    return None
