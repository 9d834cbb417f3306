import json
import socket

import pytest

from edgeserve.cli.bench.command import describe_report
from edgeserve.cli.bench.measure import Answer, Plan, Run, Server, calibrate, measure, speeds
from edgeserve.errors import UserError
from tests.api.daemons import serving
from tests.support.tiny_models import build


def test_cached_tokens_and_the_first_token_do_not_count():
    two_tokens_a_chunk = Answer(10, [12, 13, 14], 14, prompt_tokens=500, cached_tokens=100, generated_tokens=5)
    assert speeds([two_tokens_a_chunk]) == Run(500, 100, prompt_speed=200, decode_speed=2)


def test_decode_counts_only_while_all_clients_decode():
    early = Answer(0, [1, 4, 5, 6], 6, 100, 0, 4)
    late = Answer(0, [4, 5, 6, 6.1], 6.1, 100, 0, 4)
    assert speeds([early, late]) == Run(100, 0, prompt_speed=50, decode_speed=2)
    with pytest.raises(UserError, match="never all decoded"):
        speeds([early, Answer(0, [7, 8], 8, 100, 0, 2)])


@pytest.mark.parametrize("target", [0, 64, 512, 8192])
def test_calibration_comes_close_from_below(target):
    def count(words):
        return 60 + int(words * 1.37)

    assert 0.98 * target - 1 <= count(calibrate(count, target)) <= max(target, 60)


def test_runs_alternate_and_both_servers_get_the_same_fresh_prompts(monkeypatch):
    asked = []

    def ask(server, text, max_tokens):
        if max_tokens == 3:
            asked.append((server.url, text))
        pace = {"fast": 1, "slow": 2}[server.url]
        return Answer(0, [pace, 2 * pace], 2 * pace, len(text.split()), 0, max_tokens)

    monkeypatch.setattr(Server, "at", lambda url: Server(url, "model"))
    monkeypatch.setattr(Server, "ask", ask)
    [result] = measure(["fast", "slow"], Plan([200], generated_tokens=3, runs=3))["results"]
    urls, texts = zip(*asked, strict=True)
    assert urls == ("fast", "slow", "slow", "fast", "fast", "slow")
    assert texts[::2] == texts[1::2]
    assert len({text[:20] for text in texts}) == 3
    assert result["prompt_speed"]["ratio"] == result["decode_speed"]["ratio"] == {"median": 2, "min": 2, "max": 2}


def test_against_a_real_server(tmp_path):
    with serving(tmp_path / "node", build("qwen3moe", tmp_path / "tiny.gguf")) as daemon:
        options = ("--prompt", "128", "--tokens", "200", "--runs", "1", "--json")
        result = daemon.home.run("bench", "--against", f"{daemon.url}/v1/", *options)
    assert result.stderr == ""
    report = json.loads(result.stdout)
    [[ours], [theirs]] = report["results"][0]["runs"]
    assert ours["prompt_tokens"] == theirs["prompt_tokens"] == pytest.approx(128, abs=4)
    assert f"decode after {ours['prompt_tokens']}" in describe_report(report)


def test_a_server_that_is_not_there():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match="No usable answer"):
            measure([f"127.0.0.1:{closed.getsockname()[1]}"], Plan())
