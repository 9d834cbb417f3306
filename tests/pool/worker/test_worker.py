"""The worker's process: who can drive it, when it ends, and what it keeps."""

import asyncio
import socket
import struct
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest

from edgeserve.engine.llama import Context, Model, Run
from edgeserve.engine.records import EngineOptions
from edgeserve.engine.supervision.supervisor import Engine
from edgeserve.pool.worker.handle import Worker
from tests.support.tiny_models import build
from tests.support.workers import relayed_worker

HELLO = struct.pack("<BQ24x", 14, 24)
TENSOR_BYTES = 256 * 2048 * 12 * 2


def greets(connection):
    connection.settimeout(20)
    connection.sendall(HELLO)
    return connection.recv(8, socket.MSG_WAITALL) == struct.pack("<Q", 28)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Each layer has three tensors that are large enough to be kept."""
    path = tmp_path_factory.mktemp("large") / "model.gguf"
    return build("mixtral", path, "F16", experts=12, expert_width=2048, context=65536, kv_heads=4)


def answer(model, worker, layer=1):
    """The logits, and how many of the large tensors had to be sent."""
    before = worker.sent_bytes
    with (
        Model(model, unread=True, remotes=[worker.remote(layer, layer + 1)]) as loaded,
        Context(loaded, EngineOptions(model, 256, threads=1)) as context,
    ):
        return context.decode([Run(0, 0, [3, 4], 1)])[0].copy(), (worker.sent_bytes - before) // TENSOR_BYTES


def test_it_serves_handed_sockets_in_turn_and_has_no_port():
    with relayed_worker() as relayed:
        worker, process = relayed.worker, psutil.Process(relayed.worker.pid)
        assert not process.net_connections()
        connections = [worker.connect() for _ in range(3)]
        for connection in connections:
            with connection:
                assert greets(connection) and not process.net_connections()
    with pytest.raises(OSError):
        worker.connect()
    assert not process.is_running()


def test_whoever_reaches_the_port_in_its_moment_is_not_heard():
    """The worker's own knock is made one that asks for something, as a stranger's would."""
    script = f"""
import os, socket, threading
from experts.ggml.rpc.server import Server

connect, strangers = socket.create_connection, []
def knock(address):
    stranger = connect(address)
    stranger.sendall({HELLO!r})
    ours, theirs = socket.socketpair()
    socket.send_fds(ours, [b"."], [stranger.fileno()])
    strangers.append(theirs)
    return stranger

socket.create_connection = knock
def next_client():
    ours, theirs = socket.socketpair()
    threading.Thread(target=check, args=[ours]).start()
    return theirs

def check(client):
    client.sendall({HELLO!r})
    print("client", len(client.recv(8)), flush=True)
    with socket.socket(fileno=socket.recv_fds(strangers[-1], 1, 1)[1][0]) as stranger:
        try:
            print("stranger", len(stranger.recv(8)), flush=True)
        except ConnectionResetError:
            print("stranger 0", flush=True)
    client.close() if len(strangers) < 2 else os._exit(0)

Server(0, None, next_client).run(None, 1)
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60).stdout
    assert printed.splitlines() == ["client 8", "stranger 0"] * 2


def test_it_ends_with_a_daemon_that_is_killed(edgeserve_home):
    script = f"""
import asyncio, os, {Worker.__module__} as handle
async def main():
    worker = await handle.Worker.start(10**9, 1)
    print(worker.pid, flush=True)
    await asyncio.sleep(60)
asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as daemon:
        worker = psutil.Process(int(daemon.stdout.readline()))
        daemon.kill()
    with suppress(psutil.NoSuchProcess):
        while worker.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
    assert not list((edgeserve_home / "tensors").iterdir())


def test_an_engines_kv_costs_it_memory_only_as_it_fills_and_waiting_costs_no_cpu(model):
    async def main(worker):
        process = psutil.Process(worker.worker.pid)
        before = process.memory_info().rss
        engine = await Engine.start(EngineOptions(model, threads=1, remotes=(worker.remote(0, 2),)))
        try:
            # The KV cache is 134 MB.
            assert process.memory_info().rss - before < 6 * TENSOR_BYTES + 80e6
            time.sleep(0.1)
            used = process.cpu_times()
            time.sleep(0.3)
            assert process.cpu_times() == used
        finally:
            await engine.stop()

    with relayed_worker(threads=2) as worker:
        asyncio.run(main(worker))


def test_large_tensors_are_kept_and_those_that_are_cut_or_damaged_are_sent_again(model, edgeserve_home):
    with relayed_worker() as worker:
        first, sent = answer(model, worker)
        assert sent == 3
    with relayed_worker() as worker:
        again, sent = answer(model, worker)
        assert sent == 0 and np.array_equal(again, first)
        cut, damaged, _ = (edgeserve_home / "tensors").glob("kept/*/*")
        cut.write_bytes(cut.read_bytes()[:-4096])
        damaged.write_bytes(damaged.read_bytes()[::-1])
        for expected in (2, 0):
            again, sent = answer(model, worker)
            assert sent == expected and np.array_equal(again, first)


def test_the_quota_holds_and_the_tensors_in_use_take_the_place_of_others(model, edgeserve_home):
    for layer, expected in ((0, [3, 1]), (1, [3, 1])):
        with relayed_worker(kept_bytes=2 * TENSOR_BYTES) as worker:
            assert [answer(model, worker, layer)[1] for _ in expected] == expected
        kept = [path.stat().st_size for path in (edgeserve_home / "tensors").rglob("*") if path.is_file()]
        assert kept == [TENSOR_BYTES] * 2


def test_it_works_where_nothing_can_be_kept(model, edgeserve_home):
    edgeserve_home.mkdir()
    (edgeserve_home / "tensors").touch()
    with relayed_worker() as worker:
        assert [answer(model, worker)[1] for _ in range(2)] == [3, 3]
