"""Leases between real pools, with real workers."""

import asyncio
import socket
import struct
import sys
from asyncio.subprocess import PIPE
from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from edgeserve.daemon.team.setbacks import Setbacks
from edgeserve.daemon.team.split import SplitEngine
from edgeserve.engine.messages import Generate
from edgeserve.engine.records import EngineOptions, Finish, Remote, Sampling, Token
from edgeserve.engine.supervision import vitals
from edgeserve.engine.supervision.process import Interrupted
from edgeserve.engine.supervision.supervisor import Engine
from edgeserve.errors import UserError
from edgeserve.home import home
from edgeserve.pool import commands
from edgeserve.pool.compute import borrower, lender
from edgeserve.pool.compute.borrower import lease
from edgeserve.pool.compute.lender import lending
from edgeserve.pool.compute.terms import STREAM, Attach, State
from edgeserve.pool.net.wire import send_record
from edgeserve.pool.records import own_versions
from tests.api.daemons import Home
from tests.support.leases import Budget
from tests.support.pools import paired, until
from tests.support.tiny_models import build

GB = 10**9
HELLO = struct.pack("<BQ24x", 14, 24)
# It sends each line of its input, and prints the length of the answer, which is 0 once the connection has ended.
CLIENT = """
import socket, sys
with socket.create_connection(sys.argv[1].split(":")) as connection:
    for line in sys.stdin:
        try:
            connection.sendall(bytes.fromhex(line))
            print(len(connection.recv(36, socket.MSG_WAITALL)), flush=True)
        except OSError:
            print(0, flush=True)
"""


@pytest.fixture(autouse=True)
def short_holds(monkeypatch):
    monkeypatch.setattr(lender, "SECONDS_PER_HOLD", 0.05)
    # Or it would end each worker that something else has failed to end.
    monkeypatch.setattr(lender, "SECONDS_UNHELD", 1000)


def workers():
    return [child for child in Home(home()).processes() if "edgeserve.pool.worker.main" in child.cmdline()]


@asynccontextmanager
async def lender_for(folder, count=2):
    budget = Budget()
    async with paired(folder, count) as (ours, theirs, *others), lending(theirs, budget.lend):
        yield SimpleNamespace(
            ours=ours,
            theirs=theirs,
            others=others,
            loans=budget.loans,
            lease=lambda size_bytes=GB: lease(ours, ours.peer(theirs.id), size_bytes, 1),
        )
    assert not budget.loans and not workers()


@asynccontextmanager
async def leased(pool):
    held = await pool.lease()
    try:
        yield held
    finally:
        await held.close()


@asynccontextmanager
async def child_at(endpoint):
    child = await asyncio.create_subprocess_exec(sys.executable, "-Sc", CLIENT, endpoint, stdin=PIPE, stdout=PIPE)

    async def is_answered(message=HELLO):
        child.stdin.write(message.hex().encode() + b"\n")
        return int(await child.stdout.readline()) > 0

    try:
        yield is_answered
    finally:
        child.kill()
        await child.wait()


def greets(connection):
    with connection:
        try:
            connection.sendall(HELLO)
            return bool(connection.recv(8))
        except OSError:
            return False


def test_a_split_engine_answers_as_a_whole_one_and_the_worker_ends_with_the_lease(tmp_path):
    model = build("mixtral", tmp_path / "model.gguf")

    async def answer(*remotes):
        engine = await Engine.start(EngineOptions(model, 256, threads=1, remotes=remotes))
        try:
            events = engine.generate([3, 4, 5], Sampling(0, ignore_eos=True), 12)
            return [event async for event in events if isinstance(event, Token)]
        finally:
            await engine.stop()

    async def main():
        async with lender_for(tmp_path) as pool:
            assert not workers()
            held = await pool.lease()
            [loan] = pool.loans
            assert [worker.pid for worker in workers()] == [loan.pid]
            assert (loan.borrower, loan.size_bytes) == (pool.ours.id, GB)
            split, whole = await asyncio.gather(answer(Remote(held.endpoint, range(1, 2))), answer())
            assert split == whole and len(whole) == 12
            await asyncio.gather(held.close(), held.close())
            assert not (held.loss or pool.loans or psutil.pid_exists(loan.pid))

    asyncio.run(main())


def test_a_worker_that_hangs_ends_its_plan_and_an_idle_one_does_not(tmp_path, monkeypatch):
    model = build("mixtral", tmp_path / "model.gguf")
    share = SimpleNamespace(node="birch", needed_bytes=GB, threads=1, layers=range(1, 2), experts_only=False)
    monkeypatch.setattr(vitals, "SECONDS_BETWEEN_LOOKS", 0.04)
    monkeypatch.setattr(vitals, "LOOKS_STILL", 25)
    # So that a suspended worker passes for one that hangs.
    monkeypatch.setattr(vitals, "LOOKS_SUSPENDED", 10**9)

    async def answer(engine, request_id):
        engine.send(request_id, Generate([3, 4, 5], Sampling(0, ignore_eos=True), 4))
        while (request_id, Finish("length")) not in await engine.receive():
            pass

    async def main():
        async with lender_for(tmp_path) as pool:
            peer, setbacks, options = pool.ours.peer(pool.theirs.id), Setbacks(), EngineOptions(model, 256, threads=1)
            engine = await SplitEngine.start(pool.ours, setbacks, options, [share], {"birch": peer})
            try:
                await until(lambda: engine._leases[0].is_still)
                await answer(engine, 1)
                await until(lambda: not engine._leases[0].is_still)
                psutil.Process(pool.loans[0].pid).suspend()
                with pytest.raises(Interrupted, match="worker on birch hung"):
                    await answer(engine, 2)
                assert setbacks.reason(peer)
            finally:
                await engine.stop()

    asyncio.run(main())


