"""The routes of `invite`, `join`, `peers` and `forget`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict
from typing import TYPE_CHECKING

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import JSONResponse, Response

from edgeserve.api.wire import Body, parse
from edgeserve.chat.records import Refusal
from edgeserve.daemon.front import Front
from edgeserve.errors import UserError
from edgeserve.home import unwritable
from edgeserve.models import library
from edgeserve.net.address import read_address
from edgeserve.pool import commands

if TYPE_CHECKING:
    from edgeserve.pool.pool import Pool


class InviteBody(Body, extra="forbid"):
    seconds: float = Field(ge=1, le=commands.MAX_INVITATION_SECONDS)


class JoinBody(Body, extra="forbid"):
    code: str = Field(max_length=10000)
    address: str | None = None
    merge: bool = False


class ForgetBody(Body, extra="forbid"):
    name: str


class NodesBody(Body, extra="forbid"):
    model: str


def routes(front: Front) -> APIRouter:
    router, pooling = APIRouter(prefix="/edgeserve/pool"), front.pooling

    @asynccontextmanager
    async def running() -> AsyncIterator["Pool"]:
        if not (pool := await pooling.started()):
            raise Refusal(pooling.problem)
        try:
            yield pool
        except UserError as error:
            raise Refusal(str(error)) from None
        except OSError as error:
            raise Refusal(str(unwritable(error))) from None

    # A POST, so that it is for the owner alone.
    @router.post("/peers")
    async def peers() -> Response:
        async with running() as pool:
            return JSONResponse(commands.overview(pool))

    @router.post("/invite")
    async def invite(http: Request) -> Response:
        body = parse(await http.body(), InviteBody)
        async with running() as pool:
            return JSONResponse(commands.invite(pool, body.seconds))

    @router.post("/join")
    async def join(http: Request) -> Response:
        body = parse(await http.body(), JoinBody)
        try:
            address = None if body.address is None else read_address(body.address)
        except ValueError as error:
            raise Refusal(f"That is not valid for --address: {error}.") from None
        async with running() as pool:
            return JSONResponse(await commands.join(pool, body.code, address, body.merge))

    @router.post("/forget")
    async def forget(http: Request) -> Response:
        body = parse(await http.body(), ForgetBody)
        async with running() as pool:
            return JSONResponse(commands.forget(pool, body.name))

    @router.post("/leave")
    async def leave() -> Response:
        async with running() as pool:
            return JSONResponse(await commands.leave(pool))

    @router.post("/nodes")
    async def nodes(http: Request) -> Response:
        """For `plan`: this node and its peers, as they could serve that model."""
        spec, placer, model = parse(await http.body(), NodesBody).model, front.host.placer, None
        if not ((pool := await pooling.started()) and any(peer.alive for peer in pool.peers()) and placer.team):
            return JSONResponse({"nodes": []})
        with suppress(UserError):
            model = await asyncio.to_thread(library.find, spec)
        with suppress(UserError):
            model = model or await front.resolve(spec)
        async with running():
            return JSONResponse({"nodes": list(map(asdict, placer.team.nodes(await placer.measured(), model)))})

    return router
