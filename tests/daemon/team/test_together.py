"""The SSD tier, a peer, drafts, cached pages, a grammar and eight clients, all at once."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

from edgeserve.daemon.access.token import TOKEN
from edgeserve.placement.memory.machine import server_bytes
from tests.api.daemons import Home, eventually, user
from tests.daemon.team.streams import runs_on
from tests.support.lan import pair
from tests.support.pools import on_loopback
from tests.support.tiny_models import build

CLIENTS, SHARED = 8, "The old lighthouse stands on a grey rock, and gulls circle it from dawn until dusk. " * 4


def ask(daemon, client, key="ours"):
    """The log probabilities of the answer's digits, and how many of the prompt's tokens were cached."""
    line = ",".join(str(100 * client + number) for number in range(100, 110))
    body = {"messages": [{"role": "system", "content": SHARED}, *user(f"Copy {line}")], "temperature": 0}
    body |= {"response_format": {"type": "json_schema", "json_schema": {"name": "line", "schema": {"const": line}}}}
    answer = daemon.http.post("/v1/chat/completions", json=body | {"logprobs": True}, headers={"x-api-key": key}).json()
    [choice] = answer["choices"]
    assert json.loads(choice["message"]["content"]) == line
    digits = [token["logprob"] for token in choice["logprobs"]["content"] if token["token"].isdigit()]
    return np.array(digits), answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def all_ask(daemon):
    with ThreadPoolExecutor(CLIENTS) as clients:
        return list(clients.map(lambda client: ask(daemon, client), range(CLIENTS)))


def test_all_features_together_answer_as_a_plain_engine_does(tmp_path):
    model = build("qwen3moe", tmp_path / "wide.gguf", "F16", layers=6, experts=32, experts_used=2, context=4096)
    with Home(tmp_path / "ash") as here, Home(tmp_path / "birch") as there:
        ash = on_loopback(here, "ash").up(model, "--split", "birch:5")
        birch = on_loopback(there, "birch").up(model, "--split", "none", "--speculate", "off", "--cache", "off")
        pair(ash, birch)
        least = server_bytes(models=1) + runs_on(ash, "wide", ["ash", "birch"])["plan"]["floor_bytes"]
        owner = {"Authorization": f"Bearer {(here.path / TOKEN).read_text()}"}
        ash.http.post("/edgeserve/memory", json={"bound_bytes": least}, headers=owner).raise_for_status()
        ask(ash, CLIENTS)
        eventually(lambda: any(here.path.glob("cache/*.page")))
        # The next engine has nothing but the pages on disk.
        psutil.Process(ash.status()["engine"]["pid"]).kill()
        answers = all_ask(ash)

        def was_all_at_work():
            """Who shares a batch, and whether a draft pays, depend on timing."""
            status = ash.status()
            return status["engine"]["widest_batch"] == CLIENTS and status["drafts"]["accepted"] and status

        status = eventually(lambda: was_all_at_work() or not all_ask(ash))
        assert status["plan"]["nodes"] == ["ash", "birch"] and status["engine"]["restarts"] == 1
        assert status["store"]["ssd_bytes"] and status["store"]["misses"]
        plain = [ask(birch, client, "another")[0] for client in range(CLIENTS)]
        for client, (digits, cached) in enumerate(answers):
            own, neighbours = (np.median(np.abs(digits - plain[index])) for index in (client, client - 1))
            assert cached >= 256 and own < 0.05 < neighbours
