"""Loads models as requests name them, and unloads them to make room."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from edgeserve.chat.records import Refusal
from edgeserve.daemon.hosting.account import Account
from edgeserve.daemon.hosting.gpu_account import GpuAccount
from edgeserve.daemon.hosting.placer import Placer
from edgeserve.daemon.hosting.tenant import ChatTenant, Tenant
from edgeserve.engine.supervision.calls import EngineGone
from edgeserve.engine.supervision.supervisor import SHUTTING_DOWN
from edgeserve.errors import UserError
from edgeserve.models.library import LocalModel
from edgeserve.placement.memory.budget import to_unload
from edgeserve.placement.records import Wishes

SECONDS_TO_SHRINK, CHECK_EVERY_SECONDS = 3.0, 0.02
SECONDS_FOR_LAST_ERRORS, SECONDS_BETWEEN_TRIES = 3.0, 1.0
# For one model, beyond those that can run.
MAX_WAITING = 128
# A client that has stopped reading keeps its model busy, and must not hold up all others for good.
SECONDS_TO_WAIT_FOR_ROOM = 300
Result = TypeVar("Result")


class _Party:
    """The requests for one model that wait together. They are let in together, too."""

    entry: asyncio.Task[Tenant]

    def __init__(self) -> None:
        self.requests = 0
        self.tenant: Tenant | None = None


class Host:
    def __init__(self, wishes: Wishes, bound_bytes: int | None, gpu_bound_bytes: int | None = None) -> None:
        self.account = Account(bound_bytes)
        # The model that `up` was given, and the template that is for it alone.
        self.default: LocalModel | None = None
        self.template: str | None = None
        # Those that are loaded or loading.
        self.tenants: dict[Path, Tenant] = {}
        gpus = GpuAccount(self.account.tenants, wishes.gpus, gpu_bound_bytes)
        self.placer = Placer(wishes, self.account, gpus, self.make_way, self.unload)
        self.journal = self.placer.journal
        self._parties: dict[Path, _Party] = {}
        self._open_requests: Counter[Path] = Counter()
        # First come, first served: a model that waits for room holds back later requests, so that room comes.
        self._turnstile = asyncio.Lock()
        self._change = asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._closed = False

    def loaded(self) -> list[Tenant]:
        """The most recently used first."""
        return sorted((tenant for tenant in self.tenants.values() if tenant.ready), key=lambda tenant: -tenant.used_at)

    def chatting(self) -> list[ChatTenant]:
        return [tenant for tenant in self.loaded() if isinstance(tenant, ChatTenant)]

    def is_busy(self) -> bool:
        """For any thread."""
        return any(tenant.busy for tenant in list(self.tenants.values()))

    def waiting_requests(self) -> int:
        """Those that wait for room, or for their turn to ask for it."""
        return sum(party.requests for party in self._parties.values())

    @asynccontextmanager
    async def use(self, model: LocalModel) -> AsyncIterator[Tenant]:
        """The model stays loaded meanwhile. A UserError says why it could not be loaded."""
        if self._closed:
            raise EngineGone(SHUTTING_DOWN)
        if self._open_requests[model.path] >= self.placer.wishes.parallel + MAX_WAITING:
            raise Refusal("Too many requests are waiting: try again when some have ended.", "queue_full")
        self._open_requests[model.path] += 1
        if not (party := self._parties.get(model.path)):
            party = self._parties[model.path] = _Party()
            party.entry = self.spawn(self._enter(model, party))
        party.requests += 1
        try:
            tenant = await _outcome(party.entry)
            await _outcome(tenant.loading)
            yield tenant
        finally:
            party.requests -= 1
            self._open_requests[model.path] -= 1
            if not party.requests:
                self._leave(model, party)

    def unload(self, tenant: Tenant) -> None:
        if self.tenants.get(tenant.model.path) is tenant:
            del self.tenants[tenant.model.path]
            self.spawn(self._move_out(tenant))
            if tenant.ready:
                self.journal.note(f"Unloaded {tenant.model.name}. {tenant.fault or ''}".strip(), bool(tenant.fault))

    async def make_way(self) -> None:
        """After a loan or a new plan: idle models go if they must, and then loans."""
        self.account.balance()
        tenants = list(self.tenants.values())
        going = to_unload([tenant.claim() for tenant in tenants], self.account.room_bytes)
        if going is None and any(tenant.busy and tenant.plan.floor_bytes for tenant in tenants):
            self.account.recall_loans()
        for tenant in (tenants[index] for index in going or []):
            if tenant.is_running:
                self.unload(tenant)
        self.announce()
        await self.settle()

    async def settle(self) -> None:
        """Waits until the engines have given up what their limits no longer allow. Idle ones that cannot, go."""
        deadline = time.monotonic() + SECONDS_TO_SHRINK
        while not self._closed:
            self.account.balance()
            if not self.account.is_crowded():
                return
            if time.monotonic() > deadline and len(self.tenants) == len(self.account.tenants):
                if not (idle := [tenant for tenant in self.loaded() if tenant.is_running and not tenant.busy]):
                    return
                self.unload(idle[-1])
            await asyncio.sleep(CHECK_EVERY_SECONDS)

    async def changed(self, within_seconds: float | None) -> None:
        """Waits until a model or a loan comes or goes, or a model is let go of or planned again."""
        with suppress(TimeoutError):
            async with asyncio.timeout(within_seconds):
                await self._change.wait()

    def announce(self) -> None:
        self._change.set()
        self._change = asyncio.Event()

    def spawn(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        """A task that outlives the request that caused it, and ends with the host."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    async def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self.tenants.clear()
        await asyncio.gather(*(tenant.close() for tenant in self.account.tenants))

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        # Whoever would have been told may have left. Any other error is a fault of ours.
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, UserError):
            logging.error("A task of the daemon failed.", exc_info=error)

    def _leave(self, model: LocalModel, party: _Party) -> None:
        party.entry.cancel()
        self._stop_gathering(model, party)
        if tenant := party.tenant:
            tenant.release(party)
            if tenant.fault and not self._closed:
                self.unload(tenant)
            self.announce()

    def _stop_gathering(self, model: LocalModel, party: _Party) -> None:
        if self._parties.get(model.path) is party:
            del self._parties[model.path]

    async def _enter(self, model: LocalModel, party: _Party) -> Tenant:
        try:
            # Before the turnstile if it can be foreseen, since the machine may have to be measured.
            newcomer = None if self._usable(model) else await self._newcomer(model)
            async with self._turnstile:
                deadline = time.monotonic() + SECONDS_TO_WAIT_FOR_ROOM
                while True:
                    if tenant := self._usable(model) or newcomer:
                        if tenant.busy or self._make_room(tenant):
                            break
                        if time.monotonic() > deadline:
                            raise Refusal("Other models are busy, and leave no room: try again later.", "queue_full")
                        await self.changed(SECONDS_BETWEEN_TRIES)
                    else:
                        newcomer = await self._newcomer(model)
                was_busy, party.tenant = tenant.busy, tenant
                tenant.hold(party)
                if tenant is newcomer:
                    self._move_in(tenant)
                elif not was_busy and self.account.is_shared:
                    await self.settle()
                return tenant
        finally:
            self._stop_gathering(model, party)

    def _usable(self, model: LocalModel) -> Tenant | None:
        if (tenant := self.tenants.get(model.path)) and tenant.fault:
            self.unload(tenant)
        return self.tenants.get(model.path)

    async def _newcomer(self, model: LocalModel) -> Tenant:
        named_by_up = self.default is not None and model.path == self.default.path
        return await self.placer.newcomer(model, named_by_up, self.template if named_by_up else None)

    def _make_room(self, tenant: Tenant) -> bool:
        """Starts to unload what is in the way. True once the tenant can take a request."""
        self.account.balance()
        if tenant not in self.account.tenants:
            # The memory or the bound may have changed while it waited.
            tenant.replan(self.placer.memory_bytes)
        others = [other for other in self.tenants.values() if other is not tenant]
        claims = [*(other.claim() for other in others), replace(tenant.claim(), unused_seconds=None)]
        going = to_unload(claims, self.account.room_bytes)
        if going is None and (self.account.recall_loans() or any(other.busy for other in others)):
            return False
        # Where the owner has left too little even for one model, that one still runs.
        for index in range(len(others)) if going is None else going:
            self.unload(others[index])
        return len(self.tenants) == len(self.account.tenants)

    def _move_in(self, tenant: Tenant) -> None:
        self.tenants[tenant.model.path] = tenant
        self.account.tenants.append(tenant)
        tenant.hold(self)
        tenant.loading = self.spawn(self._load(tenant))
        self.announce()

    async def _load(self, tenant: Tenant) -> None:
        try:
            self.account.balance()
            if self.account.is_shared:
                await self.settle()
            await tenant.load()
            self.journal.note(f"Loaded {tenant.model.name}, with {tenant.plan.context_tokens:,} tokens of context.")
        except Exception:
            self.journal.note(f"{tenant.model.name} could not be loaded.", is_trouble=True)
            self.unload(tenant)
            raise
        finally:
            tenant.release(self)
            self.announce()

    async def _move_out(self, tenant: Tenant) -> None:
        # Only a model that has failed goes while it has requests. They get the time to report its fault.
        deadline = time.monotonic() + SECONDS_FOR_LAST_ERRORS
        while tenant.busy and time.monotonic() < deadline:
            await self.changed(SECONDS_BETWEEN_TRIES)
        try:
            await tenant.close()
        finally:
            self.account.tenants.remove(tenant)
            self.announce()


async def _outcome(task: asyncio.Task[Result]) -> Result:
    """Unlike awaiting the task, this leaves it running for others if the caller is cancelled."""
    await asyncio.wait([task])
    if task.cancelled():
        raise EngineGone(SHUTTING_DOWN)
    return task.result()
