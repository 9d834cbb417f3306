"""The daemon's life: get the model, load it, serve, and leave nothing behind."""

import asyncio
import importlib
import logging
import signal
import sys
from asyncio.subprocess import DEVNULL
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING

from edgeserve import collector, progress
from edgeserve.daemon.access.claim import key_file
from edgeserve.daemon.access.doors import Door
from edgeserve.daemon.access.token import read_token
from edgeserve.daemon.directory import NO_MODEL
from edgeserve.daemon.front import Front
from edgeserve.daemon.hosting.host import Host
from edgeserve.daemon.hosting.processes import end_process, kill_children
from edgeserve.daemon.hosting.tenant import ChatTenant
from edgeserve.daemon.steward import look_after
from edgeserve.engine.child import COMMAND
from edgeserve.errors import UserError
from edgeserve.home import home
from edgeserve.install.installed import build_problems
from edgeserve.models import library, specs
from edgeserve.net.address import is_loopback
from edgeserve.placement.records import Plan
from edgeserve.settings import Settings
from edgeserve.up.default_model import remember
from edgeserve.up.log import date_messages, keep_logs_short, start_logging
from edgeserve.up.signals import on_stop_signals
from edgeserve.up.unused import unused_options

if TYPE_CHECKING:
    from edgeserve.api.server import HttpServer
    from edgeserve.pool.pool import Pool

SECONDS_TO_END_FETCH = 3
SECONDS_TO_PLAN = 0.15
DescribeReady = Callable[[library.LocalModel | None, Plan | None], str]


class AlreadyReported(Exception):
    """A child process has failed, and has told the user why."""


def serve(settings: Settings, doors: Sequence[Door], describe_ready: DescribeReady) -> None:
    """Returns after a signal to stop."""
    start_logging()
    if not is_loopback(settings.host):
        logging.warning("Other machines can reach this server. They need its API key, which `edgeserve key` shows.")
        if not settings.uses_tls:
            logging.warning("Without --tls, the key and all prompts cross the network unencrypted.")
    for problem in build_problems(pooled=settings.interfaces != ("none",), wants_gpus=settings.gpus != ()):
        logging.warning(problem)
    try:
        asyncio.run(_live(settings, doors, describe_ready))
    except AlreadyReported:
        raise SystemExit(1) from None


async def _live(settings: Settings, doors: Sequence[Door], describe_ready: DescribeReady) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    on_stop_signals(lambda *_: loop.call_soon_threadsafe(stop.set))
    host = Host(settings.wishes, settings.memory, settings.gpu_memory)
    host.spawn(look_after(host, settings.unload_after))
    host.spawn(keep_logs_short(host))
    front = Front(host, expecting=bool(settings.model or settings.embedding_model))
    host.spawn(front.gpus.run())
    if settings.interfaces != ("none",):
        front.pooling.begin(partial(_run_pool, front, settings))
    loading = asyncio.create_task(_load(front, settings))
    opening = asyncio.create_task(_open(front, settings, doors))
    stopping = asyncio.create_task(stop.wait())
    try:
        await asyncio.wait([loading, stopping], return_when=asyncio.FIRST_COMPLETED)
        if not stop.is_set():
            model = await loading
            for sentence in unused_options(settings, has_chat_model=bool(host.default)):
                logging.warning(sentence)
                host.journal.note(sentence)
            await opening
            collector.settle()
            tenant = host.tenants.get(model.path) if model else None
            # In one write, which `up --detach` passes on.
            sys.stdout.write(describe_ready(model, tenant.plan if isinstance(tenant, ChatTenant) else None))
            sys.stdout.flush()
            date_messages()
            front.pooling.hurry()
            await stopping
    finally:
        on_stop_signals(signal.SIG_IGN)
        loading.cancel()
        await asyncio.gather(loading, return_exceptions=True)
        # The engines first: that ends each open stream in an error event, which can still be delivered.
        await host.close()
        await (await opening).stop()
        await front.pooling.close()
        await _end_measurements()


@asynccontextmanager
async def _run_pool(front: Front, settings: Settings) -> AsyncIterator["Pool"]:
    features = await asyncio.to_thread(importlib.import_module, "edgeserve.daemon.team.features")
    async with features.run_pool(front, settings) as pool:
        yield pool


async def _end_measurements() -> None:
    """A thread that waits for a measurement cannot be cancelled, but it returns once the measuring process is gone."""
    threads = asyncio.create_task(asyncio.get_running_loop().shutdown_default_executor())
    while not (await asyncio.wait([threads], timeout=0.05))[0]:
        kill_children()


async def _open(front: Front, settings: Settings, doors: Sequence[Door]) -> "HttpServer":
    def build() -> "HttpServer":
        from edgeserve.api.gate.guards import Access
        from edgeserve.api.server import HttpServer

        key = key_file(settings)
        return HttpServer(front, Access(settings.allow_origin, read_token(), home() / key if key else None))

    # Importing the web framework takes about as long as loading a model, so the two overlap. Planning goes first,
    # since the engine waits for it and the import would slow it down.
    if settings.model:
        await front.host.changed(SECONDS_TO_PLAN)
    server = await asyncio.to_thread(build)
    server.start(doors)
    return server


async def _load(front: Front, settings: Settings) -> library.LocalModel | None:
    template = settings.read_template()
    if spec := settings.embedding_model:
        front.default_embedding = await _obtain(front, spec)
        if not front.default_embedding.embeds:
            raise UserError(f"{spec} is not an embedding model: give --embedding-model one, in GGUF form.")
    if settings.model is None:
        logging.warning(NO_MODEL)
        front.state = "ready"
        return None
    model = await _obtain(front, settings.model)
    if model.embeds and settings.embedding_model and model != front.default_embedding:
        raise UserError(f"{model.name} is an embedding model, too: leave out --embedding-model, or name a chat model.")
    with progress.step(f"Loading {model.name}", may_compile=True):
        await front.start(model, template)
    if not model.embeds:
        remember(model.spec)
    return model


async def _obtain(front: Front, spec: str) -> library.LocalModel:
    try:
        found = library.find(spec)
    except specs.UnknownName:
        if not ((pool := await front.pooling.started()) and pool.peers()):
            raise
        found = None
    return found or await _fetch(spec)


async def _fetch(spec: str) -> library.LocalModel:
    """In a process of its own, which can be stopped at any moment and takes a conversion's memory with it."""
    command = (*COMMAND, "edgeserve", "pull", "--", spec)
    child = await asyncio.create_subprocess_exec(*command, stdin=DEVNULL, stdout=DEVNULL, start_new_session=True)
    try:
        status = await child.wait()
    except asyncio.CancelledError:
        await asyncio.to_thread(end_process, child.pid, SECONDS_TO_END_FETCH)
        await child.wait()
        raise
    if status == 1:
        raise AlreadyReported
    if status == 0 and (model := library.find(spec)):
        return model
    raise UserError(f"Fetching {spec} ended early (exit status {status}): run the same command again to resume.")