def test_only_the_borrowers_own_children_reach_the_worker_and_their_end_is_no_loss(tmp_path):
    async def main():
        async with lender_for(tmp_path, 3) as pool, leased(pool) as held:
            # Like any other program on the machine, this process is not one of its own children.
            assert not await asyncio.to_thread(greets, socket.create_connection(held.endpoint.split(":")))
            [third] = pool.others
            stream = await asyncio.to_thread(third.open_stream, pool.theirs.id, STREAM)
            send_record(stream, Attach(lease=held._id))
            assert not await asyncio.to_thread(greets, stream)
            await third.client(pool.theirs.id).delete(f"/leases/{held._id}")
            for _ in range(2):
                async with child_at(held.endpoint) as is_answered:
                    assert await is_answered()
            await asyncio.sleep(2 * borrower.SECONDS_FOR_REASON)
            assert not held.loss and pool.loans

    asyncio.run(main())


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda pool: psutil.Process(pool.loans[0].pid).kill(), "The worker on birch died"),
        (lambda pool: psutil.Process(pool.loans[0].pid).suspend(), "The worker on birch was suspended"),
        (lambda pool: pool.loans[0].recalled.set(), "birch needs its memory back"),
        (lambda pool: commands.forget(pool.theirs, "ash"), "birch is out of reach"),
        # It then closes the connection, as after a graph that it cannot compute.
        (lambda pool: None, "The connection to the worker on birch broke"),
    ],
    ids=["killed", "frozen", "recalled", "forgotten", "confused"],
)
def test_a_loss_is_known_before_the_engine_is_cut_off(tmp_path, monkeypatch, fault, reason):
    if "broke" not in reason:
        monkeypatch.setattr(borrower, "SECONDS_FOR_REASON", 60)

    async def main():
        async with lender_for(tmp_path) as pool, leased(pool) as held:
            async with child_at(held.endpoint) as is_answered:
                assert await is_answered()
                fault(pool)
                assert not await is_answered(b"\xff" if "broke" in reason else b"")
                assert held.loss.startswith(reason) and await held.lost() == held.loss
            # Nobody else can take the port of an engine that is still to connect.
            with pytest.raises(OSError):
                socket.create_server(("127.0.0.1", int(held.endpoint.split(":")[1])))
            await until(lambda: not pool.loans)
            if "died" in reason:
                # As for a borrower that was between two holds.
                assert State.model_validate_json(await held._send("POST", 60)).ending == "died"

    asyncio.run(main())


def test_the_worker_ends_when_its_borrower_dies(tmp_path):
    async def main():
        async with lender_for(tmp_path) as pool, leased(pool):
            await pool.ours.close()
            await until(lambda: not pool.loans)

    asyncio.run(main())


def test_the_worker_ends_when_its_borrower_is_silent_or_stops_asking(tmp_path, monkeypatch):
    async def main():
        async with lender_for(tmp_path) as pool:
            asking = asyncio.create_task(pool.lease())
            await until(lambda: pool.loans)
            asking.cancel()
            await asyncio.wait([asking])
            await until(lambda: not pool.loans)
            monkeypatch.setattr(lender, "SECONDS_UNHELD", 0.1)
            ask = {"size_bytes": GB, "threads": 1, "keep_tensors": False, "engine": own_versions().engine}
            granted = await pool.ours.client(pool.theirs.id).put(f"/leases/{'0' * 32}", params=ask)
            assert granted.json() == {"refusal": None}
            await until(lambda: not pool.loans)

    asyncio.run(main())


def test_refusals_give_the_reason_and_start_nothing(tmp_path, monkeypatch):
    async def main():
        async with lender_for(tmp_path) as pool:
            with pytest.raises(UserError, match=r"^birch lends no worker\. It has no room\.$"):
                await pool.lease(5 * GB)
            for bad in ({"size_bytes": -1}, {"threads": 10**9}, {"engine": "\x1b"}):
                ask = {"size_bytes": GB, "threads": 1, "keep_tensors": False, "engine": own_versions().engine} | bad
                assert (await pool.ours.client(pool.theirs.id).put(f"/leases/{'0' * 32}", params=ask)).is_client_error
            monkeypatch.setattr(borrower, "own_versions", lambda: replace(own_versions(), engine="0.1"))
            with pytest.raises(UserError, match=f"Its engine is {own_versions().engine} and this one is 0.1"):
                await pool.lease()
            await pool.theirs.close()
            with pytest.raises(UserError, match="birch is out of reach"):
                await pool.lease()

    asyncio.run(main())
