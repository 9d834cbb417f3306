"""Errors in OpenAI's shape."""

from typing import Any

from starlette.responses import JSONResponse

from edgeserve.chat.records import Refusal
from edgeserve.engine.supervisor import EngineFailure

# Every other refusal is a 400.
STATUS_OF_CODE = {
    "invalid_token": 401,
    "host_not_allowed": 403,
    "origin_not_allowed": 403,
    "model_not_found": 404,
    "unknown_url": 404,
    "method_not_allowed": 405,
    "memory_too_small": 409,
    "request_too_large": 413,
    "queue_full": 429,
    "model_not_loaded": 503,
    "engine_failure": 503,
}
HEADERS_OF_STATUS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "5"}}


def describe(error: Refusal | EngineFailure) -> tuple[int, dict[str, Any]]:
    code, param = (error.code, error.param) if isinstance(error, Refusal) else ("engine_failure", None)
    status = STATUS_OF_CODE.get(code, 400)
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return status, {"error": {"message": str(error), "type": kind, "param": param, "code": code}}


def error_response(error: Refusal | EngineFailure) -> JSONResponse:
    status, body = describe(error)
    return JSONResponse(body, status, HEADERS_OF_STATUS.get(status))
