"""Connecting to another node."""

import asyncio
import socket
import ssl
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Annotated

from pydantic import BaseModel, Field

from edgeserve.net.mutual_tls import certificate_of
from edgeserve.pool.net.threads import in_thread
from edgeserve.pool.net.wire import read_record, send_record
from edgeserve.pool.records import Address, Unreachable
from edgeserve.pool.trust.identity import id_of

SECONDS_TO_CONNECT, SECONDS_OF_HEAD_START = 4.0, 0.25
# Anyone can announce ever new addresses, and those that have failed are tried again only in the next dial.
MOST_IN_ONE_DIAL = 16


class Refused(Unreachable):
    """It answers, but does not accept our certificate."""


class Opening(BaseModel):
    """The first record on a raw stream."""

    name: str
    # Where the caller listens, or 0.
    port: Annotated[int, Field(ge=0, lt=2**16)]


class Opened(BaseModel):
    served: bool


def connect(address: Address, context: ssl.SSLContext) -> tuple[ssl.SSLSocket, str]:
    """Blocks. With the id of whoever has answered."""
    try:
        with socket.create_connection(address, SECONDS_TO_CONNECT) as plain:
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            connection = context.wrap_socket(plain)
        return connection, id_of(certificate_of(connection))
    except ValueError:
        raise Unreachable("what answers there is not that node") from None


def ask_for(connection: ssl.SSLSocket, name: str, own_port: int) -> None:
    """Blocks until the stream is open. Closes the connection if it is not."""
    try:
        send_record(connection, Opening(name=name, port=own_port))
        if read_record(connection, Opened).served:
            return
        problem = Unreachable(f"it does not serve {name}")
    except (TimeoutError, ValueError):
        problem = Unreachable("it does not answer")
    except OSError:
        # In TLS 1.3, a client has finished its handshake before the server looks at its certificate.
        problem = Refused("it does not accept this node")
    connection.close()
    raise problem


async def first_to_answer(
    addresses: Sequence[Address],
    node: str,
    context: Callable[[], ssl.SSLContext],
    latest: Callable[[], Sequence[Address]] = tuple,
) -> tuple[ssl.SSLSocket, Address]:
    """Each address gets a head start on the next, so that a dead one costs little. `latest` may add more meanwhile."""

    def attempt(address: Address) -> tuple[ssl.SSLSocket, Address] | None:
        with suppress(OSError):
            connection, answered = connect(address, context())
            if answered == node:
                return connection, address
            connection.close()
        return None

    untried, known = list(addresses), set(addresses)
    running: set[asyncio.Future[tuple[ssl.SSLSocket, Address] | None]] = set()
    try:
        while untried or running:
            if untried:
                running.add(in_thread(attempt, untried.pop(0)))
            done, _ = await asyncio.wait(running, timeout=SECONDS_OF_HEAD_START, return_when=asyncio.FIRST_COMPLETED)
            for finished in done:
                running.remove(finished)
                if found := finished.result():
                    return found
            untried += [address for address in latest() if address not in known and len(known) < MOST_IN_ONE_DIAL]
            known.update(untried)
    finally:
        for late in running:
            late.add_done_callback(_close_loser)
    raise Unreachable("it does not answer")


def _close_loser(attempt: asyncio.Future[tuple[ssl.SSLSocket, Address] | None]) -> None:
    if found := attempt.result():
        found[0].close()
