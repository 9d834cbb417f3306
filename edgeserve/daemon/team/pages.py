"""Joins a daemon's engines to its pool, as holders of pages and as takers."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import partial

from edgeserve.daemon.hosting.host import Host
from edgeserve.engine.messages import KeepSources
from edgeserve.kv.peers.protocol import Credentials, Source, Sources
from edgeserve.kv.vault import Vault
from edgeserve.models.digests import shards_of
from edgeserve.models.library import LocalModel
from edgeserve.pool.models.sharing import PoolModels
from edgeserve.pool.pages import Copy, Holder
from edgeserve.pool.pool import Pool
from edgeserve.pool.records import Peer
from experts.store.files import ModelFiles, StoreFault


@asynccontextmanager
async def sharing_pages(pool: Pool, host: Host, models: PoolModels) -> AsyncIterator[None]:
    def sources_for(model: LocalModel) -> Sources | None:
        digest = models.known_digest(model) if any(peer.alive for peer in pool.peers()) else None
        return sources(pool, digest, models.holders(digest)) if digest else None

    vault = await asyncio.to_thread(_open_vault) if host.placer.wishes.cache_bytes else None
    pool.add_routes(Holder(partial(_locate, host, models), vault).router)
    host.placer.page_sources = sources_for
    following = asyncio.create_task(_follow(pool, host))
    try:
        yield
    finally:
        host.placer.page_sources = lambda _: None
        following.cancel()
        await asyncio.wait([following])


def sources(pool: Pool, model_digest: str, holders: Iterable[Peer]) -> Sources | None:
    own, members = pool.membership.roster.own, pool.membership.roster.members
    peers = tuple(
        Source(peer.id, (address.host, address.port), members[peer.id].certificate, link.bytes_per_s, link.round_trip_s)
        for peer in holders
        if (address := peer.address) and (link := peer.link) and peer.same_engine
    )
    credentials = Credentials(own.key_as_pem(), own.certificate)
    return Sources(model_digest, peers, credentials, str(pool.membership.folder)) if peers else None


async def _locate(host: Host, models: PoolModels, digest: str) -> Copy | None:
    for tenant in host.chatting():
        if (
            (engine := tenant.engine)
            and engine.pid
            and not engine.fault
            and models.known_digest(tenant.model) == digest
        ):
            return Copy(engine.facts.files, engine)
    try:
        return Copy(ModelFiles.stamped(shards_of(model.path)), None) if (model := await models.find(digest)) else None
    except StoreFault:
        return None


async def _follow(pool: Pool, host: Host) -> None:
    """The engines make their own connections, so the pool cannot cut them."""
    alive: frozenset[str] = frozenset()
    async for peers in pool.changes():
        before, alive = alive, frozenset(peer.id for peer in peers if peer.alive)
        for tenant in host.chatting() if before - alive else []:
            if tenant.engine:
                tenant.engine.tell_here(KeepSources(alive))


def _open_vault() -> Vault | None:
    try:
        return Vault()
    except OSError as error:
        logging.warning("Pages on disk are not offered to peers: %s", error)
        return None
