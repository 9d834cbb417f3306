"""This node among its peers: all that the features of the pool build on."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx
from fastapi import APIRouter, HTTPException, Request

from edgeserve.net.address import DEFAULT_PORT, Address
from edgeserve.placement.nodes import Link
from edgeserve.pool.net import https, news
from edgeserve.pool.net.circle import Circle
from edgeserve.pool.net.dial import ask_for, connect
from edgeserve.pool.net.port import Port
from edgeserve.pool.net.reception import JOIN, Reception
from edgeserve.pool.records import Peer, Section, Sighting, Unreachable, Value, plain_name
from edgeserve.pool.trust.pairing import Pairing


def caller(request: Request) -> str:
    """The id of the member that sent a request to the pool's port. It may not count as alive here yet."""
    return str(request.state.member)


async def body_of(request: Request, most_bytes: int) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > most_bytes:
            raise HTTPException(413)
    return bytes(body)


class Pool:
    """Use it on the event loop that started it. Only `open_stream`, `peers` and `peer` are for any thread."""

    def __init__(
        self, folder: Path, name: str | None = None, port: int | None = None, given: Sequence[Address] = ()
    ) -> None:
        """`folder` holds the identity and the members. `given` are peers' addresses from the settings."""
        self.name = plain_name(name or socket.gethostname().partition(".")[0])
        self.circle = Circle(folder, self.name, given)
        around = self.circle.around
        self.membership, self.book, self._connections = around.membership, around.book, around.connections
        self.pairing = Pairing(self.name, around)
        self._reception = Reception(self.membership, self._connections, self.circle.called)
        self._reception.handlers = {news.STREAM: self.circle.feed.tell, JOIN: self.pairing.receive}
        # The last one comes first, since peers remember it.
        choices = [port] if port else [*filter(None, [self.book.last_port, port is None and DEFAULT_PORT]), 0]
        self._port = Port(choices, lambda: self.membership.server_context, self._reception.receive)
        self._report: dict[str, Any] = {}

    @property
    def id(self) -> str:
        """It changes if the node leaves its pool or turns out to be a copy, so do not keep it."""
        return self.membership.id

    @property
    def port(self) -> int:
        """The same on every address. 0 until the first `listen_on` with an address."""
        return self._port.number

    async def start(self) -> None:
        self._reception.loop = self.pairing.loop = asyncio.get_running_loop()
        self.circle.start()

    async def close(self) -> None:
        self._reception.closed = True
        await self._port.close()
        await self.circle.close()
        await self._reception.http.close()

    def peers(self) -> tuple[Peer, ...]:
        """Every other member, alive or away, by name."""
        return tuple(self.circle.peers.values())

    def peer(self, node: str) -> Peer | None:
        return self.circle.peers.get(node)

    async def changes(self) -> AsyncIterator[tuple[Peer, ...]]:
        """`peers()` at once, and again after each change of a peer or of this node's id or addresses.

        Changes that come while the reader is busy are merged: compare `Peer.visit` to see that one was away.
        """
        while True:
            change = self.circle.change
            yield self.peers()
            await change.wait()

    async def lost(self, peer: Peer) -> None:
        """Returns when this visit of the peer is over: it died, froze, was unplugged or was forgotten."""
        while self._lasts(peer):
            await self.circle.change.wait()

    def publish(self, section: Section[Value], value: Value) -> None:
        """Peers get it at once, if it differs from the last. So round what jitters. All sections: 1 MB at most."""
        self._report = self._report | {section.name: section.as_json(value)}
        self.circle.feed.update(report=self._report)

    def client(self, node: str) -> httpx.AsyncClient:
        """For paths such as "/models". The pool closes it. It has no read timeout: a request to a peer that is
        away, or is lost meanwhile, raises an `httpx.TransportError`."""
        return self.circle.watches[node].client if node in self.circle.watches else https.client(lambda: None)

    def add_routes(self, router: APIRouter) -> None:
        """Only members reach them. See `caller`. A route reads a body with `body_of`."""
        self._reception.http.app.include_router(router)

    def open_stream(self, node: str, name: str) -> ssl.SSLSocket:
        """Blocks, so call it in a thread. Raises `Unreachable`. The caller closes the socket.

        It is blocking, with TCP_NODELAY. If the peer is lost, reads give b"" or an OSError, so frame what is sent.
        OpenSSL allows one thread at a time on it; `net.relay.relay` carries both directions in one.
        Never call its `shutdown`, which turns TLS off: `net.wire.cut` ends it from any thread.
        """
        if not (peer := self.peer(node)) or not peer.address:
            raise Unreachable(https.AWAY)
        try:
            connection, _ = connect(peer.address, self.membership.context_for(node))
            self._connections.add(node, connection)
            ask_for(connection, name, self.port)
        except OSError as error:
            raise Unreachable(f"{peer.name}: {error}") from None
        if not self._lasts(peer):
            connection.close()
            raise Unreachable(https.AWAY)
        connection.settimeout(None)
        return connection

    def serve_stream(self, name: str, handler: Callable[[str, ssl.SSLSocket], None]) -> None:
        """`handler(member's id, socket)` runs in a thread of its own. The socket is closed when it returns, and an
        OSError or a ValueError (as pydantic's) ends it quietly."""
        self._reception.handlers[name] = handler

    # For discovery.

    async def listen_on(self, hosts: Iterable[str]) -> tuple[str, ...]:
        """Replaces the IP addresses that it listens on, and returns those that it could bind. While all are
        loopback, it dials only loopback. It also tries every absent peer again, so call it after a sleep.

        A UserError if the user has chosen a port that is taken.
        """
        self.book.listening(await self._port.listen_on(hosts))
        self.circle.try_again()
        return tuple(address.host for address in self.book.own)

    def sighted(self, sighting: Sighting) -> None:
        """Replaces the last one of that id. Pass on those with this node's own id too, from other addresses: the
        pool checks whether that is a clone, and if so one of the two takes a new id."""
        self.book.sight(sighting)
        self.circle.try_again(sighting.id)

    def unsighted(self, node: str) -> None:
        self.book.sightings.pop(node, None)

    def set_link(self, node: str, link: Link) -> None:
        """For the peer's present visit."""
        if (watch := self.circle.watches.get(node)) and watch.peer.alive:
            watch.peer = replace(watch.peer, link=link)
            self.circle.review()

    def _lasts(self, peer: Peer) -> bool:
        now = self.peer(peer.id)
        return now is not None and now.alive and now.visit == peer.visit
