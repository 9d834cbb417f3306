"""Runs a request's answers and sends them, whole or as server-sent events."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import replace

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from edgeserve.api.errors import Failure
from edgeserve.api.wire import Json
from edgeserve.chat.records import ChatRequest, Event, Meter, Refusal
from edgeserve.chat.service import Chat
from edgeserve.engine.supervision.supervisor import EngineFailure

KEEP_ALIVE_SECONDS = 1.0
# Clients act on a status, and rarely on an error in a stream. But they also give up on a server that is silent.
SECONDS_FOR_STATUS = 15.0
# Of one request, which would otherwise fill the engine's queue with copies of its prompt.
ANSWERS_AT_ONCE = 8
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # nginx would otherwise hold the events back.
    (b"x-accel-buffering", b"no"),
]

Streams = Sequence[AsyncGenerator[Event, None]]


class Writer(ABC):
    """Translates the events of one request.

    A whole answer is `add` for each event, with the result unused, and then `whole`. A stream is `opening`, any
    mix of `add` and `keep_alive`, and then `closing` or `failure`. These return frames from `wire.event`, or b"".
    """

    @abstractmethod
    def add(self, event: Event, answer: int) -> bytes:
        """`answer` counts from 0. The events of several answers come mixed."""

    @abstractmethod
    def whole(self) -> object: ...

    @abstractmethod
    def opening(self) -> bytes: ...

    @abstractmethod
    def keep_alive(self) -> bytes: ...

    def closing(self) -> bytes:
        return b""

    @abstractmethod
    def failure(self, error: Failure) -> bytes:
        """Also for a Refusal that comes once a slow load has made the stream begin."""

    def streams_refusal(self, error: Failure) -> bool:
        """Whether clients need this in a stream, although there is still time for an HTTP status."""
        return False


@asynccontextmanager
async def started(
    record: AbstractAsyncContextManager[Meter],
    model: AbstractAsyncContextManager[Chat],
    requests: Sequence[ChatRequest],
) -> AsyncIterator[Streams]:
    """Holds the model until the answers have ended. Leaving cancels them."""
    async with record as meter, model as chat, AsyncExitStack() as opened:
        yield [
            await opened.enter_async_context(aclosing(stream))
            for request in requests
            for stream in await chat.start(replace(request, meter=meter))
        ]


async def _drain(streams: Streams, take: Callable[[Event, int], object]) -> None:
    waiting = enumerate(streams)

    async def take_turns() -> None:
        for answer, stream in waiting:
            async for event in stream:
                take(event, answer)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in streams[:ANSWERS_AT_ONCE]:
                group.create_task(take_turns())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


class Whole(Response):
    def __init__(self, answers: AbstractAsyncContextManager[Streams], writer: Writer) -> None:
        self._answers, self._writer = answers, writer
        self.background = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._answers as streams:
            await _drain(streams, self._writer.add)
        await Json(self._writer.whole())(scope, receive, send)


class Streamed(Response):
    """The status waits until the answers have started, so that it can tell of a refusal, unless that takes long.

    Frames are written apart from being sent. So a burst of tokens is one send, and a client that does not read
    holds no model.
    """

    def __init__(self, answers: AbstractAsyncContextManager[Streams], writer: Writer) -> None:
        self._answers, self._writer = answers, writer
        self._unsent: list[bytes] = []
        self._wake = asyncio.Event()
        self._begun = False
        self._written_at = time.monotonic()
        self.background = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writing = asyncio.create_task(self._write())
        keeping = asyncio.create_task(self._keep_alive(writing))
        writing.add_done_callback(lambda _: self._wake.set())
        try:
            await self._wake.wait()
            if not self._begun:
                await writing
            await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
            while not writing.done():
                await send({"type": "http.response.body", "body": self._take(), "more_body": True})
                await self._wake.wait()
            writing.result()
            await send({"type": "http.response.body", "body": self._take()})
        finally:
            writing.cancel()
            keeping.cancel()
            await asyncio.gather(writing, keeping, return_exceptions=True)

    async def _write(self) -> None:
        try:
            async with self._answers as streams:
                self._begin()
                await _drain(streams, lambda event, answer: self._put(self._writer.add(event, answer)))
            self._put(self._writer.closing())
        except (Refusal, EngineFailure) as error:
            if not (self._begun or self._writer.streams_refusal(error)):
                raise
            self._begin()
            self._put(self._writer.failure(error))

    async def _keep_alive(self, writing: asyncio.Task[None]) -> None:
        """One timer that looks at the clock costs less than a new one for each token."""
        status_due = time.monotonic() + SECONDS_FOR_STATUS
        while not writing.done():
            due = self._written_at + KEEP_ALIVE_SECONDS if self._begun else status_due
            if (pause := due - time.monotonic()) > 0:
                await asyncio.sleep(min(pause, KEEP_ALIVE_SECONDS))
            else:
                self._begin()
                # None for a client that has yet to read the last.
                self._put(b"" if self._unsent else self._writer.keep_alive())
                self._written_at = time.monotonic()

    def _begin(self) -> None:
        if not self._begun:
            self._begun = True
            self._put(self._writer.opening())
            self._wake.set()

    def _put(self, frames: bytes) -> None:
        if frames:
            self._unsent.append(frames)
            self._written_at = time.monotonic()
            self._wake.set()

    def _take(self) -> bytes:
        frames, self._unsent = self._unsent, []
        self._wake.clear()
        return b"".join(frames)
