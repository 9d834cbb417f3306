"""One model in memory: its plan, its processes, and who is using it."""

import asyncio
import logging
import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from edgeserve.chat.records import Refusal
from edgeserve.chat.renderer import Renderer
from edgeserve.chat.service import Chat
from edgeserve.daemon.hosting.journal import Journal
from edgeserve.daemon.hosting.planning import Survey
from edgeserve.daemon.hosting.processes import resident_bytes
from edgeserve.engine.embedding.embedder import Embedder
from edgeserve.engine.gpu_records import GpuPlan
from edgeserve.engine.messages import TuneGpus
from edgeserve.engine.records import MemoryLimit
from edgeserve.engine.reports import EngineStatus
from edgeserve.engine.sliding import why_it_never_slides
from edgeserve.engine.supervision.process import Runner
from edgeserve.engine.supervision.supervisor import Engine
from edgeserve.errors import UserError
from edgeserve.kv.peers.protocol import Sources
from edgeserve.models.library import LocalModel
from edgeserve.placement import profile
from edgeserve.placement.memory.budget import Claim
from edgeserve.placement.memory.gpus import Setback
from edgeserve.placement.nodes import Node
from edgeserve.placement.records import Plan

LEARN_EVERY_SECONDS = 20
REPLANS_KEPT = 20
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Replan:
    # By the wall clock.
    at: float
    reason: str


class Sizes(Protocol):
    @property
    def context_tokens(self) -> int: ...

    @property
    def floor_bytes(self) -> int: ...


class Tenant(ABC):
    """All that the host knows of a model, whatever its kind."""

    loading: asyncio.Task[None]
    plan: Sizes

    def __init__(self, model: LocalModel) -> None:
        self.model = model
        self.limit = MemoryLimit()
        self.engine: Engine | Embedder | None = None
        self.ready = False
        # By any request. `up` loads its model unasked.
        self.was_asked = False
        self._holders: set[object] = set()
        self.used_at = time.monotonic()

    @abstractmethod
    def replan(self, memory_bytes: int) -> None:
        """Before it is loaded. A UserError says that it does not fit."""

    @abstractmethod
    def claim(self) -> Claim: ...

    @abstractmethod
    async def load(self) -> None: ...

    @property
    def fault(self) -> str | None:
        return self.engine.fault if self.engine else None

    @property
    def is_running(self) -> bool:
        """False while it loads or changes its engine."""
        return self.ready

    @property
    def busy(self) -> bool:
        return bool(self._holders)

    @property
    def unused_seconds(self) -> float | None:
        return None if self.busy else time.monotonic() - self.used_at

    def hold(self, holder: object) -> None:
        self._holders.add(holder)
        self.used_at = time.monotonic()

    def release(self, holder: object) -> None:
        self._holders.discard(holder)
        self.used_at = time.monotonic()

    def resident_bytes(self) -> int:
        return resident_bytes(self.engine.pid if self.engine else None)

    def template_bytes(self) -> int:
        return 0

    def limit_memory(self, limit: MemoryLimit) -> None:
        self.limit = limit

    async def close(self) -> None:
        if self.engine:
            await self.engine.stop()


