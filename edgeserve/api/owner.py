"""Whose a request is. Owners share no cached prompt, since a hit would tell one what another has sent."""

import ipaddress
import socket
import sys
from contextlib import suppress
from pathlib import Path

from starlette.datastructures import Headers
from starlette.requests import Request

_Endpoint = tuple[str, int]


def api_key(headers: Headers) -> bytes:
    """As OpenAI's clients send it, or as Anthropic's do. Empty if there is none."""
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return (key if scheme.lower() == "bearer" else scheme + key or headers.get("x-api-key", "")).strip().encode()


def owner_of(request: Request) -> bytes:
    """Its API key and, since most clients send a placeholder, the local user who has connected."""
    return b"%b %b" % (_user_at(request.scope["client"], request.scope["server"]), api_key(request.headers))


def _user_at(client: _Endpoint, server: _Endpoint) -> bytes:
    """Only Linux tells."""
    for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        with suppress(OSError), Path("/proc/net", table).open("rb") as rows:
            ends = [_spelt(client, family), _spelt(server, family)]
            for row in map(bytes.split, rows):
                # A socket that has been closed is listed as root's, with no inode.
                if row[1:3] == ends and row[9] != b"0":
                    return row[7]
    return b"unknown"


def _spelt(endpoint: _Endpoint, family: socket.AddressFamily) -> bytes:
    host, port = endpoint[:2]
    mapped = family == socket.AF_INET6 and ipaddress.ip_address(host).version == 4
    packed = socket.inet_pton(family, f"::ffff:{host}" if mapped else host)
    words = (int.from_bytes(packed[start : start + 4], sys.byteorder) for start in range(0, len(packed), 4))
    return b"%b:%04X" % (b"".join(b"%08X" % word for word in words), port)
