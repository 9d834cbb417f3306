"""The prompt cache as a client and the owner see it."""

import asyncio
import json
import os
import signal
import socket
import sys
from contextlib import closing
from http.client import HTTPConnection

import httpx
import pytest

from edgeserve.daemon.hosting.host import MAX_WAITING
from tests.api.daemons import Home, eventually, serving, user
from tests.support.tiny_models import build

SYSTEM = [{"role": "system", "content": "You know geography well, and you answer in one short sentence. " * 8}]


def ask(daemon, messages, key="one"):
    completions = daemon.sdk.with_options(api_key=key).chat.completions
    answer = completions.create(model="", messages=messages, max_tokens=12, temperature=0)
    usage = answer.usage
    return answer.choices[0].message.content, usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens


def saved(home, *arguments):
    return json.loads(home.run("cache", *arguments, "--json").stdout)["pages"]


def test_a_conversation_is_computed_once_across_turns_and_restarts_until_it_is_cleared(granite, tmp_path):
    first = [*SYSTEM, *user("What is the capital of France?")]
    with Home(tmp_path) as home:
        daemon = home.up(granite)
        reply, whole = ask(daemon, first)
        second = [*first, {"role": "assistant", "content": reply}, *user("And of Italy?")]
        reply, computed = ask(daemon, second)
        assert whole > 100 and computed < 20 and "Rome" in reply
        assert ask(daemon, first, key="two")[1] == whole
        daemon.stop_quietly()
        daemon = home.up(granite)
        again, computed = ask(daemon, second)
        assert "Rome" in again and computed < 10
        assert "were cached" in home.run("status").stdout
        assert daemon.http.post("/edgeserve/cache/clear").status_code == 401
        assert saved(home) and not saved(home, "CLEAR")
        assert ask(daemon, first)[1] == whole
        daemon.stop_quietly()


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="only root can act as another user")
def test_another_local_user_with_the_same_key_shares_nothing(tmp_path):
    def cached_tokens_as(user_id):
        os.seteuid(user_id)
        try:
            connection = socket.create_connection(("127.0.0.1", httpx.URL(daemon.url).port))
        finally:
            os.seteuid(0)
        client = HTTPConnection("localhost")
        client.sock = connection
        with closing(client):
            client.request("POST", "/v1/chat/completions", json.dumps({"messages": user("a" * 99), "max_tokens": 1}))
            return json.load(client.getresponse())["usage"]["prompt_tokens_details"]["cached_tokens"]

    with serving(tmp_path / "home", build("granitemoe", tmp_path / "model.gguf")) as daemon:
        assert [bool(cached_tokens_as(user_id)) for user_id in (0, 65534, 0, 65534)] == [False, False, True, True]


def test_with_the_cache_off_nothing_is_written(tmp_path):
    with serving(tmp_path / "home", build("granitemoe", tmp_path / "model.gguf"), "--cache", " OFF") as daemon:
        assert [ask(daemon, user("a" * 600))[1] == 1 for _ in range(2)] == [False, True]
    assert not list((tmp_path / "home").glob("cache*"))


def test_a_kill_while_pages_are_written_leaves_a_cache_that_opens(tmp_path):
    model = build("granitemoe", tmp_path / "model.gguf")
    with Home(tmp_path / "home") as home:
        for length in (1700, 1900):
            daemon = home.up(model)
            [engine] = home.engines()
            assert ask(daemon, user("a" * length))[1] > 0
            eventually(lambda: list(home.path.glob("cache/*.page")))
            for pid in (engine, daemon.process.pid):
                os.kill(pid, signal.SIGKILL)
            daemon.process.communicate()
        daemon = home.up(model)
        assert ask(daemon, user("a" * 1900))[1] < 1900
        daemon.stop_quietly()


def test_a_full_queue_answers_429_and_loses_no_other_request(tmp_path):
    async def flood(url):
        body = {"messages": user("Hi"), "max_tokens": 2000, "ignore_eos": True, "stream": True}
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=120, limits=httpx.Limits()) as client:
            request = client.build_request("POST", "/v1/chat/completions", json=body)
            return await asyncio.gather(*(client.send(request, stream=True) for _ in range(MAX_WAITING + 20)))

    with serving(tmp_path / "home", build("granitemoe", tmp_path / "model.gguf"), "--parallel", 1) as daemon:
        answers = asyncio.run(flood(daemon.url))
        refused = [answer for answer in answers if answer.status_code != 200]
        assert 0 < len(refused) < 20
        assert all(answer.status_code == 429 and answer.headers["retry-after"].isdigit() for answer in refused)
        eventually(lambda: daemon.post().status_code == 200)
