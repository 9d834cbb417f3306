"""Moves a loaded model to a better plan as nodes, links and free memory change. A loss does not wait for this."""

import asyncio
import logging
import time
from dataclasses import replace

from edgeserve.daemon.hosting.host import Host
from edgeserve.daemon.hosting.planning import Survey, takes_long
from edgeserve.daemon.hosting.tenant import ChatTenant
from edgeserve.daemon.team.offers import steady
from edgeserve.daemon.team.team import PoolTeam
from edgeserve.engine.supervision.calls import EngineFailure
from edgeserve.engine.supervision.process import Interrupted
from edgeserve.errors import UserError
from edgeserve.placement.records import Plan
from edgeserve.placement.replan import Patience, should_replan

# Nothing tells when memory is freed, or when a peer's setback is over.
SECONDS_BETWEEN_LOOKS = 2.0
# A move makes open streams pause, so it waits this long for a gap between requests.
SECONDS_FOR_GAP = 60.0
# One that takes long waits until the model has rested for as long as it will take, or for this long.
SECONDS_OF_REST = 600.0
SECONDS_AFTER_FAILURE = 60.0


class Steering:
    def __init__(self, team: PoolTeam, host: Host, tenant: ChatTenant) -> None:
        self._team, self._host, self._tenant = team, host, tenant
        self._patience = Patience()
        self._memory_bytes: int | None = None
        # A search takes up to half a second, so it is not repeated for the same facts.
        self._facts: tuple[Survey, int, Plan] | None = None
        self._found: tuple[Plan | None, Plan | None] = None, None
        self._prepared: tuple[str, ...] | None = None

    async def run(self) -> None:
        while True:
            pause = SECONDS_BETWEEN_LOOKS
            if not self._tenant.busy and self._team.models.is_replaced(self._tenant.alone.model):
                self._host.unload(self._tenant)
                return
            try:
                if self._tenant.is_running and (self._team.offers() or not self._tenant.plan.is_local):
                    pause = min(pause, await self._review())
            except Interrupted as interruption:
                logging.warning("%s", interruption)
            except (UserError, EngineFailure) as error:
                logging.warning("%s stays where it is. %s", self._tenant.model.name, error)
                await asyncio.sleep(SECONDS_AFTER_FAILURE)
            await self._host.changed(pause)

    async def _review(self) -> float:
        """Returns the seconds until it is due again."""
        tenant = self._tenant
        if tenant.plan.is_local and any(offer.loaded for _, offer in self._team.offers()):
            # What a peer has loaded may be this very model.
            await self._team.models.digest(tenant.alone.model)
        # Nobody's disk is filled for a model that nobody has asked for.
        survey = await self._team.with_peers(tenant.alone, may_copy=tenant.was_asked or bool(tenant.alone.wishes.split))
        memory = self._memory_bytes = steady(self._memory_bytes, self._host.placer.memory_bytes)
        if not tenant.is_running:
            return SECONDS_BETWEEN_LOOKS
        if (facts := (survey, memory, tenant.plan)) != self._facts:
            self._found, self._facts = await asyncio.to_thread(_compare, *facts), facts
            return 0
        old, new = self._found
        if new and new.elsewhere and tenant.plan.elsewhere and new.host == tenant.plan.host:
            # How that peer runs it is its own affair.
            new = None
        if not new:
            self._patience = replace(self._patience, due_at=None)
            return SECONDS_BETWEEN_LOOKS
        return await self._decide(survey, old, new)

    async def _decide(self, survey: Survey, old: Plan | None, new: Plan) -> float:
        now, due_at = time.monotonic(), self._patience.due_at
        is_due, patience = should_replan(old, new, self._patience, now)
        if not is_due:
            self._patience, self._prepared = patience, None
            return SECONDS_BETWEEN_LOOKS if patience.due_at is None else patience.due_at - now
        if old and takes_long(new) and (self._tenant.unused_seconds or 0) < min(new.sending_seconds, SECONDS_OF_REST):
            return SECONDS_BETWEEN_LOOKS
        if old and self._prepared != new.nodes:
            await self._team.prepare(survey, new)
            self._prepared = new.nodes
            return 0
        if not (old and self._tenant.busy and due_at and now < due_at + SECONDS_FOR_GAP):
            self._patience, self._prepared = patience, None
            self._tenant.move(new, _reason(old, new))
        return SECONDS_BETWEEN_LOOKS


def _compare(survey: Survey, memory_bytes: int, running: Plan) -> tuple[Plan | None, Plan | None]:
    """The plan in force as it fares now, and the best one. That is None if it would shorten the context."""
    old = survey.reassess(running, memory_bytes)
    try:
        new = survey.successor(running, memory_bytes)
    except UserError:
        return old, None
    return old, new if new.context_tokens >= running.context_tokens else None


def _reason(old: Plan | None, new: Plan) -> str:
    if old is None:
        return "A peer could no longer do its part."
    if new.forced:
        return "The peers that --split names have changed."
    gain = old.request_seconds / new.request_seconds
    return f"A plan on {' and '.join(new.nodes)} was predicted to be {gain:.2f} times as fast."
