"""The daemon's memory: what the machine has, what our processes hold, and each engine's limit."""

import asyncio
import os
import time
from dataclasses import dataclass, field

from edgeserve.daemon.hosting.processes import resident_bytes
from edgeserve.daemon.hosting.tenant import Tenant
from edgeserve.placement.memory import budget
from edgeserve.placement.memory.governor import LEAST_PAUSE_SECONDS, Governor, Observation, govern, pause_seconds
from edgeserve.placement.memory.machine import server_bytes, system_memory, usable_bytes


@dataclass(eq=False)
class Loan:
    """To a peer, for a worker."""

    borrower: str
    size_bytes: int
    pid: int | None = None
    # Set when this node needs the memory back.
    recalled: asyncio.Event = field(default_factory=asyncio.Event)


class Account:
    def __init__(self, bound_bytes: int | None) -> None:
        self.bound_bytes = bound_bytes
        # Every model that holds memory. One that is being unloaded stays until its processes are gone.
        self.tenants: list[Tenant] = []
        self.loans: list[Loan] = []
        # Both as of the last `balance`. The room is without what is lent.
        self.budget_bytes = self.room_bytes = 0
        self._governor: Governor | None = None

    @property
    def lent_bytes(self) -> int:
        return sum(loan.size_bytes for loan in self.loans)

    @property
    def is_shared(self) -> bool:
        return len(self.tenants) + len(self.loans) > 1

    def recall_loans(self) -> bool:
        """Whether there are any to wait for."""
        for loan in self.loans:
            loan.recalled.set()
        return bool(self.loans)

    def held_bytes(self) -> int:
        engines = sum(tenant.claim().resident_bytes for tenant in self.tenants)
        return self.server_bytes() + self._worker_bytes() + engines

    def plannable_bytes(self, bound_bytes: int | None) -> int:
        """A model is planned as if it were alone, so that its context does not depend on what was loaded before."""
        return usable_bytes(bound_bytes, self.held_bytes())

    def balance(self) -> float:
        """Brings every engine's limit up to date. Returns the seconds until this is due again."""
        claims, server = [tenant.claim() for tenant in self.tenants], self.server_bytes()
        held = server + self._worker_bytes() + sum(claim.resident_bytes for claim in claims)
        seen = Observation(time.monotonic(), system_memory(), held)
        # With no model nobody was watching, so what was seen before means nothing.
        self._governor = govern(self._governor if claims or self.loans else None, seen)
        self.budget_bytes = self._bounded(self._governor.budget_bytes)
        self.room_bytes = self._bounded(seen.room_bytes) - self.lent_bytes
        set_aside = max(server_bytes(len(claims)), server + -server % budget.GRAIN_BYTES) + self.lent_bytes
        bound = None if self.bound_bytes is None else self.bound_bytes - set_aside
        limits = budget.limits(claims, self.budget_bytes - set_aside, bound)
        settled = limits == [tenant.limit for tenant in self.tenants]
        for tenant, limit in zip(self.tenants, limits, strict=True):
            tenant.limit_memory(limit)
        return pause_seconds(self._governor, seen) if settled else LEAST_PAUSE_SECONDS

    def is_crowded(self) -> bool:
        """Whether the bound could be passed, if the busy engines grew before the others have shrunk."""
        claims = [tenant.claim() for tenant in self.tenants]
        most = self.server_bytes() + sum(max(claim.resident_bytes, claim.needed_bytes) for claim in claims)
        return self.bound_bytes is not None and most + self.lent_bytes > self.bound_bytes

    def server_bytes(self) -> int:
        return resident_bytes(os.getpid()) + sum(tenant.template_bytes() for tenant in self.tenants)

    def _bounded(self, size_bytes: int) -> int:
        return size_bytes if self.bound_bytes is None else min(size_bytes, self.bound_bytes)

    def _worker_bytes(self) -> int:
        return sum(resident_bytes(loan.pid) for loan in self.loans)
