"""Several models on one GPU: the daemon's own parts with made-up engines, since an RPC server has only one client."""

import asyncio
import functools
import math
from dataclasses import replace
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import pytest

from edgeserve.chat.records import Refusal
from edgeserve.daemon import gpu_steward
from edgeserve.daemon.hosting.host import Host
from edgeserve.daemon.hosting.planning import Survey
from edgeserve.engine.messages import Report, TuneGpus
from edgeserve.engine.reports import Activity
from edgeserve.errors import UserError
from edgeserve.models.library import LocalModel
from edgeserve.placement.assume import Assumed, with_assumed_gpus
from edgeserve.placement.costs.members import Members
from edgeserve.placement.memory.gpus import Sighting
from edgeserve.placement.memory.machine import SystemMemory
from edgeserve.placement.records import Wishes
from experts.store.files import ModelFiles
from tests.placement.samples import GB, LARGE, node, pool
from tests.placement.test_gpus import shape_of
from tests.support.scripted_engine import facts_for

[GPU] = with_assumed_gpus(node(0), Assumed(gpus=(16 * GB,))).gpus
SMALL = shape_of(LARGE.by_layer[:4], 0, GB // 10)
WISHES = Wishes(context=16384, gpus=("gpu0",))


class MadeUpEngine:
    pid, facts = 2**22 + 1, replace(facts_for("{}"), files=ModelFiles.stamped([]))

    def __init__(self, machine, plan):
        self._machine, self.plan, self.replies = machine, plan, asyncio.Queue()

    def send(self, request_id, command):
        if isinstance(command, TuneGpus):
            self.plan = command.plan or self.plan
            self.replies.put_nowait((request_id, [self._machine.free_bytes()]))
        elif isinstance(command, Report):
            self.replies.put_nowait((request_id, Activity()))

    async def receive(self):
        if reply := await self.replies.get():
            return [reply]
        raise EOFError

    async def stop(self):
        self._machine.engines.remove(self)


class Machine:
    def __init__(self, monkeypatch):
        self.engines, self.game_bytes, self.is_lost, self.most_held_bytes = [], 0, False, 0
        for target, value in {
            "daemon.hosting.placer.survey": lambda model, wishes, *_: Survey(
                model, self._shape, node(0), wishes, False
            ),
            "daemon.hosting.placer.EngineProcess.start": self._start,
            "daemon.hosting.tenant.Renderer": lambda *_: AsyncMock(pid=None),
            "daemon.hosting.tenant.Chat": Mock(),
            "daemon.hosting.account.system_memory": lambda: SystemMemory(64 * GB, 60 * GB),
            "placement.memory.machine.system_memory": lambda: SystemMemory(64 * GB, 60 * GB),
            "daemon.hosting.account.resident_bytes": lambda _: 0,
            "daemon.hosting.gpu_account.found_gpus": self._sight,
            "placement.profile.measured_gpus": lambda *_: [GPU],
            "daemon.gpu_steward.SECONDS_BETWEEN_LOOKS": 0.02,
            "daemon.gpu_steward.SECONDS_AFTER_FAULT": 0.02,
            "daemon.gpu_steward.LEAST_SECONDS_TO_SEARCH": 0.02,
        }.items():
            monkeypatch.setattr(f"edgeserve.{target}", value)

    def up(self, memory_bytes=None, gpu_bytes=None, shape=LARGE):
        self._shape, self.host = shape, Host(WISHES, memory_bytes, gpu_bytes)
        self.steward = gpu_steward.GpuSteward(self.host)
        self.host.spawn(self.steward.run())

    def use(self, name):
        return self.host.use(LocalModel(name, name, Path(name), {}))

    async def load(self, name):
        async with self.use(name) as tenant:
            return tenant

    def free_bytes(self):
        held = sum(share.needed_bytes for engine in self.engines for share in engine.plan.shares)
        self.most_held_bytes = max(self.most_held_bytes, held)
        return 16 * GB - self.game_bytes - held

    def lose(self):
        self.is_lost = True
        for engine in self.engines:
            engine.replies.put_nowait(None)

    def _sight(self, names):
        return [Sighting(GPU.name, "", False, 16 * GB, self.free_bytes())] if names and not self.is_lost else []

    async def _start(self, options):
        await asyncio.sleep(0.01)
        if options.gpu.shares and self.is_lost:
            raise UserError("It does not answer.")
        self.engines.append(engine := MadeUpEngine(self, options.gpu))
        self.free_bytes()
        return engine


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


def in_a_loop(test):
    async def run(machine, **fixtures):
        try:
            async with asyncio.timeout(60):
                await test(machine, **fixtures)
        finally:
            await machine.host.close()

    return functools.wraps(test)(lambda **fixtures: asyncio.run(run(**fixtures)))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def held(tenant):
    return sum(share.needed_bytes for share in tenant.gpu_plan.shares)


@in_a_loop
async def test_models_that_arrive_together_fill_the_bound_once(machine):
    machine.up(gpu_bytes=8 * GB)
    tenants = await asyncio.gather(*map(machine.load, "ab"))
    assert 7 * GB < sum(map(held, tenants)) == machine.most_held_bytes <= 8 * GB
    assert not any(tenant.replans for tenant in tenants)


@in_a_loop
async def test_the_model_last_used_is_the_first_to_grow(machine):
    machine.up(gpu_bytes=0)
    earlier, later = [await machine.load(name) for name in "ab"]
    await machine.steward.change_bound(8 * GB)
    assert held(later) > 7 * GB and not held(earlier) and machine.most_held_bytes <= 8 * GB


@in_a_loop
async def test_both_models_come_back_to_a_gpu_that_was_lost(machine):
    machine.up(shape=SMALL)
    tenants = [await machine.load(name) for name in "ab"]
    assert all(map(held, tenants))
    machine.lose()
    await until(lambda: all(tenant.is_running and not held(tenant) for tenant in tenants))
    machine.is_lost = False
    await until(lambda: all(map(held, tenants)))
    # It was away, so they need not wait for that.
    assert not any(tenant.gpu_setback.most_bytes for tenant in tenants)


@in_a_loop
async def test_a_model_that_cannot_run_without_its_gpu_holds_up_nothing(machine):
    machine.up(memory_bytes=2500 * 10**6)
    tenant = await machine.load("a")
    machine.lose()
    await until(lambda: tenant.replans)
    await machine.steward.change_bound(4 * GB)
    assert not tenant.is_running and not machine.host.placer.gpus.held_bytes()


@in_a_loop
async def test_a_bound_is_refused_if_the_ram_is_a_busy_models(machine):
    machine.up(memory_bytes=6 * GB, gpu_bytes=8 * GB)
    async with machine.use("a") as first, machine.use("b"):
        with pytest.raises(Refusal, match="does not fit in RAM"):
            await machine.steward.change_bound(0)
        assert held(first)
    await machine.steward.change_bound(0)


@in_a_loop
async def test_a_game_gets_its_memory_after_a_fault_of_the_steward(machine, monkeypatch, caplog):
    machine.up()
    with monkeypatch.context() as meanwhile:
        meanwhile.setattr(gpu_steward, "_compare", Mock(side_effect=ZeroDivisionError))
        await machine.load("a")
        await until(lambda: "ZeroDivisionError" in caplog.text)
    machine.game_bytes = 4 * GB
    await until(lambda: machine.free_bytes() > 0)


@pytest.mark.parametrize("nonsense", [{}, {"bytes_per_s": math.nan}, {"description": "\x1b[2J"}])
def test_a_peer_whose_gpu_cannot_be_shown_is_not_used(nonsense):
    peer = replace(node(32 * GB), gpus=(replace(GPU, **nonsense),))
    assert bool(Members(pool(node(GB), peer)).peers) != bool(nonsense)
