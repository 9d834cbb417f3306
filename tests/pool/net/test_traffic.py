import asyncio
import random
import socket
import threading
import time

import httpx
import pytest
from fastapi import APIRouter, Request
from starlette.responses import Response, StreamingResponse

from edgeserve.errors import UserError
from edgeserve.net.address import Address
from edgeserve.placement.nodes import Link
from edgeserve.pool import commands
from edgeserve.pool.net import news
from edgeserve.pool.net.dial import first_to_answer
from edgeserve.pool.net.relay import relay
from edgeserve.pool.net.threads import in_thread
from edgeserve.pool.net.wire import read_into
from edgeserve.pool.pool import caller
from edgeserve.pool.records import Section, Sighting, Unreachable
from tests.support.pools import alive, all_met, paired, started, until

pytestmark = pytest.mark.anyio
SIZES = Section("sizes", tuple[int, ...])
router = APIRouter()


@router.post("/echo")
async def echo_body(request: Request):
    return Response(await request.body(), headers={"caller": caller(request)})


@router.get("/endless")
async def endless():
    async def body():
        yield b"begun"
        await asyncio.Future()

    return StreamingResponse(body())


def echo(_, connection):
    while data := connection.recv(2**16):
        connection.sendall(data)


async def test_reports_requests_and_streams(tmp_path):
    async with paired(tmp_path) as (a, b):
        b.add_routes(router)
        b.serve_stream("who", lambda member, connection: connection.sendall(member.encode()))
        b.publish(SIZES, (1, 2))
        async for peers in a.changes():
            if SIZES.of(peers[0]) == (1, 2):
                break
        assert Section("sizes", str).of(a.peer(b.id)) is None
        body = random.Random(0).randbytes(3 * 10**6)
        answer = await a.client(b.id).post("/echo", content=body)
        assert (answer.content, answer.headers["caller"]) == (body, a.id)
        with await in_thread(a.open_stream, b.id, "who") as stream:
            assert (stream.recv(99).decode(), stream.version()) == (a.id, "TLSv1.3")
            assert stream.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
        with pytest.raises(Unreachable, match="does not serve"):
            await in_thread(a.open_stream, b.id, "absent")


async def test_the_relay_carries_both_ways_at_once(tmp_path):
    async with paired(tmp_path) as (a, b):
        b.serve_stream("echo", echo)
        sent, back = random.Random(1).randbytes(20 * 10**6 + 1), bytearray(20 * 10**6 + 1)
        ours, theirs = socket.socketpair()
        with await in_thread(a.open_stream, b.id, "echo") as stream, theirs:
            relaying = in_thread(relay, stream, theirs)
            with ours:
                await asyncio.gather(in_thread(ours.sendall, sent), in_thread(read_into, ours, memoryview(back)))
            await relaying
        assert back == sent


@pytest.mark.parametrize("fault", ["forgotten by a third", "silent"])
async def test_open_connections_end_with_the_visit(tmp_path, fault):
    async with paired(tmp_path, 3) as (a, b, c):
        for pool in (a, b):
            pool.add_routes(router)
            pool.serve_stream("echo", echo)
        a.set_link(b.id, Link("birch", 1e8, 1e-3))
        visit, client = a.peer(b.id), a.client(b.id)
        streams = [await in_thread(one.open_stream, other.id, "echo") for one, other in [(a, b), (b, a)]]
        async with client.stream("GET", "/endless") as ours, b.client(a.id).stream("GET", "/endless") as theirs:
            if fault == "silent":
                b.circle.feed._change.acquire()
            else:
                commands.forget(c, b.id)
            await a.lost(visit)
            for answer in (ours, theirs):
                with pytest.raises(httpx.TransportError):
                    await answer.aread()
        for stream in streams:
            with stream:
                assert await in_thread(stream.recv, 1) == b""
        with pytest.raises(httpx.TransportError):
            await client.post("/echo")
        with pytest.raises(Unreachable):
            a.open_stream(b.id, "echo")
        if fault == "silent":
            b.circle.feed._change.release()
            await all_met(a, b, c)
            assert visit.link and not a.peer(b.id).link and a.peer(b.id).visit > visit.visit
            assert (await client.post("/echo")).is_success


async def test_a_blocked_event_loop_is_no_loss(tmp_path):
    async with paired(tmp_path) as (a, b):
        before = a.peers(), b.peers()
        time.sleep(news.SECONDS_PER_WAIT * (news.SILENT_WAITS + 1))
        b.publish(SIZES, ())
        await until(lambda: SIZES.of(a.peer(b.id)) == ())
        assert (a.peer(b.id).visit, b.peers()) == (before[0][0].visit, before[1])


async def test_a_peer_is_found_past_a_dead_address_and_at_one_given_by_hand(tmp_path):
    async with paired(tmp_path) as (a, b):
        pass
    for name in ("ash", "birch"):
        (tmp_path / name / "addresses.json").unlink()
    with socket.create_server(("127.0.0.1", 0)) as mute:
        async with started(tmp_path / "ash") as a, started(tmp_path / "birch") as b:
            assert (alive(a), a.peer(b.id).name) == (set(), "birch")
            a.sighted(Sighting(b.id, "birch", "0", (Address(*mute.getsockname()), *b.book.own)))
            await all_met(a, b)
    for name in ("ash", "birch"):
        (tmp_path / name / "addresses.json").unlink()
    async with started(tmp_path / "ash") as a, started(tmp_path / "birch", given=[Address("localhost", a.port)]) as b:
        await all_met(a, b)


async def test_an_address_that_turns_up_during_a_dial_is_tried_in_it(tmp_path):
    async with paired(tmp_path) as (a, b):
        with socket.create_server(("127.0.0.1", 0)) as silent:
            old, context = [Address(*silent.getsockname())], lambda: a.membership.context_for(b.id)
            connection, address = await first_to_answer(old, b.id, context, lambda: [*old, *b.book.own])
            connection.close()
        assert address == b.book.own[0]


async def test_a_node_on_loopback_would_dial_nothing_else(tmp_path):
    async with started(tmp_path / "a") as a:
        addresses = (Address("192.0.2.1", 1), Address("example.invalid", 1), Address("127.0.0.1", 1))
        a.book.sight(Sighting("f" * 30, "b", "0", addresses))
        assert a.book.candidates("f" * 30) == [addresses[-1]]


async def test_a_taken_port_is_an_error_only_if_the_user_chose_it(tmp_path, monkeypatch):
    async with started(tmp_path / "a") as a:
        monkeypatch.setattr("edgeserve.pool.pool.DEFAULT_PORT", a.port)
        async with started(tmp_path / "b", port=None) as b:
            assert b.port not in (0, a.port)
            assert await b.listen_on([]) == ()
            assert await b.listen_on(["127.0.0.1"]) == ("127.0.0.1",)
        with pytest.raises(UserError, match="--pool-port"):
            async with started(tmp_path / "c", port=a.port):
                pass


async def test_no_thread_outlasts_its_pool(tmp_path):
    before = set(threading.enumerate())
    async with paired(tmp_path) as (a, b):
        await a.client(b.id).get("/absent")
    await until(lambda: not [thread for thread in set(threading.enumerate()) - before if "asyncio" not in thread.name])
