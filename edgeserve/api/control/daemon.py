"""The routes that change the daemon. The guards let only its owner POST under /edgeserve/."""

import asyncio

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import JSONResponse, Response

from edgeserve.api.status.report import memory_report
from edgeserve.api.wire import Body, parse
from edgeserve.chat.records import Refusal
from edgeserve.daemon.bound import change_bound
from edgeserve.daemon.front import Front
from edgeserve.errors import UserError
from edgeserve.sizes import describe_bytes, memory_bound


# A misspelt field would otherwise lift the bound.
class MemoryBody(Body, extra="forbid"):
    bound_bytes: int | None = Field(None, ge=1, lt=2**63)
    # The same, as people write it.
    bound: str | None = Field(None, max_length=100)

    def wanted_bytes(self) -> int | None:
        if self.bound is None:
            return self.bound_bytes
        if self.bound_bytes:
            raise Refusal("Give either bound or bound_bytes.", param="bound")
        try:
            return memory_bound(self.bound)
        except ValueError as error:
            raise Refusal(f"{self.bound!r} is not valid as a bound: {error}.", param="bound") from None


class GpuMemoryBody(Body, extra="forbid"):
    bound_bytes: int | None = Field(None, ge=0, lt=2**63)


class ModelBody(Body, extra="forbid"):
    model: str = Field(min_length=1)


class CancelBody(Body, extra="forbid"):
    id: str


def routes(front: Front) -> APIRouter:
    router, host = APIRouter(), front.host

    @router.post("/edgeserve/memory")
    async def set_memory(http: Request) -> Response:
        bound_bytes = parse(await http.body(), MemoryBody).wanted_bytes()
        try:
            await change_bound(host, bound_bytes)
        except Refusal:
            raise
        except UserError as error:
            raise Refusal(f"The bound is set, but the model did not load again. {error}", "model_not_loaded") from None
        host.journal.note(f"The memory bound is now {describe_bytes(bound_bytes) if bound_bytes else 'auto'}.")
        return JSONResponse(memory_report(host))

    @router.post("/edgeserve/gpu-memory")
    async def set_gpu_memory(http: Request) -> Response:
        await front.gpus.change_bound(parse(await http.body(), GpuMemoryBody).bound_bytes)
        return JSONResponse(memory_report(host))

    @router.post("/edgeserve/model")
    async def switch_model(http: Request) -> Response:
        model = await front.switch_to(parse(await http.body(), ModelBody).model)
        return JSONResponse({"default_model": model.name})

    @router.post("/edgeserve/cancel")
    async def cancel_request(http: Request) -> Response:
        if not front.requests.cancel(parse(await http.body(), CancelBody).id):
            raise Refusal("No open request has that id: it may have ended.", "request_not_found", "id")
        return JSONResponse({})

    @router.post("/edgeserve/cache/clear")
    async def clear_cache(http: Request) -> Response:
        # Only here, since a daemon has no other use for the cipher's library.
        from edgeserve.kv import vault

        http.app.state.responses.clear()
        await asyncio.gather(*(tenant.engine.clear_pages() for tenant in host.chatting() if tenant.engine))
        try:
            await asyncio.to_thread(vault.clear)
        except UserError as error:
            raise Refusal(str(error)) from None
        return JSONResponse({})

    return router
