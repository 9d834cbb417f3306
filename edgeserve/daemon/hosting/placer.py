"""Plans each model when it arrives, and again whenever its engine must be started anew."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from edgeserve.daemon.hosting.account import Account
from edgeserve.daemon.hosting.embedding import EmbeddingTenant, survey_embedding
from edgeserve.daemon.hosting.gpu_account import GpuAccount
from edgeserve.daemon.hosting.gpu_engine import GpuEngine
from edgeserve.daemon.hosting.journal import Journal
from edgeserve.daemon.hosting.planning import Survey, survey
from edgeserve.daemon.hosting.tenant import ChatTenant, Tenant
from edgeserve.engine.gpu_records import GpuPlan
from edgeserve.engine.supervision.calls import EngineFailure
from edgeserve.engine.supervision.process import EngineProcess, Interrupted, Runner
from edgeserve.errors import UserError
from edgeserve.kv.peers.protocol import Sources
from edgeserve.models.library import LocalModel
from edgeserve.placement.memory.budget import LINGER_SECONDS
from edgeserve.placement.nodes import Node
from edgeserve.placement.profile import local_node, with_gpus
from edgeserve.placement.records import Plan, Wishes
from edgeserve.placement.shape.records import Shape
from edgeserve.placement.split import Split

_log = logging.getLogger(__name__)


class Team(Protocol):
    """What the pool adds. The daemon knows no more of it, so that `up` need not wait for its libraries."""

    def only_on_peers(self) -> list[LocalModel]: ...

    async def shape_of(self, model: LocalModel) -> Shape | None:
        """Of a model that is not here. None if no peer has it."""

    async def fetch(self, model: LocalModel) -> LocalModel:
        """Copies it from a peer, if it is one that only peers have."""

    async def gather(self) -> bool:
        """Waits for the peers after a start. False if none can be planned with."""

    def pardon(self) -> bool:
        """For when no plan is left: peers that have failed once get another try. False if there are none."""

    async def with_peers(self, alone: Survey) -> Survey: ...

    async def start(self, tenant: ChatTenant) -> Runner:
        """For a plan that uses peers. After `Interrupted`, the peer at fault is left out of plans for a while."""

    def nodes(self, measured: Node, model: LocalModel | None) -> list[Node]: ...

    def nodes_at_work(self, tenant: ChatTenant) -> tuple[str, ...]: ...

    def describe(self) -> dict[str, Any]: ...


class Placer:
    def __init__(
        self,
        wishes: Wishes,
        account: Account,
        gpus: GpuAccount,
        make_way: Callable[[], Awaitable[None]],
        unload: Callable[[Tenant], None],
    ) -> None:
        self.wishes, self._account, self.gpus, self._make_way, self._unload = wishes, account, gpus, make_way, unload
        self.journal = Journal()
        self.team: Team | None = None
        self.page_sources: Callable[[LocalModel], Sources | None] = lambda _: None
        # Of a chat model.
        self.last_survey: Survey | None = None
        # Two measurements at once would spoil each other.
        self._measuring = asyncio.Lock()
        self._measured: Node | None = None

    @property
    def memory_bytes(self) -> int:
        return self._account.plannable_bytes(self._account.bound_bytes)

    async def measured(self) -> Node:
        """This node, as it was found for the last model, or else for a usual one."""
        if not self._measured:
            async with self._measuring:
                if not self._measured:
                    await self.gpus.look(self.memory_bytes, renew=False)
                    self._measured = await asyncio.to_thread(local_node, None, self.memory_bytes, False)
        return with_gpus(self._measured, self.gpus.offered(rest_seconds=0))

    async def look_at_gpus(self) -> None:
        async with self._measuring:
            await self.gpus.look(self.memory_bytes, renew=False)

    async def make_way_on_gpus(self, tenant: ChatTenant, plan: GpuPlan) -> bool:
        """Models that rest give up their caches for that plan, or else they go. False if it still does not fit."""
        for other in self.gpus.holders():
            excess = self.gpus.excess_bytes(tenant, plan)
            if other is tenant or other.busy or not other.holds_gpus or not excess.keys() & other.gpu_plan.names:
                continue
            left = {share.name: share.needed_bytes - excess[share.name] for share in other.gpu_plan.shares}
            gpus = (replace(gpu, memory_bytes=left.get(gpu.name, 0)) for gpu in self.gpus.offered())
            survey = other.survey.with_gpus(gpus)
            if other.is_running and (smaller := survey.retuned(other.plan, self.memory_bytes)):
                with suppress(EngineFailure):
                    await other.retune(survey, smaller, f"{tenant.model.name} needs some of its GPU memory.")
            else:
                self._unload(other)
                while other in self._account.tenants:
                    await asyncio.sleep(0.02)
        return not self.gpus.excess_bytes(tenant, plan)

    def _wishes_for(self, named_by_up: bool) -> Wishes:
        """The layers in --split are those of one model, but `none` holds for all."""
        return self.wishes if named_by_up or self.wishes.split == Split() else replace(self.wishes, split=None)

    async def newcomer(self, model: LocalModel, named_by_up: bool, template: str | None) -> Tenant:
        shape = None
        if self.team and not model.is_here:
            shape = None if model.embeds else await self.team.shape_of(model)
            if not shape:
                await self.team.fetch(model)
        if model.embeds:
            found = await asyncio.to_thread(survey_embedding, model, self.wishes.threads)
            return EmbeddingTenant(found, self.memory_bytes)
        async with self._measuring:
            memory, wishes = self.memory_bytes, self._wishes_for(named_by_up)
            is_quiet = not (self._account.tenants or self._account.loans)
            alone = await asyncio.to_thread(survey, model, wishes, named_by_up, memory, is_quiet, shape)
            await self.gpus.look(memory, renew=is_quiet)
        self._measured = alone.node
        alone = replace(alone, node=with_gpus(alone.node, self.gpus.offered(rest_seconds=LINGER_SECONDS)))
        alone = await asyncio.to_thread(alone.with_affordable_drafts, memory)
        pooled = await self._with_peers(alone)
        plan = await asyncio.to_thread(lambda: pooled.without_long_wait(pooled.plan(memory), memory))
        self.last_survey = pooled
        return ChatTenant(alone, pooled, plan, template, self._start, lambda: self.page_sources(model), self.journal)

    async def _start(self, tenant: ChatTenant, reason: str | None) -> Runner:
        """Falls back from plan to plan, until one starts or none is left."""
        if tenant.ready and not reason:
            self.journal.note(f"The engine of {tenant.model.name} has died, and is started again.", is_trouble=True)
        # A GPU may have been taken since it was planned.
        is_stale = tenant.ready or bool(tenant.gpu_plan.shares)
        while True:
            if reason:
                tenant.note_replan(reason, is_trouble=not tenant.wanted)
                level = logging.INFO if tenant.wanted else logging.WARNING
                _log.log(level, "%s Planning %s again.", reason, tenant.model.name)
            try:
                if is_stale:
                    await self._replan(tenant)
                starting = self._run(tenant)
                return await (GpuEngine.start(starting, tenant) if tenant.holds_gpus else starting)
            except Interrupted as interruption:
                reason, is_stale = str(interruption), True
            except UserError as error:
                if not tenant.replans:
                    raise
                if not (self.team and self.team.pardon()):
                    raise UserError(f"{tenant.replans[-1].reason} {error}") from None
                reason, is_stale = None, True

    async def _replan(self, tenant: ChatTenant) -> None:
        tenant.holds_gpus = False
        try:
            if tenant.gpu_plan.shares and tenant.replans and not tenant.wanted:
                await self.look_at_gpus()
            pooled = await self._with_peers(tenant.alone)
            async with self.gpus.dealing:
                while not await self._deal(tenant, pooled):
                    pass
        finally:
            tenant.wanted = None
        await self._make_way()

    async def _deal(self, tenant: ChatTenant, pooled: Survey) -> bool:
        """Gives it a plan, with the GPUs' memory for that. False if a model that was to give way has become busy."""
        node = with_gpus(tenant.alone.node, self.gpus.offered(tenant, LINGER_SECONDS))
        survey = pooled.with_gpus_of(node)
        plan = await asyncio.to_thread(_choose, survey, self.memory_bytes, tenant.wanted, tenant.plan)
        tenant.alone, tenant.survey, tenant.plan = tenant.alone.with_gpus_of(node), survey, plan
        if fits := await self.make_way_on_gpus(tenant, tenant.gpu_plan):
            tenant.holds_gpus = bool(tenant.gpu_plan.shares)
        return fits

    async def _run(self, tenant: ChatTenant) -> Runner:
        if self.team and not tenant.plan.elsewhere:
            model = await self.team.fetch(tenant.alone.model)
            tenant.alone, tenant.survey = replace(tenant.alone, model=model), replace(tenant.survey, model=model)
        if self.team and not tenant.plan.is_local:
            return await self.team.start(tenant)
        return await EngineProcess.start(tenant.survey.engine_options(tenant.plan, tenant.limit))

    async def _with_peers(self, alone: Survey) -> Survey:
        return await self.team.with_peers(alone) if self.team else alone


def _choose(pooled: Survey, memory_bytes: int, wanted: Plan | None, before: Plan) -> Plan:
    """The plan that was decided on, or the last one if that still holds, or else the best that is left."""
    plans = [plan for plan in (wanted, before) if plan and (plan.elsewhere or pooled.node.has_model)]
    kept = (pooled.reassess(plan, memory_bytes) for plan in plans)
    return next(filter(None, kept), None) or pooled.without_long_wait(
        pooled.successor(before, memory_bytes), memory_bytes
    )
