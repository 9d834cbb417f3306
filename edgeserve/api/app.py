"""The routes."""

import asyncio
import json
import time
from functools import cache, partial
from typing import Any

from fastapi import FastAPI, Request
from starlette.responses import JSONResponse, Response

from edgeserve.api import openapi
from edgeserve.api.anthropic.routes import ANTHROPIC, model_fields
from edgeserve.api.control import daemon as control
from edgeserve.api.control import pool, release
from edgeserve.api.dialect import Caller, Route
from edgeserve.api.errors import Failure, error_response
from edgeserve.api.gate.guards import Access, middleware
from edgeserve.api.openai.embeddings import EMBEDDINGS
from edgeserve.api.openai.routes import OPENAI
from edgeserve.api.responses.routes import RESPONSES
from edgeserve.api.responses.store import Store
from edgeserve.api.status import report as status
from edgeserve.api.status.events import Events, Feed
from edgeserve.api.status.metrics import Metrics
from edgeserve.api.wire import parse
from edgeserve.chat.records import Refusal
from edgeserve.daemon.front import Front
from edgeserve.engine.supervision.supervisor import EngineFailure
from edgeserve.models.library import LocalModel

DIALECTS = [OPENAI, RESPONSES, ANTHROPIC, EMBEDDINGS]
ROUTES = [route for dialect in DIALECTS for route in dialect.routes]


def create_app(front: Front, access: Access) -> FastAPI:
    app = FastAPI(
        openapi_url=None,
        middleware=middleware(access),
        exception_handlers={Refusal: _refused, EngineFailure: _refused, 404: _unknown_url, 405: _wrong_method},
    )
    started, metrics = int(time.time()), Metrics(front)

    def listing(model: LocalModel) -> dict[str, Any]:
        entry = {"id": model.name, "object": "model", "created": started, "owned_by": "edgeserve"}
        entry["kind"] = "embedding" if model.embeds else "chat"
        loaded = any(tenant.model.path == model.path for tenant in front.host.loaded())
        entry |= model_fields(model.name, started, front.context_tokens(model))
        return entry | {"context_length": front.context_tokens(model), "loaded": loaded}

    # Claude Code tries the root before its first request.
    @app.api_route("/", methods=["GET", "HEAD"])
    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return JSONResponse({"server": "edgeserve", "status": front.state}, 200 if front.state == "ready" else 503)

    @app.get("/edgeserve/status")
    async def daemon_status() -> Response:
        return JSONResponse(await status.report(front))

    @app.get("/metrics")
    async def scrape(http: Request) -> Response:
        return await metrics.respond(http.headers.get("accept", ""))

    feed = Feed(partial(status.brief_report, front))

    @app.get("/edgeserve/events")
    async def events() -> Response:
        return Events(feed)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [listing(model) for model in await front.offered()]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return JSONResponse(listing(await front.find(name)))

    @app.get("/openapi.json")
    async def description() -> Response:
        return Response(await asyncio.to_thread(_description), media_type="application/json")

    async def post(route: Route[Any], http: Request) -> Response:
        body = await asyncio.to_thread(parse, await http.body(), route.shape)
        return await route.handle(body, Caller(http, front))

    for route in ROUTES:
        app.add_route(route.path, partial(post, route), ["POST"])
    app.state.error_bodies = {route.path: dialect.error_body for dialect in DIALECTS for route in dialect.routes}
    app.state.responses = Store()
    app.include_router(control.routes(front))
    app.include_router(release.routes(front))
    app.include_router(pool.routes(front))
    return app


@cache
def _description() -> bytes:
    return json.dumps(openapi.document(ROUTES)).encode()


async def _refused(http: Request, error: Failure) -> Response:
    return error_response(error, http.scope)


async def _unknown_url(http: Request, _: object) -> Response:
    paths = ", ".join(route.path for route in ROUTES)
    return error_response(Refusal(f"Nothing is served at this path: POST to {paths}.", "unknown_url"), http.scope)


async def _wrong_method(http: Request, error: Any) -> Response:
    response = error_response(Refusal(f"This path takes {error.headers['Allow']}.", "method_not_allowed"), http.scope)
    response.headers.update(error.headers)
    return response
