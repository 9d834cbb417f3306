"""Keeps the models' use of the GPUs within what other programs and --gpu-memory leave, and lets it grow back."""

import asyncio
import logging
import math
import time
from contextlib import suppress
from dataclasses import dataclass

from edgeserve.chat.records import Refusal
from edgeserve.daemon.hosting.host import Host
from edgeserve.daemon.hosting.planning import Survey
from edgeserve.daemon.hosting.tenant import ChatTenant
from edgeserve.engine.supervision.calls import EngineFailure
from edgeserve.errors import UserError
from edgeserve.placement.memory.budget import Claim, needed_bytes
from edgeserve.placement.memory.gpus import Restraint, may_change, worthwhile
from edgeserve.placement.nodes import Gpu
from edgeserve.placement.records import Plan

SECONDS_BETWEEN_LOOKS, SECONDS_TO_LOAD, SECONDS_AFTER_FAULT = 1.0, 300.0, 60.0
# A GPU that no engine uses is looked at by a new process, so ever more rarely.
LEAST_SECONDS_TO_SEARCH, MOST_SECONDS_TO_SEARCH = 5.0, 120.0
# A model that is in use grows at the cost of one that has rested this long.
SECONDS_OF_REST = 60.0
# Plans are not made again for smaller changes of the RAM.
RAM_GRAIN_BYTES = 256 << 20


@dataclass
class _Course:
    """What is kept for one model from one look to the next."""

    facts: object = None
    is_needed: bool = False
    change: Plan | None = None
    restraint: Restraint = Restraint()


