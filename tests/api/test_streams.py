"""What happens around an answer's events: keep-alives, failures and clients that leave."""

import asyncio
import json
import threading
from contextlib import asynccontextmanager

import openai
import pytest

from edgeserve.api import answers, app, attachments, dialect
from edgeserve.daemon.front import Front
from edgeserve.engine.supervision.supervisor import EngineFailure
from tests.api.daemons import eventually, user
from tests.support.scripted import QWEN_XML, scripted

FOR_GOOD = 10_000


@pytest.fixture(scope="module")
def shared_server():
    with scripted(QWEN_XML, context_tokens=512) as server:
        yield server


@pytest.fixture
def server(shared_server, monkeypatch):
    monkeypatch.setattr(answers, "KEEP_ALIVE_SECONDS", 0.01)
    shared_server.engine.reset()
    return shared_server


@pytest.fixture
def loaded(monkeypatch):
    """The model loads until this is set."""
    done, chat = threading.Event(), Front.chat

    @asynccontextmanager
    async def slow_chat(front, model):
        await asyncio.to_thread(done.wait)
        async with chat(front, model) as held:
            yield held

    monkeypatch.setattr(Front, "chat", slow_chat)
    monkeypatch.setattr(answers, "SECONDS_FOR_STATUS", 0.01)
    yield done
    done.set()


def stream(server, text="Hi", **fields):
    return server.sdk.chat.completions.create(model="", messages=user(text), stream=True, **fields)


def silent(chunks, count=5):
    return not any(next(chunks).choices[0].delta.content for _ in range(count))


def test_keep_alives_flow_before_the_first_token_and_leaving_cancels_every_answer(server):
    server.engine.seconds_to_first_token = FOR_GOOD
    with stream(server, n=2) as chunks:
        assert silent(chunks)
    eventually(lambda: [asked.closed for asked in server.engine.asked] == [True, True])


def test_many_answers_take_turns(server):
    assert len(server.post(n=20).json()["choices"]) == 20
    server.engine.reset()
    server.engine.seconds_to_first_token = FOR_GOOD
    with stream(server, n=20) as chunks:
        assert silent(chunks, 25)
    assert len(server.engine.asked) == answers.ANSWERS_AT_ONCE


def test_keep_alives_flow_while_a_call_is_held_back(server):
    server.engine.seconds_per_token = 0.002
    server.engine.say(["<tool_call>", *["\n"] * 100, "<function=note>\n</function>\n</tool_call>"])
    deltas = [chunk.choices[0].delta for chunk in stream(server, tools=[{"function": {"name": "note"}}])]
    assert [bool(delta.tool_calls) for delta in deltas].index(True) > 1


def test_keep_alives_flow_while_the_model_loads(server, loaded):
    with stream(server) as chunks:
        assert silent(chunks)
        loaded.set()
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Hello."


def test_a_refusal_after_a_long_load_ends_the_stream_with_its_code(server, loaded):
    with stream(server, "word " * 600) as chunks:
        assert silent(chunks)
        loaded.set()
        with pytest.raises(openai.APIError) as refused:
            list(chunks)
    assert refused.value.code == "context_length_exceeded"


@pytest.mark.parametrize("streamed", [False, True])
def test_one_failed_answer_ends_them_all_and_is_no_normal_stop(server, streamed):
    server.engine.seconds_per_token = 0.01
    server.engine.say(" on" * 400, ["So", EngineFailure("The engine is gone.")])
    response = server.post(n=2, max_tokens=400, stream=streamed)
    last = json.loads(response.text.split("data: ")[-1])
    assert (response.status_code, last["error"]["code"]) == (200 if streamed else 503, "engine_failure")
    assert '"finish_reason":"' not in response.text
    assert all(asked.closed for asked in server.engine.asked)


def test_a_connections_user_is_looked_up_once_and_each_key_is_another_owner(server, monkeypatch):
    looks, owner_of = [], dialect.owner_of
    monkeypatch.setattr(dialect, "owner_of", lambda request: looks.append(request.client) or owner_of(request))
    for key in ("one", "one", "two", "one"):
        server.http.post("/v1/responses", json={"input": "Hi"}, headers={"x-api-key": key}).raise_for_status()
    first, second, other, last = (asked.owner for asked in server.engine.asked)
    assert first == second == last != other
    assert (len(looks), len(set(looks))) == (3, 1)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"])
def test_others_are_served_while_a_body_is_parsed_and_translated(server, monkeypatch, path):
    served = []

    def after_another_request(step):
        return lambda *given: served.append(server.http.get("/health", timeout=20).status_code) or step(*given)

    for module, name in ((app, "parse"), (attachments, "_just_sent")):
        monkeypatch.setattr(module, name, after_another_request(getattr(module, name)))
    server.http.post(path, json={"messages": user("Hi"), "input": "Hi"}).raise_for_status()
    assert served == [200, 200]
