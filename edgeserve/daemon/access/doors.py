"""The sockets that the daemon listens on."""

import errno
import http.client
import json
import os
import socket
import ssl
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import TYPE_CHECKING

from edgeserve.errors import UserError
from edgeserve.net.address import is_loopback

if TYPE_CHECKING:
    from edgeserve.settings import Settings

LOOPBACK, EVERY_ADDRESS = "127.0.0.1", ("0.0.0.0", "::")


@dataclass(frozen=True)
class Door:
    listener: socket.socket
    tls: ssl.SSLContext | None = None

    def url(self, host: str) -> str:
        place = f"[{host}]" if ":" in host else host
        return f"{'https' if self.tls else 'http'}://{place}:{self.listener.getsockname()[1]}"


def open_doors(settings: "Settings", held: ExitStack) -> tuple[list[Door], str]:
    """The one that was asked for comes first. With them, a URL of plain HTTP on loopback, for our own commands."""
    host, tls = settings.host, None
    if settings.uses_tls:
        # Only here, since the library takes a while to import.
        from edgeserve.daemon.access.tls import server_context

        tls = server_context(settings)
    asked = Door(held.enter_context(_listen(host, settings.port)), tls)
    if not tls and (is_loopback(host) or host in EVERY_ADDRESS):
        return [asked], asked.url(host if is_loopback(host) else LOOPBACK)
    # The certificate may be for another name, or out of date, and the address may leave the machine.
    side = Door(held.enter_context(_listen(LOOPBACK, 0)))
    return [asked, side], side.url(LOOPBACK)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        # Not looked up: whether a key is needed has been decided by this name.
        address = (LOOPBACK if host == "localhost" else host, port)
        return socket.create_server(address, family=family, backlog=2048, dualstack_ipv6=host == "::")
    except (ValueError, TypeError):
        raise UserError(f"Cannot listen on {host}, which this machine does not support: change --host.") from None
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such name"
            raise UserError(f"Cannot listen on {host} port {port} ({reason}): change --host or --port.") from None
    if _is_edgeserve(LOOPBACK if host in EVERY_ADDRESS else host, port):
        raise UserError(
            f"edgeserve is already running on port {port}, from another EDGESERVE_HOME: "
            "stop that one, or choose another --port."
        )
    raise UserError(f"Port {port} is taken by another program: stop it, or choose another --port.")


def _is_edgeserve(host: str, port: int) -> bool:
    try:
        with closing(http.client.HTTPConnection(host, port, timeout=2)) as connection:
            connection.request("GET", "/health")
            return json.loads(connection.getresponse().read(1000))["server"] == "edgeserve"
    except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError):
        return False
