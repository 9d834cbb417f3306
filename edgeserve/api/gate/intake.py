"""Takes in the body of a request that has passed the guards, and ends its work when its client leaves."""

import asyncio

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from edgeserve.api.errors import error_response
from edgeserve.api.gate.connections import Connection
from edgeserve.api.limits import MAX_BODY_BYTES
from edgeserve.chat.records import Refusal

# Of all open requests together. Small bodies pass beyond it, so that the owner's commands always work.
MAX_HELD_BYTES, SMALL_BODY_BYTES = 256 * 2**20, 64 * 2**10


class WhileConnected:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection: Connection = scope["state"]["connection"]
        connection.review()
        chunks: list[bytes] = []
        try:
            if await self._read(int(Headers(scope=scope).get("content-length", 0)), receive, chunks):
                chunks[:] = [b"".join(chunks)]
                with connection.working():
                    await self._serve(chunks[0], scope, receive, send)
        except Refusal as refusal:
            await error_response(refusal, scope)(scope, receive, send)
        finally:
            self._held_bytes -= sum(map(len, chunks))

    async def _read(self, announced_bytes: int, receive: Receive, chunks: list[bytes]) -> bool:
        """False if the client left."""
        size, more = 0, True
        while max(announced_bytes, size) <= MAX_BODY_BYTES:
            if size > SMALL_BODY_BYTES and self._held_bytes > MAX_HELD_BYTES:
                raise Refusal("Too many large requests are open: try again when some have ended.", "queue_full")
            if not more:
                return True
            message = await receive()
            if message["type"] == "http.disconnect":
                return False
            chunks.append(message.get("body", b""))
            size, more = size + len(chunks[-1]), message.get("more_body", False)
            self._held_bytes += len(chunks[-1])
        raise Refusal(f"The body is larger than {MAX_BODY_BYTES // 2**20} MiB: send less at once.", "request_too_large")

    async def _serve(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        work = asyncio.ensure_future(self._app(scope, inbox.get, send))
        # After the body, the only message left is the disconnect.
        leaving = asyncio.ensure_future(receive())
        leaving.add_done_callback(lambda _: work.cancel())
        try:
            await work
        except asyncio.CancelledError:
            if not leaving.done():
                raise
        finally:
            leaving.cancel()
