"""What all dialects share on the wire: JSON bodies in, server-sent events out."""

import asyncio
import codecs
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, aclosing
from typing import Any, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from edgeserve.chat.records import Refusal
from edgeserve.chat.service import Chat


class Body(BaseModel):
    """A part of a request. Null means unset, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> dict[str, Any]:
        if not isinstance(fields, dict):
            raise ValueError("it should be a JSON object")
        return {name: value for name, value in fields.items() if value is not None}


SomeBody = TypeVar("SomeBody", bound=Body)


def parse(raw: bytes, shape: type[SomeBody]) -> SomeBody:
    try:
        # Unlike the standard library's parser, this one refuses lone surrogates and bounds the nesting.
        document = pydantic_core.from_json(raw.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise Refusal(f"The body is not valid JSON: {error}.", "invalid_json") from None
    try:
        return shape.model_validate(document)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"])[1:]
        reason = problem["msg"].removeprefix("Value error, ")
        raise Refusal(f"{param or 'The body'}: {reason}.", param=param or None) from None


def event(data: object) -> bytes:
    return b"data: %b\n\n" % pydantic_core.to_json(data)


class EventStream(Response):
    """Unlike Starlette's own stream, it closes its source at once when it is cancelled."""

    media_type = "text/event-stream"

    def __init__(self, events: AsyncGenerator[bytes, None]) -> None:
        self._events = events
        self.status_code = 200
        self.background = None
        self.init_headers({"cache-control": "no-cache"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        async with aclosing(self._events) as events:
            async for data in events:
                await send({"type": "http.response.body", "body": data, "more_body": True})
                # Events come in bursts, and neither call waits then. A client that has left must be noticed.
                await asyncio.sleep(0)
        await send({"type": "http.response.body"})


class Holding(Response):
    """Holds a model from before the answer is made until it has been sent, or the client has left."""

    def __init__(self, model: AbstractAsyncContextManager[Chat], answer: Callable[[Chat], Awaitable[Response]]) -> None:
        self._model, self._answer = model, answer
        self.background = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._model as chat:
            response = await self._answer(chat)
            await response(scope, receive, send)
