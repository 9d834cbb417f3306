"""Asks a peer for pages. It runs in threads of the engine's process, and never makes the engine wait."""

import json
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse, HTTPSConnection
from pathlib import Path
from queue import LifoQueue
from typing import NamedTuple

import numpy as np

from edgeserve.kv.coder import Coder
from edgeserve.kv.pages import NAME_BYTES, hint_of
from edgeserve.kv.peers.protocol import CODEBOOK, FETCH, FIND, SIZE, Credentials, Source, Sources
from edgeserve.kv.vault import Bytes
from edgeserve.net.mutual_tls import HTTP, client_context
from experts.pages import untouched

SECONDS_OF_SILENCE = 2.0
_PIECE_BYTES = 1 << 18
_MOST_CODEBOOK_BYTES = 1 << 30


@dataclass(frozen=True)
class Line:
    """To one peer, about the pages of one model in one format."""

    sources: Sources
    peer: Source
    kv_format: str

    def sizes(self, digests: Sequence[bytes]) -> list[tuple[int, int]]:
        """Of each page and its checkpoint. Blocks, and gives none if the peer fails."""
        answer = bytearray(2 * SIZE.size * len(digests))
        hints = [hint_of(digest).hex() for digest in digests]
        with suppress(OSError, HTTPException), self.post(FIND, hints=hints) as response:
            _fill(memoryview(answer), response)
            sizes = [size for (size,) in SIZE.iter_unpack(answer)]
            return list(zip(sizes[::2], sizes[1::2], strict=True))
        return []

    def codebook(self, digest: bytes) -> bytes:
        with self.post(CODEBOOK, digest=digest.hex()) as response:
            return response.read(_MOST_CODEBOOK_BYTES)

    @contextmanager
    def post(self, path: str, **fields: object) -> Iterator[HTTPResponse]:
        context = _context(self.sources.credentials, self.peer.certificate, self.sources.scratch)
        body = json.dumps({"model": self.sources.model_digest, "kv_format": self.kv_format} | fields).encode()
        with closing(HTTPSConnection(*self.peer.address, timeout=SECONDS_OF_SILENCE, context=context)) as connection:
            connection.request("POST", path, body)
            with connection.getresponse() as response:
                if response.status != HTTPStatus.OK:
                    raise ConnectionRefusedError
                yield response


class Wanted(NamedTuple):
    digest: bytes
    is_checkpoint: bool
    # Of reading, for this page and those before it. A link that needs longer is not as it was measured.
    most_seconds: float


class Fetch:
    """Pages arrive in order, in a few buffers that are used in turn."""

    def __init__(
        self,
        line: Line,
        wanted: Sequence[Wanted],
        buffer_bytes: int,
        buffers: int,
        notify: Callable[[], None],
        coder: Coder,
    ) -> None:
        self._buffer_bytes, self._notify, self._coder = buffer_bytes, notify, coder
        # The last one used comes first, since fresh memory is slow to get. None stands for one not yet made.
        self._free: LifoQueue[Bytes | None] = LifoQueue()
        for _ in range(buffers):
            self._free.put(None)
        self._arrived: deque[tuple[Bytes, int]] = deque()
        self._ended = self._closed = False
        self._seconds_read = 0.0
        threading.Thread(target=self._run, args=[line, wanted], daemon=True).start()

    @property
    def is_ready(self) -> bool:
        return bool(self._arrived)

    @property
    def is_over(self) -> bool:
        """No more pages will come."""
        return self._closed or (self._ended and not self._arrived)

    def hand_over(self, into_engine: Callable[[Bytes], bool]) -> bool:
        """The next page, once it is ready. False if the peer no longer had it whole, or it was refused."""
        buffer, size = self._arrived.popleft()
        accepted = bool(size) and into_engine(buffer[:size])
        self._free.put(buffer)
        return accepted

    def close(self) -> None:
        """From any thread."""
        self._closed = True
        self._free.put(None)

    def _run(self, line: Line, wanted: Sequence[Wanted]) -> None:
        pages = [(each.digest.hex(), each.is_checkpoint) for each in wanted]
        try:
            with suppress(OSError, HTTPException), line.post(FETCH, pages=pages) as response:
                for each in wanted:
                    if (buffer := self._free.get()) is None:
                        buffer = np.frombuffer(untouched(self._buffer_bytes), np.uint8)
                    if size := self._receive(response, each, buffer.data):
                        self._coder.prepare_for(buffer[:size], line.codebook)
                    self._arrived.append((buffer, size))
                    self._notify()
        finally:
            self._ended = True
            self._notify()

    def _receive(self, response: HTTPResponse, wanted: Wanted, space: memoryview) -> int:
        """The page's size, or 0."""
        head, seal = bytearray(SIZE.size), bytearray(NAME_BYTES)
        self._read(memoryview(head), response, wanted)
        if not (size := SIZE.unpack(head)[0]):
            return 0
        if size > len(space):
            raise ConnectionAbortedError
        for start in range(0, size, _PIECE_BYTES):
            self._read(space[:size][start : start + _PIECE_BYTES], response, wanted)
        self._read(memoryview(seal), response, wanted)
        return size if seal == hint_of(wanted.digest) else 0

    def _read(self, space: memoryview, response: HTTPResponse, wanted: Wanted) -> None:
        if self._closed or self._seconds_read > wanted.most_seconds:
            raise ConnectionAbortedError
        start = time.monotonic()
        _fill(space, response)
        self._seconds_read += time.monotonic() - start


def _fill(space: memoryview, response: HTTPResponse) -> None:
    if response.readinto(space) != len(space):
        raise ConnectionResetError


@lru_cache(64)
def _context(credentials: Credentials, trusted: str, scratch: str) -> ssl.SSLContext:
    context = client_context(credentials, trusted, Path(scratch))
    context.set_alpn_protocols([HTTP])
    return context
