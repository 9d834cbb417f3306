"""/edgeserve/events: the status, again and again, for as long as anyone listens."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from edgeserve.api.answers import STREAM_HEADERS
from edgeserve.api.wire import event
from edgeserve.chat.records import Refusal

MAX_LISTENERS = 16
SECONDS_BETWEEN_REPORTS = 1.0


class Feed:
    """Listeners share each report. Nothing is queued: one that is slow gets the newest when it is ready again."""

    def __init__(self, report: Callable[[], Awaitable[object]]) -> None:
        self._report = report
        self._listeners = 0
        self._turn = asyncio.Lock()
        self._latest, self._next_at = b"", 0.0

    async def frames(self) -> AsyncGenerator[bytes, None]:
        if self._listeners >= MAX_LISTENERS:
            raise Refusal(f"The events already have {MAX_LISTENERS} listeners: close one.", "queue_full")
        self._listeners += 1
        clock = asyncio.get_running_loop().time
        try:
            while True:
                async with self._turn:
                    if clock() >= self._next_at:
                        self._latest = event(await self._report(), "status")
                        self._next_at = clock() + SECONDS_BETWEEN_REPORTS
                due = self._next_at
                yield self._latest
                while (pause := due - clock()) > 0:
                    await asyncio.sleep(pause)
        finally:
            self._listeners -= 1
            if not self._listeners:
                self._latest, self._next_at = b"", 0.0


class Events(Response):
    """Sending waits while the client does not read, and `connections` drops one that never does."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self.background = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._feed.frames()) as frames:
            # Before the head, which may have to be a refusal's.
            frame = await anext(frames)
            await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
            while True:
                await send({"type": "http.response.body", "body": frame, "more_body": True})
                frame = await anext(frames)
