"""Serves this node's pages to its peers. Those on the disk need no engine, and never pass through one."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, TypeVar

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import BaseModel, Field, StringConstraints, ValidationError

from edgeserve.engine.messages import EndLoan, FindPages, Piece, ReadPage
from edgeserve.engine.supervision.calls import EngineFailure
from edgeserve.engine.supervision.supervisor import Engine
from edgeserve.kv.pages import NAME_BYTES, hint_of, model_key, stored_name
from edgeserve.kv.peers.protocol import CODEBOOK, FETCH, FIND, MOST_PAGES, SIZE
from edgeserve.kv.shelf import Shelf
from edgeserve.kv.vault import Damaged, Vault, room_for_pieces
from edgeserve.pool.net.https import Parts, in_bulk
from edgeserve.pool.net.threads import post
from edgeserve.pool.pool import body_of
from experts.store.files import ModelFiles

_MOST_BODY_BYTES = 100 * MOST_PAGES
_FILLER_BYTES = 1 << 18
# An engine that is silent for so long is frozen. The disk's pages are still offered.
SECONDS_FOR_ENGINE = 0.2
_Hash = Annotated[str, StringConstraints(pattern=rf"^[0-9a-f]{{{2 * NAME_BYTES}}}$")]


class _Asked(BaseModel):
    model: Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
    kv_format: Annotated[str, StringConstraints(max_length=200)]


class _Find(_Asked):
    hints: Annotated[list[_Hash], Field(max_length=MOST_PAGES)]


class _Codebook(_Asked):
    digest: _Hash


class _Fetch(_Asked):
    # A page's digest, and whether it is its checkpoint that is wanted.
    pages: Annotated[list[tuple[_Hash, bool]], Field(max_length=MOST_PAGES + 1)]


_Body = TypeVar("_Body", bound=_Asked)


@dataclass(frozen=True)
class Copy:
    """This node's copy of a model."""

    files: ModelFiles
    engine: Engine | None


class Holder:
    def __init__(self, locate: Callable[[str], Awaitable[Copy | None]], vault: Vault | None) -> None:
        """`locate` takes a model's digest."""
        self._locate, self._vault, self._loans = locate, vault, itertools.count()
        self._shelf, self.router = Shelf(), APIRouter()
        self.router.add_api_route(CODEBOOK, self._codebook, methods=["POST"])
        self.router.add_api_route(FIND, self._find, methods=["POST"])
        self.router.add_api_route(FETCH, self._fetch, methods=["POST"])

    async def _find(self, request: Request) -> Response:
        asked, copy = await self._read(request, _Find)
        hints = [bytes.fromhex(hint) for hint in asked.hints]
        sizes = [0] * 2 * len(hints)
        # The engine first, since pages move from there to the disk.
        if copy.engine:
            with suppress(EngineFailure, TimeoutError):
                async with asyncio.timeout(SECONDS_FOR_ENGINE):
                    found = await copy.engine.ask_here(FindPages(asked.kv_format, hints))
                assert isinstance(found, list)
                sizes = found
        if vault := self._vault:
            key = model_key(vault.naming_key, copy.files, asked.kv_format)
            names = (stored_name(key, hint, is_checkpoint) for hint in hints for is_checkpoint in (False, True))
            on_disk = await asyncio.to_thread(list, map(vault.page_bytes, names))
            sizes = [exact or size for exact, size in zip(on_disk, sizes, strict=True)]
        return Response(b"".join(map(SIZE.pack, sizes)))

    async def _fetch(self, request: Request) -> Response:
        return in_bulk(request, self._frames(*await self._read(request, _Fetch), asyncio.get_running_loop()))

    async def _codebook(self, request: Request) -> Response:
        asked, _ = await self._read(request, _Codebook)
        if not (data := await asyncio.to_thread(self._shelf.read, bytes.fromhex(asked.digest))):
            raise HTTPException(404)
        return Response(data)

    async def _read(self, request: Request, shape: type[_Body]) -> tuple[_Body, Copy]:
        try:
            asked = shape.model_validate_json(await body_of(request, _MOST_BODY_BYTES))
        except ValidationError:
            raise HTTPException(400) from None
        if not (copy := await self._locate(asked.model)):
            raise HTTPException(404)
        return asked, copy

    def _frames(self, asked: _Fetch, copy: Copy, loop: asyncio.AbstractEventLoop) -> Parts:
        vault, room = self._vault, room_for_pieces()
        key = model_key(vault.naming_key, copy.files, asked.kv_format) if vault else b""
        for digest, is_checkpoint in asked.pages:
            hint = hint_of(bytes.fromhex(digest))
            name = stored_name(key, hint, is_checkpoint)
            if vault and (size := vault.page_bytes(name)):
                yield from _from_disk(vault, name, size, hint, room)
            else:
                command = ReadPage(next(self._loans), asked.kv_format, hint, is_checkpoint)
                yield from _from_engine(copy.engine, command, loop)


def _from_disk(vault: Vault, name: bytes, size: int, hint: bytes, room: memoryview) -> Parts:
    """A page is known to be sound only at its end."""
    yield SIZE.pack(size)
    try:
        for piece in vault.pieces(name, size, room):
            size -= len(piece)
            yield piece
    except (Damaged, OSError) as error:
        if isinstance(error, Damaged):
            with suppress(OSError):
                vault.delete(name)
        yield from _spoilt(size)
    else:
        vault.mark_used([name])
        yield hint


def _from_engine(engine: Engine | None, command: ReadPage, loop: asyncio.AbstractEventLoop) -> Parts:
    def read(offset: int) -> Piece:
        if engine:
            with suppress(EngineFailure, CancelledError):
                asking = asyncio.run_coroutine_threadsafe(engine.ask_here(replace(command, offset=offset)), loop)
                if isinstance(piece := asking.result(), Piece):
                    return piece
        return Piece(0, b"")

    try:
        piece, sent = read(0), 0
        yield SIZE.pack(size := piece.page_bytes)
        while piece.data:
            yield piece.data
            if (sent := sent + len(piece.data)) == size:
                yield command.hint
                return
            piece = read(sent)
        if size:
            yield from _spoilt(size - sent)
    finally:
        if engine:
            post(loop, engine.tell_here, EndLoan(command.loan))


def _spoilt(missing_bytes: int) -> Iterator[bytes]:
    """The rest of a page that has failed, so that the next one can follow."""
    return (bytes(min(left, _FILLER_BYTES)) for left in range(missing_bytes + NAME_BYTES, 0, -_FILLER_BYTES))