class ChatTenant(Tenant):
    plan: Plan
    engine: Engine | None
    # Once it is ready.
    chat: Chat

    def __init__(
        self,
        alone: Survey,
        survey: Survey,
        plan: Plan,
        template: str | None,
        start: Callable[["ChatTenant", str | None], Awaitable[Runner]],
        page_sources: Callable[[], Sources | None],
        journal: Journal,
    ) -> None:
        super().__init__(survey.model)
        # Without peers, and with those that the plan was made for.
        self.alone, self.survey, self.plan = alone, survey, plan
        # What its next engine is to follow, if that has been decided.
        self.wanted: Plan | None = None
        self.replans: deque[Replan] = deque(maxlen=REPLANS_KEPT)
        self.gpu_setback = Setback()
        # From when they are set aside for an engine until that has ended. Else its plan for them is only a wish.
        self.holds_gpus = False
        self._template, self._start = template, partial(start, self)
        self._page_sources, self._journal = page_sources, journal
        self._renderer: Renderer | None = None
        self._checking: asyncio.Task[None] | None = None
        self._learnt_from: EngineStatus | None = None
        self._learnt_at = -math.inf
        self._has_worked = False

    def replan(self, memory_bytes: int) -> None:
        # A search among peers takes too long to be repeated for every small change.
        kept = self.survey.reassess(self.plan, memory_bytes) if not self.plan.is_local else None
        best = kept if kept and kept.floor_bytes <= memory_bytes else self.survey.plan(memory_bytes)
        self.plan = self.survey.without_long_wait(best, memory_bytes)

    @property
    def gpu_plan(self) -> GpuPlan:
        """For this node's GPUs."""
        return GpuPlan() if self.plan.elsewhere else self.plan.gpu

    def use_node(self, node: Node) -> None:
        """Takes over its GPUs, and what has been learnt."""
        self.alone, self.survey = self.alone.with_gpus_of(node), self.survey.with_gpus_of(node)

    async def tune_gpus(self, plan: GpuPlan | None) -> list[int]:
        """Gives the bytes that are then free on each."""
        assert self.engine
        free = await self.engine.ask_here(TuneGpus(plan))
        assert isinstance(free, list)
        return free

    async def retune(self, survey: Survey, plan: Plan, reason: str) -> None:
        """To a plan that its engine can follow with a new context."""
        await self.tune_gpus(plan.gpu)
        self.use_node(survey.node)
        self.plan = plan
        self.note_replan(reason)

    def note_replan(self, reason: str, is_trouble: bool = False) -> None:
        self.replans.append(Replan(time.time(), reason))
        self._journal.note(f"New plan for {self.model.name}. {reason}", is_trouble)

    def resident_bytes(self) -> int:
        return super().resident_bytes() + (self.engine.facts.unlisted_bytes if self.engine and self.engine.pid else 0)

    def move(self, plan: Plan, reason: str) -> None:
        if self.engine and self.engine.is_running:
            self.wanted = plan
            self.engine.move(reason)

    @property
    def is_running(self) -> bool:
        return self.ready and self.engine is not None and self.engine.is_running

    def release(self, holder: object) -> None:
        super().release(holder)
        self._has_worked = True

    def claim(self) -> Claim:
        plan = self.plan
        return Claim(plan.idle_bytes, plan.floor_bytes, plan.wanted_bytes, self.resident_bytes(), self.unused_seconds)

    def template_bytes(self) -> int:
        return resident_bytes(self._renderer.pid if self._renderer else None)

    def limit_memory(self, limit: MemoryLimit) -> None:
        if self.engine and limit != self.limit:
            self.engine.limit_memory(limit)
        self.limit = limit

    async def load(self) -> None:
        self.engine = engine = Engine(await self._start(None), self._start, self.limit)
        engine.page_sources, window = self._page_sources, self.survey.wishes.window
        # Only for the model that `up` named. Another may be loaded for a peer, whose requests bring their own window.
        if window and not self.survey.context_may_shrink and (reason := why_it_never_slides(window, engine.facts)):
            raise UserError(reason)
        # It may have changed during the load.
        engine.limit_memory(self.limit)
        self._renderer = Renderer(self._template or engine.facts.chat_template, engine.facts)
        # Not waited for: the model is ready a fifth of a second sooner, and a first render queues behind it.
        self._checking = asyncio.create_task(_check_template(self._renderer))
        self._learnt_from = await engine.status()
        self.chat = Chat(engine, self._renderer, self.model.sampling, window)
        self.ready = True

    def take_lesson(self) -> bool:
        """Whether it is time to `learn`. True only once for the same work."""
        due = self._has_worked and self.ready and time.monotonic() - self._learnt_at > LEARN_EVERY_SECONDS
        self._has_worked &= not due
        return due

    async def learn(self) -> None:
        """Corrects the profile by the work since the last time."""
        assert self.engine
        after = await self.engine.status()
        before = self._learnt_from
        assert before
        # An engine that does not answer reports no work at all, and a restarted one counts from zero.
        worked = after.decode.tokens > before.decode.tokens or after.prompt.tokens > before.prompt.tokens
        if worked or after.pid != before.pid:
            self._learnt_from, self._learnt_at = after, time.monotonic()
            lesson = self.survey.shape, self.plan, before, after
            if self.gpu_plan.shares:
                learnt = await asyncio.to_thread(profile.learn_on_gpus, self.survey.node, *lesson)
                self.use_node(replace(self.survey.node, corrections=learnt.corrections))
            else:
                await asyncio.to_thread(profile.learn, self.model.path, *lesson)

    async def close(self) -> None:
        if self._checking:
            self._checking.cancel()
            await asyncio.wait([self._checking])
        await super().close()
        if self._renderer:
            await self._renderer.close()


async def _check_template(renderer: Renderer) -> None:
    try:
        await renderer.render(None)
    except Refusal as refusal:
        _log.warning("%s", refusal)
