"""A peer's requests, sent by hand to a real host in this process."""

import asyncio
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from edgeserve.chat.records import Refusal
from edgeserve.daemon.bound import change_bound
from edgeserve.daemon.front import Front
from edgeserve.daemon.hosting import host as hosts
from edgeserve.daemon.hosting.account import Account
from edgeserve.daemon.loans import lend
from edgeserve.daemon.team.forward import Served
from edgeserve.daemon.team.service import serving
from edgeserve.daemon.team.setbacks import Setbacks
from edgeserve.daemon.team.terms import Order, Text
from edgeserve.engine.messages import Generate
from edgeserve.engine.records import Output, Sampling
from edgeserve.engine.supervision.calls import EngineFailure
from edgeserve.engine.supervision.process import Interrupted
from edgeserve.errors import UserError
from edgeserve.models import library
from edgeserve.placement.records import Wishes
from edgeserve.pool.models.sharing import sharing
from tests.api.daemons import PATIENCE_SECONDS
from tests.support.pools import paired, until
from tests.support.tiny_models import build

pytestmark = pytest.mark.anyio
ORDER, BOUND_BYTES = Generate([1, 2], Sampling(ignore_eos=True), 3), 2 * 10**9


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def as_small_as_a_daemon(monkeypatch):
    """This process holds whatever earlier tests have imported, which would count against the bound."""
    monkeypatch.setattr(Account, "server_bytes", lambda _: 10**8)


@asynccontextmanager
async def loaded(folder):
    front = Front(hosts.Host(Wishes(context=512, parallel=1, threads=1), BOUND_BYTES), expecting=False)
    try:
        await front.start(library.find(str(build("qwen3moe", folder / "model.gguf"))), None)
        yield front, front.host.chatting()[0]
    finally:
        await front.host.close()


async def test_a_peer_is_held_to_this_nodes_limits_and_cannot_harm_its_engine(tmp_path, monkeypatch):
    async with (
        paired(tmp_path) as (ash, birch),
        loaded(tmp_path) as (front, tenant),
        sharing(birch, front.known, front.host.is_busy) as models,
        serving(birch, models, front),
    ):
        setbacks, peer = Setbacks(), ash.peer(birch.id)
        served = Served(ash, setbacks, peer, await models.digest(tenant.model))

        async def generate(**changes):
            return await served.ask("generate", Order.of(replace(ORDER, **changes)).encoded())

        assert (await generate()).events[-1].reason == "length"
        past_the_context = await generate(prompt=[1] * 490, max_tokens=40, output=Output(window=16))
        assert past_the_context.events[-1].reason == "length"
        unknown_tokens = {"prompt": [512]}, {"generated": [-1]}, {"sampling": Sampling(logit_bias={10**6: 1})}
        for wrong in (*unknown_tokens, {"output": Output(window=1)}):
            with pytest.raises(EngineFailure, match="did not understand"):
                await generate(**wrong)
        with pytest.raises(EngineFailure, match="did not understand"):
            await served.ask("tokenise", Text(parts=["a", 10**6]).encoded())
        with pytest.raises(Interrupted, match="shorter"):
            await generate(max_tokens=511)
        monkeypatch.setattr(hosts, "MAX_WAITING", 0)
        async with front.use(tenant.model):
            with pytest.raises(Refusal, match="On birch: Too many") as refusal:
                await generate()
            with pytest.raises(Interrupted, match="On birch: Too many"):
                await Served(ash, Setbacks(), peer, await models.digest(tenant.model)).load()
        assert refusal.value.code == "queue_full" and not setbacks.reason(peer)
        assert (await tenant.engine.status()).restarts == 0

        with pytest.raises(Interrupted, match="did not understand"):
            await served.ask("generate", b"{")
        tenant.plan = replace(tenant.plan, elsewhere=True, nodes=("cedar",))
        with pytest.raises(Interrupted, match="has cedar run"):
            await generate()
        assert setbacks.reason(peer)
        # As when two nodes, each still loading, have chosen the other.
        tenant.loading = front.host.spawn(asyncio.Event().wait())
        with pytest.raises(Interrupted, match="has cedar run"):
            await asyncio.wait_for(served.load(), PATIENCE_SECONDS)
    assert front.host.placer.team is None


async def test_loans_stay_within_the_bound_and_come_back_for_the_owner(tmp_path):
    async with loaded(tmp_path) as (front, tenant):
        host, spare = front.host, front.host.placer.memory_bytes
        async with front.use(tenant.model):
            with pytest.raises(UserError, match="can lend"):
                async with lend(host, "ash", spare):
                    pass
        async with lend(host, "ash", spare // 2) as loan:
            assert host.chatting() == [tenant] and tenant.limit.bound_bytes <= spare - spare // 2
            assert not loan.recalled.is_set()
        async with lend(host, "ash", spare) as loan:
            assert not host.tenants
            request = host.spawn(answer(front, tenant.model))
            await loan.recalled.wait()
            assert not host.tenants
        assert await request
        async with lend(host, "ash", spare // 2) as loan:
            lowering = host.spawn(change_bound(host, BOUND_BYTES // 2))
            await loan.recalled.wait()
        await lowering


async def test_a_fault_in_a_change_of_engine_ends_open_requests(tmp_path):
    async with loaded(tmp_path) as (front, tenant):
        async with front.use(tenant.model):
            tenant.move(tenant.plan, "For a test.")
            await until(lambda: not tenant.is_running)
            tenant.engine.page_sources = lambda: 1 / 0
            with pytest.raises(EngineFailure, match="has had a fault"):
                await asyncio.wait_for(answer(front, tenant.model), PATIENCE_SECONDS)
        assert not front.host.tenants


async def test_the_model_last_used_follows_a_change_of_its_file_on_a_peer(tmp_path):
    front = Front(hosts.Host(Wishes(), None), expecting=False)
    old, new = (library.LocalModel("m", str(path), path, {}, False) for path in (tmp_path / "a", tmp_path / "b"))
    front._last_used, front.host.placer.team = old, SimpleNamespace(only_on_peers=lambda: [new])
    assert await front.find("m") == await front.find("") == new


async def answer(front, model):
    async with front.use(model) as tenant, aclosing(tenant.engine.bursts(ORDER)) as bursts:
        return [burst async for burst in bursts]
