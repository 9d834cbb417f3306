"""Joins a daemon to its pool: it offers what it can do, runs peers' requests, and plans with them."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from edgeserve.daemon.front import Front
from edgeserve.daemon.hosting.host import Host
from edgeserve.daemon.hosting.tenant import ChatTenant
from edgeserve.daemon.team.offers import OFFER, offer_of
from edgeserve.daemon.team.steering import SECONDS_AFTER_FAILURE, SECONDS_BETWEEN_LOOKS, Steering
from edgeserve.daemon.team.team import PoolTeam
from edgeserve.errors import UserError
from edgeserve.pool.models.sharing import PoolModels
from edgeserve.pool.pool import Pool

# The end of every request is a change.
SECONDS_BETWEEN_OFFERS = 0.2


@asynccontextmanager
async def serving(pool: Pool, models: PoolModels, front: Front) -> AsyncIterator[None]:
    host = front.host
    team = host.placer.team = PoolTeam(pool, models, front)
    pool.add_routes(team.guests.routes())
    tasks = [host.spawn(work) for work in (_pass_on_changes(pool, host), _offer(team, host), _steer(team, host))]
    try:
        yield
    finally:
        host.placer.team = None
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def _pass_on_changes(pool: Pool, host: Host) -> None:
    """So that there is one thing to wait for."""
    async for _ in pool.changes():
        host.announce()


async def _offer(team: PoolTeam, host: Host) -> None:
    """With no peer it sleeps. It measures this node only after a link, since the two would spoil each other."""
    pool, offer = team.pool, None
    while True:
        if not any(peer.link for peer in pool.peers()):
            await host.changed(None)
            continue
        try:
            measured = await host.placer.measured()
        except UserError as error:
            logging.warning("This node offers its peers nothing, since it could not be measured. %s", error)
            await asyncio.sleep(SECONDS_AFTER_FAILURE)
            continue
        offer = offer_of(host, pool, measured, team.models.known_digest, offer)
        pool.publish(OFFER, offer)
        await host.changed(SECONDS_BETWEEN_LOOKS)
        await asyncio.sleep(SECONDS_BETWEEN_OFFERS)


async def _steer(team: PoolTeam, host: Host) -> None:
    """One task for each model, since a move may have to wait for a copy."""
    tasks: dict[ChatTenant, asyncio.Task[None]] = {}
    try:
        while True:
            tenants = set(host.chatting() if team.pool.peers() else [])
            for tenant in tasks.keys() - tenants:
                tasks.pop(tenant).cancel()
            for tenant in tenants - tasks.keys():
                tasks[tenant] = host.spawn(Steering(team, host, tenant).run())
            await host.changed(None)
    finally:
        for task in tasks.values():
            task.cancel()
