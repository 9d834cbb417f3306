"""uvicorn, on a socket that is already bound, with the signals left to the daemon."""

import asyncio
import socket
from collections.abc import Collection

import uvicorn

from edgeserve.api.app import create_app
from edgeserve.daemon.front import Front

SECONDS_TO_FINISH = 1


class HttpServer:
    """Starts and stops uvicorn directly: its own main loop takes over the signals, and wakes ten times a second."""

    def __init__(self, front: Front, origins: Collection[str], token: str) -> None:
        config = uvicorn.Config(
            create_app(front, origins, token),
            lifespan="off",
            ws="none",
            proxy_headers=False,
            # Longer than clients keep an idle connection, so that a request never meets one that is closing.
            timeout_keep_alive=120,
            log_config=None,
            log_level="error",
            access_log=False,
        )
        config.load()
        self._server = uvicorn.Server(config)
        self._server.lifespan = config.lifespan_class(config)

    async def start(self, listener: socket.socket) -> None:
        await self._server.startup([listener])

    async def stop(self) -> None:
        closing = asyncio.create_task(self._server.shutdown())
        await asyncio.wait([closing], timeout=SECONDS_TO_FINISH)
        # Clients that neither read nor finish sending. Their requests end as if they had left.
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        await closing
