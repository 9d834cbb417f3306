"""What `edgeserve rm` asks first. A deleted file would end the model's streams, and hold its disk space while open."""

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import JSONResponse, Response

from edgeserve.api.wire import Body, parse
from edgeserve.chat.records import Refusal
from edgeserve.daemon.front import Front
from edgeserve.models.library import LocalModel


class ReleaseBody(Body, extra="forbid"):
    # As file: URLs, since a path need not be valid Unicode. They are only compared.
    files: list[str] = Field(max_length=1000)


def routes(front: Front) -> APIRouter:
    router, host = APIRouter(), front.host

    @router.post("/edgeserve/release")
    async def release(http: Request) -> Response:
        files = parse(await http.body(), ReleaseBody).files

        def is_named(model: LocalModel) -> bool:
            return model.path.resolve().as_uri() in files

        if host.default and is_named(host.default):
            raise Refusal(
                f"The server was started with {host.default.name}: run `edgeserve down` first.", "model_in_use"
            )
        tenants = [tenant for tenant in host.tenants.values() if is_named(tenant.model)]
        if busy := [tenant.model.name for tenant in tenants if tenant.busy]:
            raise Refusal(f"{busy[0]} has open requests: try again when they have ended.", "model_in_use")
        for model in filter(is_named, front.known()):
            front.forget(model)
        for tenant in tenants:
            host.unload(tenant)
        while any(tenant in host.account.tenants for tenant in tenants):
            await host.changed(None)
        return JSONResponse({})

    return router
