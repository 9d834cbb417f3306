"""/metrics and the logs, through the deaths and unloadings of a daemon that runs for long."""

import logging
import os
import signal
import sys
from itertools import pairwise

from edgeserve import logs
from edgeserve.up.log import start_logging
from tests.api.daemons import eventually


def counters(samples):
    return {key: value for key, value in samples.items() if key[0].endswith(("_total", "_count", "_sum", "_bucket"))}


def expert_uses(samples):
    return samples["expert_hits_total", "first"] + samples["expert_misses_total", "first"]


def test_counters_only_rise_and_the_engines_log_stays_short(home, first):
    daemon, history = home.up(first, "--context", "1k"), []

    def ask():
        usage = daemon.post(max_tokens=5, ignore_eos=True).json()["usage"]
        history.append(daemon.metrics())
        return usage

    usage = ask()
    assert history[0]["prompt_tokens_total", "first"] == usage["prompt_tokens"]
    assert expert_uses(history[0]) == expert_uses(daemon.metrics()) == daemon.status()["experts"]["uses"] > 0
    assert history[0]["context_tokens", "first"] == 1024

    os.kill(daemon.status()["engine"]["pid"], signal.SIGKILL)
    ask()
    assert expert_uses(history[1]) == expert_uses(history[0]) + daemon.status()["experts"]["uses"]

    # A file that has changed is unloaded, and loaded afresh.
    os.utime(first)
    ask()
    assert expert_uses(history[2]) == expert_uses(history[1]) + daemon.status()["experts"]["uses"]
    for before, after in pairwise(history):
        assert all(after[key] >= value for key, value in counters(before).items())

    daemon.post(model="chosen by a client")
    daemon.http.get("/chosen-by-a-client")
    last = daemon.metrics()
    assert last.keys() == history[2].keys()
    assert (last["engine_restarts_total", "first"], last["generated_tokens_total", "first"]) == (1, 15)
    assert last["requests_total", "/v1/chat/completions", "done", "first"] == 3
    assert last["time_to_first_token_seconds_count", "first"] == 3

    log = home.path / "engine.log"
    with log.open("ab") as engine:
        engine.write(b"a line\n" * logs.MOST_BYTES)
        engine.flush()
        eventually(lambda: log.with_suffix(".log.1").exists())
        engine.write(b"next\n")
    assert log.read_bytes() == b"next\n"


def test_the_daemons_own_messages_rotate_its_log(edgeserve_home, monkeypatch):
    monkeypatch.setattr(logs, "MOST_BYTES", 100)
    monkeypatch.setattr(logging.root, "handlers", [])
    edgeserve_home.mkdir()
    (foreign := edgeserve_home / "train.log").write_bytes(b"x" * 3_000_000)
    with (edgeserve_home / "daemon.log").open("a") as log:
        monkeypatch.setattr(sys, "stderr", log)
        start_logging()
        for number in range(100):
            logging.warning("message %d", number)
    assert foreign.stat().st_size == 3_000_000
    older, newer = ((edgeserve_home / name).read_text() for name in ("daemon.log.1", "daemon.log"))
    lines = (older + newer).splitlines()
    assert 50 < len(older) <= 100 and len(newer) < 120
    assert lines == [f"message {number}" for number in range(100 - len(lines), 100)]
