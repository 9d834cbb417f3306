import asyncio
import random
import socket
import ssl
from contextlib import ExitStack, suppress

import pytest
from fastapi import APIRouter

from edgeserve.net.mutual_tls import HTTP, client_context
from edgeserve.pool import commands
from edgeserve.pool.net import port
from edgeserve.pool.net.dial import Opening
from edgeserve.pool.net.threads import in_thread
from edgeserve.pool.trust.identity import new_identity
from tests.support.pools import paired

pytestmark = pytest.mark.anyio
REQUEST = b"GET /secret HTTP/1.1\r\nHost: peer\r\nConnection: close\r\n\r\n"
router = APIRouter()
router.get("/secret")(lambda: "secret")


def answer_to(address, context, question):
    """The first of it, or nothing if the connection is ended."""
    with (
        socket.create_connection(address, 60) as plain,
        suppress(ssl.SSLError, ConnectionError),
        context.wrap_socket(plain) if context else plain as connection,
    ):
        connection.sendall(question)
        return connection.recv(4096)
    return b""


async def all_it_gets(pool, context, streams=("news", "secret")):
    openings = [Opening(name=name, port=0).model_dump_json().encode() for name in streams]
    got = [await in_thread(answer_to, pool.book.own[0], context, len(each).to_bytes(4) + each) for each in openings]
    context.set_alpn_protocols([HTTP])
    return [*got, await in_thread(answer_to, pool.book.own[0], context, REQUEST)]


async def test_only_a_member_gets_anything(tmp_path, caplog):
    async with paired(tmp_path, 3) as (a, member, forgotten):
        a.add_routes(router)
        a.serve_stream("secret", lambda _, connection: connection.sendall(b"secret"))
        commands.forget(a, "cedar")
        own, stranger = member.membership.roster.own, new_identity()

        def showing(identity):
            return client_context(identity, None, tmp_path)

        assert all(await all_it_gets(a, showing(own)))
        old_protocol, no_certificate = showing(own), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        old_protocol.minimum_version = old_protocol.maximum_version = ssl.TLSVersion.TLSv1_2
        no_certificate.check_hostname, no_certificate.verify_mode = False, ssl.CERT_NONE
        others = [stranger, forgotten.membership.roster.own, stranger.vouched_by(own)]
        for context in [old_protocol, no_certificate, *map(showing, others)]:
            assert not any(await all_it_gets(a, context, ("news", "secret", "join")))
        # An invitation is good for joining alone, and a member needs one too.
        assert not any(await all_it_gets(a, showing(stranger.vouched_by(a.membership.invite(60).issuer()))))
        assert not (await all_it_gets(a, showing(own), ["join"]))[0]
    assert not caplog.text


async def test_garbage_and_idle_connections_get_nothing_and_keep_no_member_out(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(port, "MAX_HANDSHAKES", 8)
    async with paired(tmp_path) as (a, b):
        a.add_routes(router)
        address, chance = a.book.own[0], random.Random(0)
        as_member = client_context(b.membership.roster.own, None, tmp_path)
        for garbage in [REQUEST, b"\xff" * 99, b"\x16\x03\x01\x00\x40" + chance.randbytes(64), chance.randbytes(10**5)]:
            # At most an alert.
            assert len(await in_thread(answer_to, address, None, garbage)) <= 7
            assert not await in_thread(answer_to, address, as_member, garbage)
        with ExitStack() as held:
            idle = [held.enter_context(socket.create_connection(address, 60)) for _ in range(40)]
            assert (await b.client(a.id).get("/secret")).is_success
            assert not any(await asyncio.gather(*(in_thread(each.recv, 1) for each in idle[:32])))
        monkeypatch.setattr(port, "SECONDS_FOR_HANDSHAKE", 0.1)
        assert not await in_thread(answer_to, address, None, b"\x16\x03")
        assert b.peer(a.id).visit == 1
    assert not caplog.text
