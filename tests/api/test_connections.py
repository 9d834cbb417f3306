"""Slow and many connections, with limits that are small enough to reach."""

import socket
from contextlib import ExitStack

import httpx
import pytest

from edgeserve.api.gate import connections, intake
from tests.api.daemons import PATIENCE_SECONDS, eventually, user
from tests.support.scripted import scripted

HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"


@pytest.fixture(scope="module")
def server():
    with scripted() as server:
        yield server


@pytest.fixture
def connect(server):
    def connect(sent=b""):
        client = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), PATIENCE_SECONDS)
        held.enter_context(client).sendall(sent)
        return client

    server.engine.reset()
    with ExitStack() as held:
        yield connect


def is_dropped_while_trickling(client):
    try:
        client.sendall(b"a")
    except ConnectionError:
        return True
    return False


def test_a_head_that_never_ends_is_dropped(connect, monkeypatch):
    monkeypatch.setattr(connections, "SECONDS_FOR_STRANGER", 0.2)
    silent, trickling = connect(), connect(b"GET /health HTTP/1.1\r\nSlow: ")
    refused = connect(HEAD.replace(b"localhost", b"shop.example") % 10**9)
    eventually(lambda: is_dropped_while_trickling(trickling) and is_dropped_while_trickling(refused))
    assert silent.recv(1) == b""


def test_a_body_or_a_next_request_that_never_ends_is_dropped(connect, monkeypatch):
    monkeypatch.setattr(connections, "SECONDS_FOR_CLIENT", 0.2)
    for client in connect(HEAD % 10**6), connect(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\nGET /"):
        eventually(lambda client=client: is_dropped_while_trickling(client))


def test_a_client_that_never_reads_is_dropped(connect, monkeypatch):
    monkeypatch.setattr(connections, "SECONDS_FOR_CLIENT", 0.2)
    client = connect()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
    with pytest.raises(ConnectionError):
        while True:
            client.sendall(b"GET /openapi.json HTTP/1.1\r\nHost: localhost\r\n\r\n" * 100)


def test_a_slow_answer_outlasts_the_deadlines_and_a_crowd(server, connect, monkeypatch):
    for name, value in {"SECONDS_FOR_STRANGER": 60, "SECONDS_FOR_CLIENT": 0.3, "MAX_CONNECTIONS": 8}.items():
        monkeypatch.setattr(connections, name, value)
    server.engine.say("Still here.")
    server.engine.seconds_to_first_token = 1
    stream = server.sdk.chat.completions.create(model="", messages=user("Hi"), stream=True)
    crowd = [connect() for _ in range(40)]
    assert [client.recv(1) for client in crowd[:30]] == [b""] * 30
    assert server.http.get("/health").status_code == 200
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "Still here."


def test_open_bodies_are_bounded_together(server, connect, monkeypatch):
    monkeypatch.setattr(intake, "MAX_HELD_BYTES", 10**6)
    server.engine.say("Yes.")
    large = {"padding": "x" * 300_000}

    def hog_that_has_the_room():
        # Whichever body comes second is refused, and that may be the hog's.
        hog = connect(HEAD % 10**6 + b" " * 900_000)
        return hog if any(server.post(**large).status_code == 429 for _ in range(3)) else hog.close()

    hog = eventually(hog_that_has_the_room)
    assert server.post().status_code == 200
    hog.close()
    eventually(lambda: server.post(**large).status_code == 200)
