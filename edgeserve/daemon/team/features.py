"""A daemon's pool, with everything that runs on it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from edgeserve.daemon.front import Front
from edgeserve.daemon.loans import lend
from edgeserve.daemon.team.pages import sharing_pages
from edgeserve.daemon.team.service import serving
from edgeserve.home import home
from edgeserve.pool.compute.lender import lending
from edgeserve.pool.discovery.service import discovering
from edgeserve.pool.links.service import measuring
from edgeserve.pool.models.sharing import sharing
from edgeserve.pool.pool import Pool
from edgeserve.settings import Settings


@asynccontextmanager
async def run_pool(front: Front, settings: Settings) -> AsyncIterator[Pool]:
    pool = await asyncio.to_thread(Pool, home() / "pool", settings.name, settings.pool_port, settings.peers)
    async with AsyncExitStack() as running:
        await pool.start()
        running.push_async_callback(pool.close)
        await running.enter_async_context(measuring(pool, lambda: front.state != "ready" or front.host.is_busy()))
        await running.enter_async_context(lending(pool, partial(lend, front.host)))
        models = await running.enter_async_context(sharing(pool, front.known, front.host.is_busy))
        await running.enter_async_context(sharing_pages(pool, front.host, models))
        await running.enter_async_context(serving(pool, models, front))
        # Listening comes last, so that no peer finds a route or a stream missing.
        await running.enter_async_context(discovering(pool, settings.interfaces))
        yield pool
