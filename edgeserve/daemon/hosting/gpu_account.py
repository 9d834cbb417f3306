"""The GPUs' memory: which GPUs answer, what other programs leave of each, and what our models hold."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import product

from edgeserve.daemon.hosting.tenant import ChatTenant, Tenant
from edgeserve.engine.gpu_records import GpuPlan
from edgeserve.install.cards import find_cards
from edgeserve.install.choice import unseen_gpus
from edgeserve.install.installed import gpu_backends
from edgeserve.placement import profile
from edgeserve.placement.memory.governor import Governor, Observation, govern
from edgeserve.placement.memory.gpus import Sighting, forgiven
from edgeserve.placement.nodes import Gpu
from edgeserve.placement.profile.gpus import found_gpus

TAKEN_SHARE = 0.25


class GpuAccount:
    """`names` and `bound_bytes` are those of --gpus and --gpu-memory."""

    def __init__(self, tenants: list[Tenant], names: tuple[str, ...] | None, bound_bytes: int | None) -> None:
        self.bound_bytes = bound_bytes
        # Those that answered when last asked. One that has stopped answering is still looked for.
        self.seen: dict[str, Sighting] = {}
        self._ever_seen: set[str] = set()
        self.measured: dict[str, Gpu] = {}
        self._tenants, self._names = tenants, names
        self.expects_any = bool(gpu_backends() if names is None else names)
        self._governors: dict[str, Governor] = {}
        self._has_looked = False
        # Held from an offer until it is taken up, so that no memory goes to two models.
        self.dealing = asyncio.Lock()

    def holders(self) -> list[ChatTenant]:
        """Those that use a GPU here, or are about to. The longest unused first."""
        holding = (tenant for tenant in self._chat_tenants() if tenant.holds_gpus)
        return sorted(holding, key=lambda tenant: -(tenant.unused_seconds or 0))

    def is_settled(self) -> bool:
        """Whether the GPUs hold what the plans say: no engine is about to come to one, or to leave."""
        return not any(each.wanted or (each.holds_gpus and not each.is_running) for each in self._chat_tenants())

    def awaits_any(self) -> bool:
        """Whether one that no engine uses is away or well filled. Listing them fails too while one is full."""
        unused = [seen for name, seen in self.seen.items() if name not in self.held_bytes()]
        is_taken = any(seen.free_bytes <= (1 - TAKEN_SHARE) * seen.total_bytes for seen in unused)
        is_away = len(self.seen) < max(1, len(self._names or self._ever_seen))
        return self.bound_bytes != 0 and (is_taken or is_away)

    def held_bytes(self, tenants: Iterable[ChatTenant] | None = None) -> Counter[str]:
        held = Counter[str]()
        for tenant in self.holders() if tenants is None else tenants:
            held.update({share.name: share.needed_bytes for share in tenant.gpu_plan.shares})
        return held

    async def look(self, memory_bytes: int, renew: bool) -> None:
        """At the GPUs that no engine uses, in a process of its own. Those in use are reported by their engines."""
        in_use = set(self.held_bytes())
        names = (self._names or tuple(sorted(self._ever_seen))) if in_use else self._names
        names = names and tuple(name for name in names if name.lower() not in map(str.lower, in_use))
        sightings = await asyncio.to_thread(found_gpus, names)
        if not self._has_looked:
            self._has_looked = True
            self._warn_of_absent([seen.name for seen in sightings])
        gpus = await asyncio.to_thread(profile.measured_gpus, sightings, memory_bytes, renew) if sightings else []
        async with self.dealing:
            # What an engine has taken meanwhile would count as another program's.
            in_use |= self.held_bytes().keys()
            self._record([seen for seen in sightings if seen.name not in in_use], gpus, in_use)

    def _record(self, sightings: list[Sighting], gpus: list[Gpu], in_use: set[str]) -> None:
        self.seen = {name: seen for name, seen in self.seen.items() if name in in_use}
        self.measured |= {gpu.name: gpu for gpu in gpus}
        for seen in sightings:
            if seen.name in self.measured:
                self.seen[seen.name] = seen
                self._governors[seen.name] = govern(None, Observation(time.monotonic(), seen.memory, 0))
        self._ever_seen |= self.seen.keys()
        for tenant, name in product(self._chat_tenants(), self._ever_seen - self.seen.keys()):
            tenant.gpu_setback = forgiven(tenant.gpu_setback, name)

    def _warn_of_absent(self, found: list[str]) -> None:
        if self._names is None:
            for problem in unseen_gpus(find_cards(), gpu_backends(), found):
                logging.warning(problem)
        elif absent := [name for name in self._names if name not in map(str.lower, found)]:
            logging.warning("--gpus names %s, which is not there: see `edgeserve doctor`.", absent[0])

    def _chat_tenants(self) -> list[ChatTenant]:
        """Without those that will never run again, as after a change of the model's file."""
        chatting = (tenant for tenant in self._tenants if isinstance(tenant, ChatTenant))
        return [tenant for tenant in chatting if tenant.is_running or not tenant.fault]

    def observe(self, name: str, free_bytes: int) -> None:
        """While every holder runs."""
        if name in self.seen:
            self.seen[name] = seen = replace(self.seen[name], free_bytes=free_bytes)
            now = Observation(time.monotonic(), seen.memory, self.held_bytes()[name])
            self._governors[name] = govern(self._governors[name], now)

    @property
    def is_growing(self) -> bool:
        return any(self._governors[name].calm for name in self.held_bytes())

    def budget_bytes(self, name: str) -> int:
        """For all our models."""
        seen = self.seen[name]
        # Engines hold less than their plans say, so the governor may see more room than an empty GPU has.
        most = replace(seen, free_bytes=seen.total_bytes).room_bytes()
        room = most if seen.unified else min(most, self._governors[name].budget_bytes)
        return room if self.bound_bytes is None else min(room, self.bound_bytes)

    def excess_bytes(self, tenant: ChatTenant, plan: GpuPlan) -> Counter[str]:
        """On each GPU whose budget that plan would pass, beside what the other models hold."""
        held = self.held_bytes(other for other in self.holders() if other is not tenant)
        return +Counter({s.name: held[s.name] + s.needed_bytes - self.budget_bytes(s.name) for s in plan.shares})

    def offered(self, tenant: ChatTenant | None = None, rest_seconds: float = math.inf) -> list[Gpu]:
        """To that model, or to a new one. Others keep what they hold, unless they have rested for that long."""
        others = (other for other in self.holders() if other is not tenant)
        taken = self.held_bytes(other for other in others if (other.unused_seconds or 0) < rest_seconds)

        def left(name: str) -> int:
            most = tenant.gpu_setback.limit(name, time.monotonic()) if tenant else math.inf
            return max(0, int(min(self.budget_bytes(name) - taken[name], most)))

        return [replace(self.measured[name], memory_bytes=left(name)) for name in sorted(self.seen)]
