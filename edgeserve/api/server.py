"""uvicorn, on sockets that are already bound, with the signals left to the daemon."""

import asyncio
import sys
from collections.abc import Sequence

from edgeserve.api.app import create_app
from edgeserve.api.gate.connections import MAX_CONNECTIONS, SECONDS_FOR_CLIENT, Crowd
from edgeserve.api.gate.guards import Access
from edgeserve.daemon.access.doors import Door
from edgeserve.daemon.front import Front
from edgeserve.net.uvicorn_config import quiet_config

SECONDS_TO_FINISH = 1


class HttpServer:
    """Uses only uvicorn's protocol: its own main loop takes over the signals, and wakes ten times a second."""

    def __init__(self, front: Front, access: Access) -> None:
        self._crowd = Crowd(quiet_config(create_app(front, access), SECONDS_FOR_CLIENT))
        self._accepting: list[asyncio.Task[None]] = []

    def start(self, doors: Sequence[Door]) -> None:
        _allow_descriptors(2 * MAX_CONNECTIONS)
        self._accepting = [asyncio.create_task(self._crowd.admit(door.listener, door.tls)) for door in doors]

    async def stop(self) -> None:
        for task in self._accepting:
            task.cancel()
        await asyncio.wait(self._accepting)
        if requests := self._crowd.state.tasks:
            await asyncio.wait(requests, timeout=SECONDS_TO_FINISH)
        # Those that are idle, or neither read nor finish sending. Their requests end as if they had left.
        for connection in list(self._crowd.members):
            connection.drop()
        await asyncio.gather(*requests, asyncio.sleep(0))


def _allow_descriptors(count: int) -> None:
    """macOS allows a process only 256 unless it asks."""
    if sys.platform != "win32":
        import resource

        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= allowed < count:
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if most < 0 else min(count, most), most))
