"""What all dialects share on the wire: JSON bodies in, server-sent events out."""

import codecs
import secrets
from typing import Any, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from starlette.responses import JSONResponse

from edgeserve.api.limits import MAX_VALUES
from edgeserve.chat.records import Refusal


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
    if len(raw) > MAX_VALUES and sum(map(raw.count, b",[{")) > MAX_VALUES:
        message = f"The body has more than {MAX_VALUES:,} commas and opening brackets: send less at once."
        raise Refusal(message, "request_too_large")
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


def event(data: object, name: str = "") -> bytes:
    """One frame. It has no `id:`, after which the openai SDK would choke on a frame without data."""
    frame = b"data: %b\n\n" % _to_json(data)
    return b"event: %b\n%b" % (name.encode(), frame) if name else frame


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class Json(JSONResponse):
    def render(self, content: object) -> bytes:
        return _to_json(content)


def _to_json(content: object) -> bytes:
    """1e999 is read as infinity, for which JSON has no word."""
    return pydantic_core.to_json(content, inf_nan_mode="null")
