"""The pool as the daemon's placer sees it: peers to plan with, and engines that use them."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from edgeserve.daemon.bound import AMPLE_CONTEXT_TOKENS
from edgeserve.daemon.front import Front
from edgeserve.daemon.hosting.planning import Survey
from edgeserve.daemon.hosting.tenant import ChatTenant
from edgeserve.daemon.team import outlook
from edgeserve.daemon.team.forward import Forwarder, Served
from edgeserve.daemon.team.guests import Guests
from edgeserve.daemon.team.offers import OFFER, Offer, is_in_use
from edgeserve.daemon.team.outlook import Asker
from edgeserve.daemon.team.setbacks import Setbacks
from edgeserve.daemon.team.split import SplitEngine
from edgeserve.engine.supervision.process import Interrupted, Runner
from edgeserve.errors import UserError
from edgeserve.models.digests import shards_of
from edgeserve.models.library import LocalModel
from edgeserve.placement.nodes import Node
from edgeserve.placement.records import Plan
from edgeserve.placement.shape.records import Shape
from edgeserve.pool.commands import overview
from edgeserve.pool.compute.borrower import OUT_OF_TOUCH
from edgeserve.pool.models.sharing import PoolModels
from edgeserve.pool.pool import Pool
from edgeserve.pool.records import Peer, own_versions
from experts.store.files import ModelFiles, StoreFault

# For members to be found after a start, and for those that are found to measure themselves and their links.
SECONDS_TO_APPEAR, SECONDS_TO_MEASURE, CHECK_EVERY_SECONDS = 6.0, 90.0, 0.1


class PoolTeam:
    def __init__(self, pool: Pool, models: PoolModels, front: Front) -> None:
        self.pool, self.models, self.guests = pool, models, Guests(front, models)
        self._host, self._setbacks = front.host, Setbacks()

    def only_on_peers(self) -> list[LocalModel]:
        return self.models.only_on_peers(self._host.tenants)

    def offers(self) -> list[tuple[Peer, Offer]]:
        """Of the peers that a plan may count on."""
        found = ((peer, OFFER.of(peer)) for peer in self.pool.peers() if not self._setbacks.reason(peer))
        return [(peer, offer) for peer, offer in found if offer]

    def pardon(self) -> bool:
        return self._setbacks.pardon(peer for peer in self.pool.peers() if peer.alive)

    async def gather(self) -> bool:
        await _until(lambda: all(peer.alive for peer in self.pool.peers()), SECONDS_TO_APPEAR)
        await _until(lambda: not any(map(self._is_measuring, self.pool.peers())), SECONDS_TO_MEASURE)
        return bool(self.offers())

    async def shape_of(self, model: LocalModel) -> Shape | None:
        if digest := self.models.known_digest(model):
            for peer in self.models.holders(digest):
                with suppress(Interrupted):
                    return await Served(self.pool, self._setbacks, peer, digest).shape()
        return None

    async def fetch(self, model: LocalModel) -> LocalModel:
        digest = None if model.is_here else self.models.known_digest(model)
        return await self.models.copy(digest) if digest else model

    async def with_peers(self, alone: Survey, may_copy: bool = False) -> Survey:
        is_here, digest = alone.model.is_here, self.models.known_digest(alone.model)
        if digest and not is_here:
            # Else a peer that has just come back would be asked for the whole file.
            await _until(lambda: not self._all_holders_are_measuring(digest), SECONDS_TO_MEASURE)
        least_context = await self._least_context(alone) if is_here and self.offers() else 0
        offers, tenant = self.offers(), self._host.tenants.get(alone.model.path)
        asker = self._asker(digest, may_copy, tenant if isinstance(tenant, ChatTenant) else None)
        asker = replace(asker, least_context=least_context)
        is_host = bool(self.guests.open[digest or ""]) or outlook.is_host_for_peers(asker, offers)
        hosts = set() if is_host else outlook.hosts_using_this_node(asker, offers)
        return replace(
            alone,
            node=self._named(replace(alone.node, has_model=is_here, free_disk_bytes=None if may_copy else 0)),
            wishes=replace(alone.wishes, may_forward=not is_host),
            peers=outlook.nodes_of(asker, offers),
            lent_bytes=sum(loan.size_bytes for loan in self._host.account.loans if loan.borrower in hosts),
        )

    def nodes(self, measured: Node, model: LocalModel | None) -> list[Node]:
        """For `edgeserve plan`, whose model may be nowhere yet."""
        asker = self._asker(self.models.known_digest(model) if model else None, True, None)
        return [self._named(measured), *outlook.nodes_of(asker, self.offers())]

    async def prepare(self, survey: Survey, plan: Plan) -> None:
        """What can be done for the next plan while the present engine goes on."""
        if plan.elsewhere:
            await (await self._served(survey, plan)).load()
        else:
            await self.fetch(survey.model)

    async def start(self, tenant: ChatTenant) -> Runner:
        survey, plan = tenant.survey, tenant.plan
        if not plan.elsewhere:
            peers = {name: self._peer(name) for name in plan.nodes[1:]}
            options = survey.engine_options(plan, tenant.limit)
            return await SplitEngine.start(self.pool, self._setbacks, options, plan.shares, peers)
        try:
            # A change of the file here then ends the model, as it would if it ran here.
            files = ModelFiles.stamped(shards_of(survey.model.path) if survey.node.has_model else [])
        except StoreFault as fault:
            raise UserError(str(fault)) from None
        served = await self._served(survey, plan)
        facts = await served.load()
        context = min(facts.context_tokens, plan.context_tokens)
        if not survey.context_may_shrink and context < (survey.wishes.context or 0):
            raise served.fault(f"{plan.host} has room for only {context:,} tokens of context.")
        tenant.plan = replace(plan, context_tokens=context)
        return Forwarder(served, replace(facts, context_tokens=context, files=files))

    def nodes_at_work(self, tenant: ChatTenant) -> tuple[str, ...]:
        """A peer that runs the engine chooses its workers itself."""
        digest = self.models.known_digest(tenant.alone.model)
        names = {peer.id: peer.name for peer in self.pool.peers()} | {self.pool.id: self.pool.name}
        for peer, offer in self.offers():
            same = outlook.same_model(digest, offer)
            if tenant.plan.elsewhere and peer.name == tenant.plan.host and same and same.nodes[0] == peer.id:
                return tuple(names[node] for node in same.nodes if node in names)
        return tenant.plan.nodes if tenant.plan.elsewhere else (self.pool.name, *tenant.plan.nodes[1:])

    def describe(self) -> dict[str, Any]:
        """For the status, which is not for the owner alone: so without ids and addresses."""
        peers = []
        for peer, entry in zip(self.pool.peers(), overview(self.pool)["peers"], strict=True):
            offer, loans = OFFER.of(peer), self._host.account.loans
            peers.append(
                {key: entry[key] for key in ("name", "alive", "same_engine", "link")}
                | {
                    "memory_bytes": offer.node.cpu.memory_bytes if offer else None,
                    "lent_bytes": sum(loan.size_bytes for loan in loans if loan.borrower == peer.id),
                    "left_out": self._setbacks.reason(peer) if peer.alive else None,
                }
            )
        return {"name": self.pool.name, "peers": peers}

    def _is_measuring(self, peer: Peer) -> bool:
        return peer.alive and peer.same_engine and not (peer.link and OFFER.name in peer.report)

    def _all_holders_are_measuring(self, digest: str) -> bool:
        holders = self.models.holders(digest)
        return bool(holders) and all(map(self._is_measuring, holders))

    def _named(self, node: Node) -> Node:
        links = (replace(peer.link, to=peer.name) for peer in self.pool.peers() if peer.link)
        return replace(node, name=self.pool.name, engine=own_versions().engine, links=(*node.links, *links))

    def _asker(self, digest: str | None, may_copy: bool, tenant: ChatTenant | None) -> Asker:
        for_others = Counter[str]()
        for other in self._host.chatting():
            for share in () if other is tenant or other.plan.elsewhere else other.plan.shares:
                for_others[share.node] += share.needed_bytes
        holders = frozenset(peer.id for peer in self.models.holders(digest)) if digest else frozenset()
        in_use, wishes = tenant is None or is_in_use(tenant), self._host.placer.wishes
        settings = bool(wishes.cache_bytes), wishes.kv_codec, wishes.sparse
        return Asker(self.pool.id, digest, in_use, 0, wishes.kv_type, may_copy, holders, for_others, *settings)

    async def _least_context(self, alone: Survey) -> int:
        """What the user has asked for, or else what this node would give by itself."""
        if alone.wishes.context:
            return alone.wishes.context
        with suppress(UserError):
            plan = await asyncio.to_thread(alone.plan, self._host.placer.memory_bytes)
            return min(AMPLE_CONTEXT_TOKENS, plan.context_tokens)
        return 0

    def _peer(self, name: str) -> Peer:
        if peer := next((peer for peer in self.pool.peers() if peer.name == name and peer.alive), None):
            return peer
        raise Interrupted(OUT_OF_TOUCH.format(name))

    async def _served(self, survey: Survey, plan: Plan) -> Served:
        digest = await self.models.digest(survey.model)
        return Served(self.pool, self._setbacks, self._peer(plan.host), digest)


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(CHECK_EVERY_SECONDS)
