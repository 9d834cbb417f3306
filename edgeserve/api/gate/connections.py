"""Keeps slow, idle or countless connections from using up the daemon."""

import asyncio
import socket
import ssl
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from uvicorn import Config
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

MAX_CONNECTIONS = 512
# From connecting until the head of a request has passed the guards.
SECONDS_FOR_STRANGER = 20
# For a body, the next request, or a client that has stopped reading. Longer than clients keep an idle connection, so
# that a request never meets one that is closing.
SECONDS_FOR_CLIENT = 120


class Connection(H11Protocol):
    """Either the daemon is working for it, or it is waiting for its client, and has a deadline."""

    def __init__(self, crowd: "Crowd", accepted: socket.socket, address: str) -> None:
        super().__init__(crowd.config, crowd.state, {"connection": self})
        self.address, self._crowd, self._socket = address, crowd, accepted
        # The API keys of its last request, and whose that was.
        self.last_owner: tuple[list[bytes], bytes] | None = None
        self._requests = 0
        self._gone = False
        crowd.members.add(self)
        self._wait(SECONDS_FOR_STRANGER)

    async def open(self, tls: ssl.SSLContext | None) -> None:
        try:
            # Else tokens wait for acknowledgements.
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            await self.loop.connect_accepted_socket(lambda: self, self._socket, ssl=tls)
        except OSError:
            self._socket.close()
            self._forget()

    def review(self) -> None:
        """The client has shown itself to be one: if we wait for it now, its time starts anew."""
        self._stop_waiting()
        if not self._gone and (not self._requests or self.flow.write_paused):
            self._wait(SECONDS_FOR_CLIENT)

    @contextmanager
    def working(self) -> Iterator[None]:
        self._requests += 1
        self.review()
        try:
            yield
        finally:
            self._requests -= 1
            self.review()

    def drop(self) -> None:
        self._forget()
        if self.transport:
            self.transport.abort()
        # In the middle of a handshake there is no transport yet.
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self.review()

    def resume_writing(self) -> None:
        super().resume_writing()
        self.review()

    def _wait(self, seconds: float) -> None:
        self._crowd.waiting[self] = self.loop.call_later(seconds, self.drop)

    def _stop_waiting(self) -> None:
        if deadline := self._crowd.waiting.pop(self, None):
            deadline.cancel()

    def _forget(self) -> None:
        self._gone = True
        self._stop_waiting()
        self._crowd.members.discard(self)


class Crowd:
    """Accepts connections itself, since asyncio's server shows none until its handshake is over."""

    def __init__(self, config: Config) -> None:
        self.config, self.state = config, ServerState()
        self.members: set[Connection] = set()
        # With their deadlines. The one that has waited longest comes first.
        self.waiting: dict[Connection, asyncio.TimerHandle] = {}

    async def admit(self, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        """Runs until it is cancelled."""
        listener.setblocking(False)
        async with asyncio.TaskGroup() as openings:
            while True:
                try:
                    accepted, (address, *_) = await asyncio.get_running_loop().sock_accept(listener)
                except OSError:
                    # Most likely no descriptor is left.
                    self._make_room()
                    await asyncio.sleep(0.01)
                    continue
                if len(self.members) < MAX_CONNECTIONS or self._make_room():
                    openings.create_task(Connection(self, accepted, address).open(tls))
                else:
                    accepted.close()
                # Under a flood, accepting never waits.
                await asyncio.sleep(0)

    def _make_room(self) -> bool:
        """At the cost of the address with the most waiting connections, so that a flood displaces only itself."""
        counts = Counter(connection.address for connection in self.waiting)
        if idlest := max(self.waiting, key=lambda connection: counts[connection.address], default=None):
            idlest.drop()
        return bool(idlest)
