"""How commands talk to a server. The standard library's client starts fastest and costs least for each token."""

import json
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.error import HTTPError

from edgeserve.daemon.access.claim import Running, find_daemon
from edgeserve.daemon.access.token import read_token
from edgeserve.errors import UserError

SECONDS_FOR_GET = 30
# Prompts are not for a proxy that the environment names.
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def running_daemon() -> Running:
    if running := find_daemon():
        return running
    raise UserError("edgeserve is not running: start it with `edgeserve up`.")


def daemon_url() -> str:
    return running_daemon().url


def get_json(url: str, key: str | None = None) -> Any:
    with _open(url, None, SECONDS_FOR_GET, key) as response:
        return json.load(response)


def post_as_owner(path: str, body: dict[str, Any], timeout: float | None = None) -> Any:
    """To the running daemon. It may wait for a model to load."""
    with _open(daemon_url() + path, json.dumps(body).encode(), timeout, read_token(), ours=True) as response:
        return json.load(response)


def stream_chat(base_url: str, body: dict[str, Any], key: str | None = None) -> Iterator[dict[str, Any]]:
    """The chunks of a streamed chat completion. An error event, or a stream that is cut short, raises."""
    data = json.dumps(body | {"stream": True}).encode()
    with _open(f"{base_url}/v1/chat/completions", data, None, key) as response:
        for line in response:
            if not line.startswith(b"data:"):
                continue
            if (payload := line[5:].strip()) == b"[DONE]":
                return
            chunk = json.loads(payload)
            if "error" in chunk:
                raise UserError(_message(payload))
            yield chunk
    raise UserError(f"{base_url} stopped in the middle of its answer: check that it is still running.")


@contextmanager
def _open(
    url: str, data: bytes | None, timeout: float | None, token: str | None = None, ours: bool = False
) -> Iterator[HTTPResponse]:
    try:
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        if token:
            request.add_unredirected_header("Authorization", f"Bearer {token}")
        with _opener.open(request, timeout=timeout) as response:
            yield response
    except HTTPError as error:
        raise UserError(_message(error.read()) + ("" if ours else f" (HTTP {error.code} from {url})")) from None
    except (OSError, HTTPException, ValueError) as error:
        reason = getattr(error, "reason", error)
        raise UserError(f"No usable answer from {url} ({reason}): check that the server is running there.") from None


def _message(body: bytes) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return "The server refused the request: check that it is OpenAI-compatible and ready."