class GpuSteward:
    def __init__(self, host: Host) -> None:
        self._host, self._account = host, host.placer.gpus
        self._courses: dict[ChatTenant, _Course] = {}
        self._searched_at, self._search_seconds = time.monotonic(), LEAST_SECONDS_TO_SEARCH
        self._turn = asyncio.Lock()

    async def run(self) -> None:
        """With no GPU or no model it sleeps."""
        while True:
            if not (self._account.expects_any and self._host.tenants):
                self._courses.clear()
                await self._host.changed(None)
                continue
            await asyncio.sleep(SECONDS_BETWEEN_LOOKS)
            try:
                async with self._turn:
                    await self._search()
                    await self._review(at_once=False)
            except Exception:
                # If this task ended, no game would get its memory again.
                logging.exception("Looking after the GPUs failed, and is tried again in a minute.")
                await asyncio.sleep(SECONDS_AFTER_FAULT)

    async def change_bound(self, bound_bytes: int | None) -> None:
        """Returns once every engine is within it. After a Refusal the bound is as it was."""
        async with self._turn:
            async with self._account.dealing:
                before, self._account.bound_bytes = self._account.bound_bytes, bound_bytes
            if before is not None and (bound_bytes is None or bound_bytes > before) and self._host.tenants:
                # A game may have come or gone since we left.
                await self._host.placer.look_at_gpus()
            used = self._account.held_bytes().keys()
            await self._review(at_once=True)
            if used - self._account.held_bytes().keys():
                await self._host.placer.look_at_gpus()
            if bound_bytes is not None and max(self._account.held_bytes().values(), default=0) > bound_bytes:
                self._account.bound_bytes = before
                advice = "give it more of either, or try again when no request is open"
                message = f"What would leave the GPU does not fit in RAM: {advice}."
                raise Refusal(message, "memory_too_small", "bound_bytes")

    async def _until_settled(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(SECONDS_TO_LOAD):
                while not self._account.is_settled():
                    await asyncio.sleep(0.02)

    async def _search(self) -> None:
        now = time.monotonic()
        if not (self._account.awaits_any() and self._account.is_settled()):
            self._searched_at, self._search_seconds = now, LEAST_SECONDS_TO_SEARCH
        elif now > self._searched_at + self._search_seconds and any(map(_is_in_use, self._host.chatting())):
            await self._host.placer.look_at_gpus()
            self._searched_at = time.monotonic()
            self._search_seconds = min(2 * self._search_seconds, MOST_SECONDS_TO_SEARCH)

    async def _review(self, at_once: bool) -> None:
        """The model longest unused is the first to give way, and the one last used the first to grow."""
        if at_once:
            await self._until_settled()
        courses = [(tenant, self._courses.get(tenant, _Course())) for tenant in self._host.chatting()]
        self._courses = dict(courses)
        for tenant, course in reversed(courses):
            # An engine that ends meanwhile is planned again anyway.
            with suppress(EngineFailure):
                await self._observe(tenant)
                if (step := await self._weigh(tenant, course)) and course.is_needed:
                    await self._change(tenant, *step)
            if at_once:
                await self._until_settled()
        for tenant, course in courses:
            step = await self._weigh(tenant, course)
            is_wanted = bool(step) and not (at_once or course.is_needed or self._account.is_growing)
            is_due, course.restraint = may_change(course.restraint, is_wanted, tenant.busy, time.monotonic())
            if step and (at_once or is_due):
                with suppress(EngineFailure):
                    await self._change(tenant, *step)
                if at_once:
                    await self._until_settled()
            elif is_wanted:
                # Else the next would take what this one is waiting to take.
                break

    async def _observe(self, tenant: ChatTenant) -> None:
        if tenant.holds_gpus and self._account.is_settled():
            names, free = tenant.gpu_plan.names, await tenant.tune_gpus(None)
            if self._account.is_settled() and not self._account.dealing.locked():
                for name, free_bytes in zip(names, free, strict=True):
                    self._account.observe(name, free_bytes)

    async def _weigh(self, tenant: ChatTenant, course: _Course) -> tuple[Survey, Plan] | None:
        """The change that it needs or would gain by, if that can be made now."""
        if not (self._account.seen and tenant.is_running and self._account.is_settled()):
            return None
        running, memory = tenant.plan, self._host.placer.memory_bytes
        survey = tenant.survey.with_gpus(self._offered(tenant))
        if (facts := (survey.node, memory // RAM_GRAIN_BYTES, running)) != course.facts:
            course.is_needed, course.change = await asyncio.to_thread(_compare, survey, memory, running)
            course.facts = facts
        if tenant.plan is not running or not tenant.is_running:
            return None
        if not course.is_needed:
            # For the pool's plans too.
            tenant.use_node(tenant.survey.with_gpus(survey.node.gpus).node)
        if not (change := course.change) or self._crowds_ram(tenant, change):
            return None
        # Open streams count on their context.
        if change.context_tokens < running.context_tokens and (tenant.busy or not course.is_needed):
            return None
        return survey, change

    def _offered(self, tenant: ChatTenant) -> tuple[Gpu, ...]:
        return tuple(self._account.offered(tenant, SECONDS_OF_REST if _is_in_use(tenant) else math.inf))

    def _crowds_ram(self, tenant: ChatTenant, plan: Plan) -> bool:
        """It is made as if the model were alone, but models that have requests open cannot make way."""
        busy = [other.claim() for other in self._host.tenants.values() if other.busy and other is not tenant]
        own = Claim(plan.idle_bytes, plan.floor_bytes, plan.wanted_bytes)
        takes_more = bool(busy) and plan.floor_bytes > tenant.plan.floor_bytes
        return takes_more and needed_bytes([*busy, own]) > self._host.account.room_bytes

    async def _change(self, tenant: ChatTenant, survey: Survey, plan: Plan) -> None:
        running, reason = tenant.plan, _reason(tenant.plan, plan)
        if not _is_retuning(running, plan):
            tenant.move(plan, reason)
            return
        async with self._account.dealing:
            # Another model may have been given the memory since.
            if self._offered(tenant) != survey.node.gpus:
                return
            if await self._host.placer.make_way_on_gpus(tenant, plan.gpu) and tenant.plan is running:
                logging.info("%s Making a new context for %s.", reason, tenant.model.name)
                await tenant.retune(survey, plan, reason)


def _is_retuning(old: Plan, new: Plan) -> bool:
    is_alike = (new.nodes, new.spans, new.context_tokens) == (old.nodes, old.spans, old.context_tokens)
    return is_alike and bool(new.gpu.shares) and new.gpu.loads_like(old.gpu)


def _is_in_use(tenant: ChatTenant) -> bool:
    return (tenant.unused_seconds or 0) < SECONDS_OF_REST


def _compare(survey: Survey, memory_bytes: int, running: Plan) -> tuple[bool, Plan | None]:
    """Whether a change is needed, and the one to make. Those that only other nodes call for are the pool's affair."""
    if running.elsewhere:
        return False, None
    kept, best = survey.reassess(running, memory_bytes), None
    if kept is None and not running.gpu.shares:
        return False, None
    with suppress(UserError):
        best = survey.successor(running, memory_bytes)
    retuned = survey.retuned(running, memory_bytes)
    if best and (kept or retuned) and (best.nodes != running.nodes or best.gpu.loads_like(running.gpu)):
        best = None
    # GPUs that the user has named are taken back whatever the prediction.
    if best and survey.wishes.gpus and len(best.gpu.shares) > len(running.gpu.shares):
        return kept is None, best
    return kept is None, worthwhile(kept, retuned, best)


def _reason(old: Plan, new: Plan) -> str:
    before, after = (sum(share.needed_bytes for share in plan.gpu.shares) for plan in (old, new))
    if after < before:
        return "Less GPU memory is left for it."
    return "More GPU memory is free for it." if after > before else "Its timings call for another use of the GPU."
