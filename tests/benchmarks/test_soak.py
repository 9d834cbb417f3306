"""The soak's judge passes what a real server says in each dialect, and fails each kind of wrong answer."""

import json
import random
from dataclasses import replace

import httpx
import pytest

from benchmarks.soak import judge, traffic
from benchmarks.soak.dialects import DIALECTS
from benchmarks.soak.records import Census, Exchange, Reply, Trouble
from edgeserve.engine.supervision.calls import EngineFailure
from tests.support.scripted import scripted

OTHER = "PRJ-00000000"
KILL = Trouble("engine killed", "ash", 0, 1)


@pytest.fixture(scope="module")
def server():
    with scripted() as server:
        yield server


def ask_for(kind, dialect="chat", stream=True):
    chance = random.Random(0)
    asks = (traffic.Conversation(chance, [""], dialect).next_ask() for _ in range(100))
    return replace(next(ask for ask in asks if ask.kind == kind), stream=stream)


def verdict(ask, reply, *troubles):
    return judge.fault_of(Exchange(ask, reply, "ash", 0, 1), {ask.code, OTHER}, troubles) or "right"


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_answers_are_judged(server, dialect, stream):
    def after(ask, said, *troubles):
        server.engine.say(said)
        return verdict(ask, traffic.send(server.http, "", ask), *troubles)

    def call(path):
        return f"<tool_call>{json.dumps({'name': 'run_tests', 'arguments': {'path': path}})}</tool_call>"

    prose, calling, record = (ask_for(kind, dialect, stream) for kind in ("prose", "call", "record"))
    line = json.dumps({"line": record.schema["properties"]["line"]["const"], "ok": True})
    assert after(prose, f"It is\u2028{prose.code}.") == after(record, line) == "right"
    assert after(calling, call(f"{calling.code}/main.py")) == after(prose, ["a", EngineFailure("!")], KILL) == "right"
    assert "another conversation" in after(prose, f"It is {OTHER}.")
    assert "does not fit" in after(record, line.replace("-", "--"))
    assert "does not fit" in after(calling, call("main.py"))
    assert "0 calls" in after(calling, "No.")
    assert "no cause" in after(prose, ["a", EngineFailure("!")], replace(KILL, name="disk full"))
    assert "status 404" in after(replace(prose, model="none"), "", KILL)


@pytest.mark.parametrize("stream", [True, False])
def test_a_request_that_outlasts_the_deadline_has_hung(server, monkeypatch, stream):
    monkeypatch.setattr(traffic, "SECONDS_TO_HANG", 0.2)
    monkeypatch.setattr(server.engine, "seconds_per_token", 0.05)
    server.engine.say("a " * 30)
    ask = ask_for("prose", stream=stream)
    assert verdict(ask, traffic.send(server.http, "", ask), KILL) == "it hung"


def test_a_stream_needs_its_last_event_and_only_a_killed_node_may_cut_one():
    ask, cut = ask_for("prose"), httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200)))
    assert "no last event" in verdict(ask, traffic.send(cut, "http://127.0.0.1", ask), KILL)
    assert "broke" in verdict(ask, Reply("broken"), KILL, Trouble("peer killed", "birch", 0))
    assert verdict(ask, Reply("broken"), Trouble("peer killed", "ash", 0)) == "right"


def test_a_free_text_may_part_from_the_undisturbed_one_only_at_a_near_tie():
    def token(text, logprob, *others):
        return {"bytes": list(text.encode()), "logprob": logprob, "top_logprobs": others}

    tokens = [token("It", -1, token("No", -4)), token(" is", -1, token(" was", -1.2))]
    choice = {"message": {"content": "It is"}, "logprobs": {"content": tokens}, "finish_reason": "length"}
    undisturbed = {"usage": {"prompt_tokens": 0}, "choices": [choice]}
    faults = {
        text: judge.fault_beside(Reply(text=text), undisturbed) for text in ("It is", "It was", "No is", "It", "")
    }
    assert [text for text, fault in faults.items() if not fault] == ["It is", "It was"]
    assert judge.fault_of_gaps([0.05] * 20, True) and not judge.fault_of_gaps([0.9, 0, 0], False)


def test_a_node_must_not_grow():
    start = Census(10**8, 20, 10, 1)
    assert not judge.fault_of_growth(start, start)
    assert all(
        judge.fault_of_growth(start, start._replace(**{name: 2 * size})) for name, size in start._asdict().items()
    )
