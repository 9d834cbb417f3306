"""`edgeserve up` with Granite, and a ggml RPC server on loopback that stands in for a GPU."""

import json
import time
from contextlib import contextmanager

import pytest

from edgeserve.placement.profile import figures, measured_gpus, shelf
from edgeserve.placement.profile.gpus import found_gpus
from edgeserve.placement.profile.ledger import renewed
from edgeserve.placement.shape.reading import read_shape
from tests.api.daemons import Home, eventually, user
from tests.placement.samples import GB, MB
from tests.support.gpus import stand_in
from tests.support.tiny_models import build

COUNT = "".join(f"{number}, " for number in range(1, 13)).strip()
STORY = "The old lighthouse stands on a grey rock, and gulls circle it from dawn until dusk. "


@contextmanager
def fast(gpu):
    """Planned for with a card's speeds. By its own it would be given no cache."""
    [seen] = found_gpus([gpu.name])
    rates = {figures.MEMORY: 5e11, figures.decode(1): 4e11, figures.prompt(1): 2e13, figures.UPLOAD: 25e9}
    file = shelf.gpu_file(seen.name, seen.description)
    shelf.save(file, renewed(None, rates | {figures.ROUND_TRIPS: 1e6, figures.DRIVER_RAM: 1}, time.time()))
    try:
        yield gpu
    finally:
        file.unlink()


def ask(daemon, question, **fields):
    return daemon.post(messages=user(question), temperature=0, max_tokens=12, **fields).json()


def owner(home):
    return {"Authorization": f"Bearer {(home.path / 'daemon.token').read_text()}"}


def generated_tokens(daemon):
    return daemon.status()["requests"][0]["generated_tokens"]


def answer(reply):
    return reply["choices"][0]["message"]["content"]


def test_granite_answers_from_three_tiers_through_resizes_and_the_loss_of_the_gpu(granite, tmp_path):
    with stand_in(tmp_path, 2 * GB) as gpu, fast(gpu), Home(tmp_path / "node") as home:
        # Whatever the machine's rates make of them, these two bounds cannot hold all the experts.
        options = "--gpus", gpu.name, "--gpu-memory", "700MB", "--memory", "800MB", "--context", "1024"
        daemon = home.up(granite, *options)
        question = STORY * 8 + "What is the capital of France?"
        assert "Paris" in answer(ask(daemon, question))
        status = daemon.status()
        [share] = status["gpus"]
        assert len(share["layers"]) == 24 and status["plan"]["context_bytes"]["ram"] == 0
        assert min(status["plan"]["expert_bytes"].values()) > 0
        assert min(status["store"][key] for key in ("ram_bytes", "ssd_bytes", "misses")) > 0
        assert share["uploads"] and gpu.held_bytes <= 700 * MB
        uploads = ("gpu_expert_uploads_total", *sorted([gpu.name, status["model"]["name"]]))
        assert daemon.metrics()[uploads] == share["uploads"]
        assert sum(process.memory_info().rss for process in home.processes()) <= 800 * MB

        body = {"prompt": COUNT, "temperature": 0, "max_tokens": 900, "stream": True}
        stream = daemon.http.send(daemon.http.build_request("POST", "/v1/completions", json=body), stream=True)
        pieces = (json.loads(line[5:])["choices"][0]["text"] for line in stream.iter_lines() if line)
        text = next(filter(None, pieces))
        assert daemon.http.post("/edgeserve/gpu-memory", json={"bound_bytes": 640 * MB}, headers=owner(home)).is_success
        resized = generated_tokens(daemon)
        eventually(lambda: generated_tokens(daemon) > resized + 4)
        assert daemon.status()["gpus"][0]["needed_bytes"] <= 640 * MB < share["needed_bytes"]
        gpu.lose()
        eventually(lambda: not daemon.status()["gpus"])
        assert daemon.metrics()[uploads] >= share["uploads"]
        # No token of it has more than two characters.
        past_the_loss = generated_tokens(daemon) + 20
        while len(text) < 2 * past_the_loss:
            text += next(pieces)
        stream.close()
        numbers = [int(number) for number in text.split(",")[:-1]]
        assert numbers == list(range(13, 13 + len(numbers))) and len(numbers) > 10
        reply = ask(daemon, question)
        assert "Paris" in answer(reply) and reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 128
        assert not daemon.status()["gpus"]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return build("granitemoe", tmp_path_factory.mktemp("small") / "model.gguf", "Q8_0", layers=8, expert_width=1024)


def test_a_failed_allocation_leads_to_a_smaller_plan(small, tmp_path):
    with stand_in(tmp_path, GB) as gpu, fast(gpu), Home(tmp_path / "node") as home:
        gpu.play(0, hidden_bytes=GB - read_shape(small).expert_bytes)
        daemon = home.up(small, "--gpus", gpu.name, "--context", "256")
        status = daemon.status()
        assert [replan["reason"] for replan in status["replans"]] == [f"The engine did not start on {gpu.name}."]
        assert status["gpus"] and daemon.post().status_code == 200
        assert gpu.name in home.run("status").stdout and "up to" in home.run("plan", small, "--gpus", gpu.name).stdout
        assert home.run("memory", "--gpu", "0").returncode == 0
        assert not daemon.status()["gpus"] and daemon.post().status_code == 200
        assert [seen.free_bytes for seen in found_gpus([gpu.name])] == [GB]


def test_a_gpu_is_given_up_to_a_game_and_taken_back(small, tmp_path):
    def held_bytes():
        status = daemon.status()
        return sum(share["needed_bytes"] for share in status["gpus"]) if status["engine"]["is_running"] else None

    with stand_in(tmp_path, GB) as gpu, fast(gpu), Home(tmp_path / "node") as home:
        daemon = home.up(small, "--gpus", gpu.name, "--context", "256")
        whole = held_bytes()
        gpu.play(GB - gpu.held_bytes)
        eventually(lambda: held_bytes() == 0)
        assert daemon.post().status_code == 200
        gpu.play(0)
        eventually(lambda: held_bytes() == whole)
        assert [replan["reason"][:4] for replan in daemon.status()["replans"]] == ["Less", "More"]


def test_a_gpu_is_measured_once_and_one_that_is_away_is_not_listed(tmp_path):
    with stand_in(tmp_path, 120 * MB) as gpu:
        [seen] = found_gpus([gpu.name, "cuda7"])
        try:
            [measured] = measured_gpus([seen], GB)
            assert measured_gpus([seen], GB) == [measured]
        finally:
            shelf.gpu_file(seen.name, seen.description).unlink(missing_ok=True)
    assert (seen.total_bytes, seen.free_bytes, measured.pins) == (120 * MB, 120 * MB, False)
    # No CPU core reaches these, so a measurement that does has not waited for the work.
    assert max(measured.upload_bytes_per_s, measured.bytes_per_s) < 2e11 and measured.rate.products_per_s < 5e12
    assert found_gpus([gpu.name]) == []
