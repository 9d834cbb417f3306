"""The event stream, the record of requests, and the owner's routes that go with them."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing

import pytest

from edgeserve.api.status import events
from tests.api.daemons import eventually, user

BODIES = {
    "chat/completions": {"messages": user("Hi")},
    "responses": {"input": "Hi"},
    "messages": {"messages": user("Hi"), "max_tokens": 999},
}


def test_a_status_counts_a_requests_tokens_and_quotes_none(server):
    server.engine.say("A private answer.")
    usage = server.post(messages=user("My diary"), max_tokens=9).json()["usage"]
    with server.http.stream("GET", "/edgeserve/events") as stream:
        lines = stream.iter_lines()
        name, data = next(lines), next(lines)
    assert name == "event: status" and stream.headers["content-type"].startswith("text/event-stream")
    request = json.loads(data.removeprefix("data: "))["requests"][0]
    assert (request["state"], request["path"]) == ("done", "/v1/chat/completions")
    assert (request["prompt_tokens"], request["generated_tokens"]) == (usage["prompt_tokens"], 4)
    assert 0 < request["seconds_to_first_token"] <= request["seconds"]
    assert "diary" not in data and "private" not in data


def test_listeners_are_limited_and_one_that_leaves_makes_room(server):
    def is_let_in():
        with server.http.stream("GET", "/edgeserve/events") as stream:
            return stream.status_code == 200

    with ExitStack() as listening:
        for _ in range(events.MAX_LISTENERS):
            eventually(lambda: listening.enter_context(server.http.stream("GET", "/edgeserve/events")).is_success)
        refusal = server.http.get("/edgeserve/events")
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (429, "queue_full")
    eventually(is_let_in)


def test_a_page_cannot_listen(server):
    assert server.http.get("/edgeserve/events", headers={"Origin": "https://shop.example"}).status_code == 403


def test_reports_are_shared_never_queued_and_made_only_for_a_listener(monkeypatch):
    made = []

    async def report():
        made.append(len(made))
        return made[-1]

    async def listen():
        feed = events.Feed(report)
        async with aclosing(feed.frames()) as quick, aclosing(feed.frames()) as slow:
            assert await anext(slow) == b"event: status\ndata: 0\n\n"
            for _ in range(5):
                await anext(quick)
            assert int((await anext(slow)).split()[-1]) >= 4
        count = len(made)
        await asyncio.sleep(0.05)
        assert len(made) == count <= 7

    monkeypatch.setattr(events, "SECONDS_BETWEEN_REPORTS", 0.01)
    asyncio.run(listen())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_the_owner_cancels_a_request_and_its_client_is_told(server, path, stream):
    server.engine.seconds_per_token = 600
    with ThreadPoolExecutor() as client:
        answer = client.submit(server.http.post, f"/v1/{path}", json=BODIES[path] | {"model": "", "stream": stream})
        [request] = eventually(lambda: [one for one in server.status()["requests"] if one["state"] == "decoding"])
        body = {"id": request["id"]}
        assert server.http.post("/edgeserve/cancel", json=body).status_code == 401
        assert server.http.post("/edgeserve/cancel", json=body, headers=server.owner).is_success
        assert answer.result().status_code == (200 if stream else 400) and "has cancelled" in answer.result().text
    assert server.engine.asked[-1].closed and server.status()["requests"][0]["state"] == "cancelled"
    assert server.http.post("/edgeserve/cancel", json=body, headers=server.owner).status_code == 404


def test_other_endings_are_told_apart(server):
    server.post(messages=user("word " * 2000))
    server.engine.seconds_per_token = 600
    server.endless_stream().close()
    eventually(lambda: [one["state"] for one in server.status()["requests"][:2]] == ["abandoned", "refused"])


@pytest.mark.parametrize(
    ("path", "body", "code"),
    [
        ("model", {"model": "/etc/passwd"}, "model_not_found"),
        ("model", {"name": "scripted"}, "invalid_value"),
        ("memory", {"bound": "8GB", "bound_bytes": 10**9}, "invalid_value"),
        ("memory", {"bound": ""}, "invalid_value"),
        ("cancel", {"id": 7}, "invalid_value"),
    ],
)
def test_a_bad_order_changes_nothing(server, path, body, code):
    assert server.http.post(f"/edgeserve/{path}", json=body, headers=server.owner).json()["error"]["code"] == code
    assert (server.status()["default_model"], server.status()["memory"]["bound_bytes"]) == ("scripted", None)
