"""How a dialect plugs in: `app.py` lists its `Dialect`, and its routes hand a `Writer` to `Caller.answer`.

A body is parsed and translated in a thread. That takes about 40 ms a megabyte, for which every stream would wait.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from typing import Any, Generic

from starlette.requests import Request
from starlette.responses import Response

from edgeserve.api import limits
from edgeserve.api.answers import Streamed, Whole, Writer, started
from edgeserve.api.errors import ErrorBody, openai_error
from edgeserve.api.gate.connections import Connection
from edgeserve.api.gate.owner import api_keys, owner_of
from edgeserve.api.wire import SomeBody
from edgeserve.chat.records import ChatRequest, Meter
from edgeserve.daemon.front import Front

Translate = Callable[[], ChatRequest | list[ChatRequest]]


@dataclass(frozen=True)
class Caller:
    """What a route can do for the client that has called it. Refusals are raised, and need no catching."""

    http: Request
    front: Front

    async def owner(self) -> bytes:
        """Asking the system who has connected takes over 10 ms, and a connection's user never changes."""
        connection: Connection = self.http.state.connection
        keys = api_keys(self.http.headers)
        if not connection.last_owner or connection.last_owner[0] != keys:
            connection.last_owner = keys, await asyncio.to_thread(owner_of, self.http)
        return connection.last_owner[1]

    def track(self, model_name: str) -> AbstractAsyncContextManager[Meter]:
        return self.front.requests.track(model_name, self.http.scope["path"])

    async def answer(
        self, model_name: str, translate: Translate, writer_for: Callable[[str], Writer], stream: bool
    ) -> Response:
        """`writer_for` gets the model's real name. The answers to all the requests are numbered in order."""
        requests = await asyncio.to_thread(_checked, translate, await self.owner())
        model = await self.front.resolve(model_name)
        answers = started(self.track(model.name), self.front.chat(model), requests)
        writer = writer_for(model.name)
        return Streamed(answers, writer) if stream else Whole(answers, writer)

    async def count(self, model_name: str, translate: Translate) -> int:
        """The prompt's tokens."""
        [request] = await asyncio.to_thread(_checked, translate, await self.owner())
        async with self.front.chat(await self.front.resolve(model_name)) as chat:
            return await chat.count(request)


def _checked(translate: Translate, owner: bytes) -> list[ChatRequest]:
    requests = translated if isinstance(translated := translate(), list) else [translated]
    for request in requests:
        limits.check(request)
    return [replace(request, owner=owner) for request in requests]


@dataclass(frozen=True)
class Route(Generic[SomeBody]):
    """A POST. `shape` both parses its body and describes it in /openapi.json."""

    path: str
    shape: type[SomeBody]
    handle: Callable[[SomeBody, Caller], Awaitable[Response]]


@dataclass(frozen=True)
class Dialect:
    routes: Sequence[Route[Any]]
    # For every error at or under its routes' paths, also those of the guards.
    error_body: ErrorBody = openai_error
