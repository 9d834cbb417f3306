"""The status and the body of an error."""

from collections.abc import Callable
from typing import Any

from starlette.responses import JSONResponse
from starlette.types import Scope

from edgeserve.chat.records import Refusal
from edgeserve.engine.supervision.supervisor import EngineFailure

# Every other refusal is a 400.
STATUS_OF_CODE = {
    "invalid_api_key": 401,
    "invalid_token": 401,
    "host_not_allowed": 403,
    "origin_not_allowed": 403,
    "model_not_found": 404,
    "request_not_found": 404,
    "unknown_url": 404,
    "method_not_allowed": 405,
    "memory_too_small": 409,
    "model_in_use": 409,
    "request_too_large": 413,
    "queue_full": 429,
    "model_not_loaded": 503,
    "engine_failure": 503,
}
HEADERS_OF_STATUS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "5"}}

Failure = Refusal | EngineFailure
ErrorBody = Callable[[Failure], dict[str, Any]]


def code_of(error: Failure) -> str:
    return error.code if isinstance(error, Refusal) else "engine_failure"


def status_of(error: Failure) -> int:
    return STATUS_OF_CODE.get(code_of(error), 400)


def unsupported(what: str, param: str) -> Refusal:
    return Refusal(f"edgeserve does not support {what}: leave out {param}.", "unsupported_parameter", param)


def openai_error(error: Failure) -> dict[str, Any]:
    kind = "server_error" if status_of(error) >= 500 else "invalid_request_error"
    param = error.param if isinstance(error, Refusal) else None
    return {"error": {"message": str(error), "type": kind, "param": param, "code": code_of(error)}}


def error_response(error: Failure, scope: Scope) -> JSONResponse:
    """In the shape of the dialect whose path was asked for, or else in OpenAI's."""
    bodies: dict[str, ErrorBody] = scope["app"].state.error_bodies
    body = next((body for path, body in bodies.items() if scope["path"].startswith(path)), openai_error)
    status = status_of(error)
    return JSONResponse(body(error), status, HEADERS_OF_STATUS.get(status))
