"""Two real daemons on loopback. Ash splits "one" with birch, birch has ash run "two", and only birch has "three".

Birch is set to sliding attention.
"""

import re
import shutil

import numpy as np
import openai
import psutil
import pytest

from tests.api.daemons import eventually, user
from tests.daemon.team.streams import counting, counts_right, freezer, report, runs_on, worker_of
from tests.support.pools import paired_daemons
from tests.support.tiny_models import build

THREE = "maker/three:Q4_K_M"


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pool")
    one, two, three = (
        build("qwen3moe", folder / f"{name}.gguf", seed=seed, context=4096)
        for seed, name in enumerate(["one", "two", "three"])
    )
    for node, name, file in (("ash", "other/two", two), ("birch", "maker/three", three)):
        (place := folder / node / "models/downloads" / name).mkdir(parents=True)
        shutil.copy(file, place / f"{file.stem}-Q4_K_M.gguf")
    # So that ash cannot take a copy of "three".
    (folder / "ash/models/downloads/maker").touch()
    sliding = "--attention", "sliding", "--window", 32
    # Only single tokens give a measured speed, by which the tests see that an engine has taken a stream over.
    plain = "--speculate", "off"
    options = [(one, "--split", "birch:1-1", *plain), (two, "--split", "ash:all", *sliding, *plain)]
    with paired_daemons(folder, options) as daemons:
        yield daemons
        for daemon in daemons:
            daemon.process.terminate()
            assert "Traceback" not in daemon.process.communicate()[1]
            assert not daemon.home.processes()


def test_plan_shows_the_running_daemons_peers(nodes):
    ash, _ = nodes
    model = runs_on(ash, "one", ["ash", "birch"])["model"]["path"]
    text = ash.home.run("plan", model, "--split", "birch:1").stdout
    assert "Engine    on ash" in text and re.search(r"\nbirch .* Mbit/s.* layer 1\n", text)


def test_a_peer_runs_whole_requests_as_if_they_were_its_own(nodes):
    ash, birch = nodes
    assert runs_on(birch, "two", ["ash"])["engine"]["pid"] is None
    request = {"max_tokens": 20, "seed": 1, "logprobs": True, "top_logprobs": 3, "logit_bias": {"7": 2.5}}
    there = ash.post(model="other/two:Q4_K_M", **request).json()
    here = birch.post(model="two", **request).json()
    assert here["choices"] == there["choices"] and len(here["choices"][0]["logprobs"]["content"]) > 5
    assert here["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    stranger = birch.sdk.with_options(api_key="another").chat.completions.create(
        model="two", messages=user("Hi"), max_tokens=1
    )
    assert stranger.usage.prompt_tokens_details.cached_tokens == 0

    before = report(birch, "two")["experts"]["uses"]
    birch.endless_stream().close()
    eventually(lambda: not report(ash, "other/two:Q4_K_M")["engine"]["running"])
    # Each token uses 4 experts in each of 2 layers.
    assert 0 < report(birch, "two")["experts"]["uses"] - before < 8 * 4000


def test_streams_outlast_a_frozen_engine_whose_daemon_answers(nodes):
    ash, birch = nodes
    runs_on(birch, "two", ["ash"])
    assert birch.post(model="two", max_tokens=1).is_success
    engine = psutil.Process(report(ash, "other/two:Q4_K_M")["engine"]["pid"])
    with freezer([engine]) as freeze:
        counts_right(counting(birch, "two"), freeze)
        assert not engine.is_running() and report(ash, "other/two:Q4_K_M")["engine"]["restarts"] == 1


def test_streams_outlast_a_frozen_peer_which_is_used_again_when_it_wakes(nodes):
    ash, birch = nodes
    runs_on(birch, "two", ["ash"])
    with freezer(ash.home.processes()) as freeze:
        counts_right(counting(birch, "two"), freeze)
        after = runs_on(birch, "two", ["birch"])
        assert after["speed"]["decode"]["measured"] and after["replans"][-1]["reason"] == "ash is out of reach."
    runs_on(birch, "two", ["ash"])


def test_with_no_plan_left_a_stream_ends_in_an_error_and_the_next_request_plans_again(nodes):
    ash, birch = nodes
    eventually(lambda: THREE in [model.id for model in ash.sdk.models.list()])
    eventually(lambda: not any(peer["left_out"] for peer in ash.status()["pool"]["peers"]))
    with freezer(birch.home.processes()) as freeze:
        with pytest.raises(openai.APIError, match="birch is out of reach"):
            counts_right(counting(ash, THREE), freeze)
        assert ash.post(model=THREE).status_code == 503
    eventually(lambda: ash.status()["pool"]["peers"][0]["alive"])
    assert ash.post(model=THREE).is_success and report(ash, THREE)["plan"]["nodes"] == ["birch"]


def test_attention_is_that_of_the_node_that_was_asked_wherever_the_model_runs(nodes):
    def logprobs(daemon, model):
        request = {"max_tokens": 60, "seed": 1, "logprobs": True, "logit_bias": {"65": 100}}
        return [
            token["logprob"]
            for token in daemon.post(model=model, **request).json()["choices"][0]["logprobs"]["content"]
        ]

    ash, birch = nodes
    runs_on(birch, "two", ["ash"])
    for on_ash, on_birch in (("other/two:Q4_K_M", "two"), (THREE, THREE)):
        lost = np.abs(np.subtract(logprobs(ash, on_ash), logprobs(birch, on_birch)))
        assert lost[:36].mean() < lost[36:].mean() / 3
    assert report(ash, THREE)["plan"]["nodes"] == ["birch"]
    assert not ash.status()["lossy"] and "--attention sliding --window 32" in birch.home.run("status").stdout


def test_streams_outlast_a_killed_worker_and_none_is_blamed(nodes):
    ash, birch = nodes
    runs_on(ash, "one", ["ash", "birch"])
    assert "layers 1-1 on birch" in ash.home.run("status").stdout
    assert birch.status()["pool"]["peers"][0]["lent_bytes"]
    first, second = counting(ash, "one"), counting(ash, "one")
    counts_right(first, worker_of(birch).kill)
    counts_right(second)
    after = report(ash, "one")
    assert after["engine"]["restarts"] == 0 and after["plan"]["nodes"] == ["ash"]
    assert after["speed"]["decode"]["measured"] and "worker on birch" in ash.home.run("status").stdout
    assert not birch.status()["pool"]["peers"][0]["lent_bytes"]
