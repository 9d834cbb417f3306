"""Runs peers' requests on this node's models, under the same limits as its own."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from typing import Annotated, cast

from fastapi import APIRouter, Path, Request
from pydantic import ValidationError
from starlette.responses import Response, StreamingResponse
from starlette.types import Send

from edgeserve.chat.records import Refusal
from edgeserve.daemon.front import Front
from edgeserve.daemon.hosting.tenant import ChatTenant, Tenant
from edgeserve.daemon.team.terms import MAX_BYTES, Line, Order, Text, Trouble, are_tokens
from edgeserve.engine.reports import Activity
from edgeserve.engine.sliding import Window
from edgeserve.engine.supervision.calls import EngineFailure, EngineGone
from edgeserve.engine.supervision.supervisor import Engine
from edgeserve.errors import UserError
from edgeserve.models.library import LocalModel
from edgeserve.placement.shape.reading import read_shape
from edgeserve.pool.models.sharing import PoolModels
from edgeserve.pool.pool import body_of
from experts.store.files import ModelFiles

Digest = Annotated[str, Path(pattern=r"^[0-9a-f]{16,128}$")]
Lines = AsyncGenerator[Line, None]
MALFORMED = "The peer did not understand the request: install one version of edgeserve on both nodes."


class Guests:
    def __init__(self, front: Front, models: PoolModels) -> None:
        self._front, self._models = front, models
        # By digest. Such a model must not be sent on to a third node.
        self.open: Counter[str] = Counter()

    def routes(self) -> APIRouter:
        router = APIRouter(prefix="/serving/{digest}")
        for answer in (self.shape, self.load, self.tokenise, self.generate, self.report):
            router.post(f"/{answer.__name__}")(_endpoint(answer))
        return router

    async def shape(self, digest: str, _: bytes) -> Lines:
        yield Line(shape=await asyncio.to_thread(read_shape, (await self._find(digest)).path))

    async def load(self, digest: str, _: bytes) -> Lines:
        if not await self._models.find(digest):
            await self._models.copy(digest)
        async with self._engine(digest) as engine:
            yield Line(facts=replace(engine.facts, files=ModelFiles()))

    async def tokenise(self, digest: str, body: bytes) -> Lines:
        parts = Text.model_validate_json(body).parts
        async with self._engine(digest) as engine:
            if not are_tokens([part for part in parts if isinstance(part, int)], engine.facts):
                raise EngineFailure(MALFORMED)
            yield Line(tokens=await engine.tokenise(parts))

    async def generate(self, digest: str, body: bytes) -> Lines:
        order = Order.model_validate_json(body)
        async with self._engine(digest) as engine:
            if not order.suits(engine.facts):
                raise EngineFailure(MALFORMED)
            if order.max_tokens > Window(len(order.prompt), order.output.window).answer_room(engine.facts):
                yield Line(trouble=Trouble(kind="changed", message="Its context has become shorter."))
                return
            async with aclosing(engine.bursts(order.as_command())) as bursts:
                async for burst in bursts:
                    yield Line.model_construct(events=burst)

    async def report(self, digest: str, _: bytes) -> Lines:
        """It loads nothing."""
        tenant = self._loaded(digest)
        is_here = tenant and not tenant.plan.elsewhere
        yield Line(activity=await tenant.engine.activity() if tenant and tenant.engine and is_here else Activity())

    def _loaded(self, digest: str) -> ChatTenant | None:
        tenants = self._front.host.chatting()
        return next((tenant for tenant in tenants if self._models.known_digest(tenant.model) == digest), None)

    async def _find(self, digest: str) -> LocalModel:
        model = tenant.model if (tenant := self._loaded(digest)) else await self._models.find(digest)
        if not model or model.embeds:
            raise UserError("It no longer has the model.")
        return model

    @asynccontextmanager
    async def _engine(self, digest: str) -> AsyncIterator[Engine]:
        self.open[digest] += 1
        try:
            model = await self._find(digest)
            # Also before the wait for its load, which may itself be waiting for the node that asks.
            _check_runs_here(self._front.host.tenants.get(model.path))
            async with self._front.use(model) as tenant:
                _check_runs_here(tenant)
                tenant = cast(ChatTenant, tenant)
                assert tenant.engine
                yield tenant.engine
        finally:
            self.open -= Counter([digest])


def _check_runs_here(tenant: Tenant | None) -> None:
    """This is what rules out a circle."""
    if isinstance(tenant, ChatTenant) and tenant.plan.elsewhere:
        raise UserError(f"It has {tenant.plan.host} run this model.")


def _endpoint(answer: Callable[[str, bytes], Lines]) -> Callable[..., object]:
    async def post(digest: Digest, request: Request) -> Response:
        return _Answer(_encoded(answer(digest, await body_of(request, MAX_BYTES))))

    return post


class _Answer(StreamingResponse):
    async def stream_response(self, send: Send) -> None:
        """Starlette would leave the generator open when the peer hangs up, and with it the request."""
        async with aclosing(cast(AsyncGenerator[bytes, None], self.body_iterator)):
            await super().stream_response(send)


async def _encoded(lines: Lines) -> AsyncGenerator[bytes, None]:
    try:
        async with aclosing(lines):
            async for line in lines:
                yield line.encoded()
    except (UserError, EngineFailure, ValidationError) as error:
        yield Line(trouble=_trouble(error)).encoded()


def _trouble(error: Exception) -> Trouble:
    if isinstance(error, ValidationError):
        return Trouble(kind="unable", message=MALFORMED)
    if isinstance(error, Refusal) and error.code == "queue_full":
        return Trouble(kind="full", message=str(error))
    return Trouble(kind="unable" if isinstance(error, UserError | EngineGone) else "failed", message=str(error))
