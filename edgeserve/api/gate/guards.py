"""What every request passes first, before its body is read. Plain ASGI, so nothing here runs for each token."""

import re
import secrets
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from edgeserve.api.errors import error_response
from edgeserve.api.gate.intake import WhileConnected
from edgeserve.api.gate.owner import api_keys
from edgeserve.chat.records import Refusal
from edgeserve.daemon.access.token import read_secret
from edgeserve.errors import UserError
from edgeserve.net.address import is_loopback

READING = ("GET", "HEAD")


@dataclass(frozen=True)
class Access:
    origins: Collection[str]
    token: str
    # Read for each request, so that a renewed key counts at once. None where no key is needed.
    key_file: Path | None = None


def middleware(access: Access) -> list[Middleware]:
    """A browser asks for permission without the key, and shows a page a 401 only if that has CORS headers."""
    return [
        Middleware(_Guard, partial(_check_page, access)),
        Middleware(CORSMiddleware, access.origins, ["GET", "POST"], ["*"], allow_private_network=True),
        Middleware(_Guard, partial(_check_secret, access)),
        Middleware(WhileConnected),
    ]


class _Guard:
    def __init__(self, app: ASGIApp, check: Callable[[Scope, Headers], Refusal | None]) -> None:
        self._app, self._check = app, check

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._check(scope, Headers(scope=scope))
        await (error_response(refusal, scope) if refusal else self._app)(scope, receive, send)


def _check_page(access: Access, _: Scope, headers: Headers) -> Refusal | None:
    """Any web page can send requests here, directly or under a host name that it points here. It has no key, though."""
    host = headers.get("host", "")
    match = re.fullmatch(r"(?:\[([0-9a-f:]+)\]|([^:]+))(?::[0-9]+)?", host.lower())
    if not (access.key_file or (match and is_loopback(match[1] or match[2]))):
        return Refusal(
            f"The host {host[:100]!r} is not allowed without an API key: use localhost, "
            "or start edgeserve with --api-key or another --host.",
            "host_not_allowed",
        )
    origin = headers.get("origin")
    if origin is not None and origin not in access.origins:
        return Refusal(
            f"The origin {origin[:100]!r} is not allowed: name the page's origin in `edgeserve up --allow-origin`.",
            "origin_not_allowed",
        )
    return None


def _check_secret(access: Access, scope: Scope, headers: Headers) -> Refusal | None:
    if _shows(headers, access.token):
        return None
    reading = scope["method"] in READING
    if scope["path"].startswith("/edgeserve/") and not reading:
        return Refusal(
            "This needs the token in daemon.token, in the server's home: send it as `Authorization: Bearer TOKEN`.",
            "invalid_token",
        )
    has_body = headers.get("content-length", "0") != "0" or "transfer-encoding" in headers
    if not access.key_file or (scope["path"] == "/health" and reading and not has_body):
        return None
    with suppress(UserError):
        if _shows(headers, read_secret(access.key_file)):
            return None
    return Refusal(
        "The API key is missing or wrong: send the one that `edgeserve key` shows on the server, "
        "as `Authorization: Bearer KEY` or `x-api-key: KEY`.",
        "invalid_api_key",
    )


def _shows(headers: Headers, secret: str) -> bool:
    return any(secrets.compare_digest(key, secret.encode()) for key in api_keys(headers))
