"""Whose a request is. Owners share no cached prompt, since a hit would tell one what another has sent.

An owner is the same on every node of a pool: the users who run the daemons are one, and no other two users are.
"""

import ipaddress
import os
import secrets
import socket
import sys
from contextlib import suppress
from functools import cache
from hashlib import blake2b
from pathlib import Path

from starlette.datastructures import Headers
from starlette.requests import Request

_Endpoint = tuple[str, int]
_OURS, _UNKNOWN = b"ours", b"unknown"


def api_keys(headers: Headers) -> list[bytes]:
    """As OpenAI's clients send one, and as Anthropic's do, which may send both. None is empty."""
    scheme, _, rest = headers.get("authorization", "").partition(" ")
    keys = rest if scheme.lower() == "bearer" else scheme + rest, headers.get("x-api-key", "")
    return [key.strip().encode() for key in keys if key.strip()]


def owner_of(request: Request) -> bytes:
    """Its API key and, since most clients send a placeholder, the local user who has connected."""
    return b" ".join([_user_at(request.scope["client"], request.scope["server"]), *api_keys(request.headers)])


def _user_at(client: _Endpoint | None, server: _Endpoint) -> bytes:
    """Only Linux tells. A client that has already left has no address."""
    if not client:
        return _UNKNOWN
    if sys.platform != "linux":
        return _OURS if ipaddress.ip_address(client[0].removeprefix("::ffff:")).is_loopback else _UNKNOWN
    for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        with suppress(OSError), Path("/proc/net", table).open("rb") as rows:
            ends = [_spelt(client, family), _spelt(server, family)]
            for row in map(bytes.split, rows):
                # A socket that has been closed is listed as root's, with no inode.
                if row[1:3] == ends and row[9] != b"0":
                    return _OURS if int(row[7]) == os.geteuid() else b"%b@%b" % (row[7], _this_machine())
    return _UNKNOWN


@cache
def _this_machine() -> bytes:
    """Neither alone would do: machines share names, and homes are copied."""
    from edgeserve.kv.vault import own_secret

    try:
        secret = own_secret()
    except OSError:
        secret = secrets.token_bytes(32)
    return blake2b(b"owner " + socket.gethostname().encode(), digest_size=16, key=secret).hexdigest().encode()


def _spelt(endpoint: _Endpoint, family: socket.AddressFamily) -> bytes:
    # A socket that listens on :: sees IPv4 clients under this prefix.
    host, port = endpoint[0].removeprefix("::ffff:"), endpoint[1]
    mapped = family == socket.AF_INET6 and ipaddress.ip_address(host).version == 4
    packed = socket.inet_pton(family, f"::ffff:{host}" if mapped else host)
    words = (int.from_bytes(packed[start : start + 4], sys.byteorder) for start in range(0, len(packed), 4))
    return b"%b:%04X" % (b"".join(b"%08X" % word for word in words), port)
