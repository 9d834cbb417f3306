"""The routes that change the daemon. They are for its owner alone."""

import asyncio
import secrets

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import JSONResponse, Response

from edgeserve.api.owner import api_key
from edgeserve.api.status import memory_report
from edgeserve.api.wire import Body, parse
from edgeserve.chat.records import Refusal
from edgeserve.daemon.bound import change_bound
from edgeserve.daemon.host import Host
from edgeserve.errors import UserError


# A misspelt field would otherwise lift the bound.
class MemoryBody(Body, extra="forbid"):
    bound_bytes: int | None = Field(None, ge=1, lt=2**63)


def routes(host: Host, token: str) -> APIRouter:
    router = APIRouter()

    @router.post("/edgeserve/memory")
    async def set_memory(http: Request) -> Response:
        _authorise(http, token)
        try:
            await change_bound(host, parse(await http.body(), MemoryBody).bound_bytes)
        except Refusal:
            raise
        except UserError as error:
            raise Refusal(f"The bound is set, but the model did not load again. {error}", "model_not_loaded") from None
        return JSONResponse(memory_report(host.account))

    @router.post("/edgeserve/cache/clear")
    async def clear_cache(http: Request) -> Response:
        # Only here, since a daemon has no other use for the cipher's library.
        from edgeserve.kv import vault

        _authorise(http, token)
        await asyncio.gather(*(tenant.engine.clear_pages() for tenant in host.loaded() if tenant.engine))
        try:
            await asyncio.to_thread(vault.clear)
        except UserError as error:
            raise Refusal(str(error)) from None
        return JSONResponse({})

    return router


def _authorise(http: Request, token: str) -> None:
    if not secrets.compare_digest(api_key(http.headers), token.encode()):
        raise Refusal(
            "This needs the token in daemon.token, in the server's home: send it as `Authorization: Bearer TOKEN`.",
            "invalid_token",
        )
