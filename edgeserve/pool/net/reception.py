"""Decides what a caller gets, once its handshake is over. It runs in that connection's thread."""

import asyncio
import ssl
from collections.abc import Callable
from functools import partial

from edgeserve.net.mutual_tls import HTTP, certificate_of
from edgeserve.pool.net import https, news
from edgeserve.pool.net.connections import Connections
from edgeserve.pool.net.dial import Opened, Opening
from edgeserve.pool.net.threads import post
from edgeserve.pool.net.wire import read_record, send_record
from edgeserve.pool.records import Address
from edgeserve.pool.trust.identity import id_of
from edgeserve.pool.trust.membership import Membership

Handler = Callable[[str, ssl.SSLSocket], None]
JOIN = "join"
# Those with an invitation can each show another key, so they share one allowance of connections.
INVITED = "invited"


class Reception:
    loop: asyncio.AbstractEventLoop

    def __init__(
        self, membership: Membership, connections: Connections, on_listener: Callable[[str, Address], None]
    ) -> None:
        self.http = https.Server()
        self.handlers: dict[str, Handler] = {}
        self.closed = False
        self._membership, self._connections, self._on_listener = membership, connections, on_listener

    def receive(self, connection: ssl.SSLSocket) -> None:
        certificate = certificate_of(connection)
        node, invited = id_of(certificate), self._membership.invitation_of(certificate)
        if connection.selected_alpn_protocol() == HTTP:
            if not invited and self._let_in(node, connection, HTTP):
                self.http.serve(self.loop, node, connection, partial(self._connections.add, node))
            return
        self._connections.add(INVITED if invited else node, connection)
        opening = read_record(connection, Opening)
        if not (opening.name == JOIN if invited else self._let_in(node, connection, opening.name)):
            return
        handler = self.handlers.get(opening.name)
        send_record(connection, Opened(served=handler is not None))
        if opening.name == news.STREAM and opening.port:
            post(self.loop, self._on_listener, node, Address(connection.getpeername()[0], opening.port))
        if handler:
            connection.settimeout(None)
            handler(node, connection)

    def _let_in(self, node: str, connection: ssl.SSLSocket, name: str) -> bool:
        """TLS has checked too, but perhaps before the node was forgotten."""
        self._connections.add(node, connection, name)
        is_clone = node == self._membership.id and name == news.STREAM
        return not self.closed and name != JOIN and (is_clone or node in self._membership.roster.members)
