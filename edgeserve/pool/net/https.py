"""HTTP between members, both ends of it."""

import asyncio
import socket
import ssl
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

import httpx
from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from edgeserve.net.uvicorn_config import quiet_config
from edgeserve.pool.net.dial import SECONDS_TO_CONNECT
from edgeserve.pool.net.relay import relay
from edgeserve.pool.net.wire import cut
from edgeserve.pool.records import Address

# The server waits longer, so that a request never meets a connection that is closing.
SECONDS_IDLE_AT_CLIENT, SECONDS_IDLE_AT_SERVER = 60, 120
SECONDS_TO_FINISH = 1
AWAY = "the peer is away"
_BULK_HEAD = b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n"
Parts = Generator[bytes | memoryview, None, None]


def in_bulk(request: Request, parts: Parts) -> Response:
    """For a route to return. The connection's thread then runs `parts`, which may block, and writes straight to TLS.

    That spares each byte three copies and the event loop. The body ends with the connection, so frame what is in it.
    """
    request.state.hand_over(parts)
    return Response()


class Server:
    """The handshake is made in a thread, and asyncio cannot take over such a socket. So that thread relays it, which
    also keeps the cipher's work off the event loop."""

    def __init__(self) -> None:
        self.app = FastAPI(openapi_url=None, exception_handlers={ClientDisconnect: _gone})
        self._config = quiet_config(self.app, SECONDS_IDLE_AT_SERVER)
        self._state = ServerState()

    def serve(
        self,
        loop: asyncio.AbstractEventLoop,
        member: str,
        connection: ssl.SSLSocket,
        track: Callable[[socket.socket], None],
    ) -> None:
        """Blocks until the connection ends."""
        ours, theirs = socket.socketpair()
        bulk: list[Parts] = []

        def hand_over(parts: Parts) -> None:
            bulk.append(parts)
            cut(ours)

        with ours:
            track(ours)
            state = {"member": member, "hand_over": hand_over}
            opening = loop.connect_accepted_socket(lambda: H11Protocol(self._config, self._state, state), theirs)
            asyncio.run_coroutine_threadsafe(opening, loop)
            relay(connection, ours)
        if bulk:
            _send_bulk(connection, bulk[0])

    async def close(self) -> None:
        """After the connections have been cut."""
        if requests := set(self._state.tasks):
            await asyncio.wait(requests, timeout=SECONDS_TO_FINISH)
        for request in requests:
            request.cancel()


def _send_bulk(connection: ssl.SSLSocket, parts: Parts) -> None:
    connection.settimeout(None)
    # Else each TLS record would end in a short packet.
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, False)
    connection.sendall(_BULK_HEAD)
    with closing(parts):
        for part in parts:
            connection.sendall(part)


async def _gone(*_: object) -> Response:
    return Response(status_code=400)


class Line(httpx.AsyncBaseTransport):
    """To one peer, for one visit."""

    def __init__(self, address: Address, context: ssl.SSLContext) -> None:
        limits = httpx.Limits(max_connections=None, keepalive_expiry=SECONDS_IDLE_AT_CLIENT)
        self._address, self._inner = address, httpx.AsyncHTTPTransport(context, trust_env=False, limits=limits)
        self._closed = False

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        request.url = request.url.copy_with(host=self._address.host, port=self._address.port)
        request.extensions["trace"] = self._check_open
        try:
            return await self._inner.handle_async_request(request)
        except OSError as error:
            raise httpx.ConnectError(str(error), request=request) from error

    async def aclose(self) -> None:
        self._closed = True
        await self._inner.aclose()

    async def _check_open(self, event: str, _: Any) -> None:
        """Closing misses a connection that is still being made."""
        if self._closed and event == "http11.send_request_headers.started":
            raise ConnectionAbortedError(AWAY)


class _Switch(httpx.AsyncBaseTransport):
    def __init__(self, line: Callable[[], Line | None]) -> None:
        self._line = line

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        if not (line := self._line()):
            raise httpx.ConnectError(AWAY, request=request)
        return await line.handle_async_request(request)


def client(line: Callable[[], Line | None]) -> httpx.AsyncClient:
    """It holds nothing itself, and so lasts over any number of visits."""
    timeout = httpx.Timeout(None, connect=SECONDS_TO_CONNECT)
    return httpx.AsyncClient(base_url="https://peer", transport=_Switch(line), timeout=timeout, trust_env=False)
