import json
import re

import pytest
from typer.testing import CliRunner

from edgeserve.cli.main import app
from edgeserve.engine.llama import quantise
from edgeserve.errors import UserError
from edgeserve.sizes import byte_count
from tests.models.mock_hub import serving
from tests.models.samples import contents
from tests.support.tiny_models import build


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(tmp_path, monkeypatch) as running:
        yield running


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("builds")
    exact = build("qwen3moe", folder / "m-F16.gguf", "F16", layers=1, expert_width=2048)
    for quant in ("Q8_0", "Q4_0"):
        quantise(exact, folder / f"m-{quant}.gguf", quant)
    return folder


def run(*arguments):
    return CliRunner().invoke(app, ["plan", *map(str, arguments)], catch_exceptions=False)


def report(*arguments):
    return json.loads(run(*arguments, "--json").stdout)


def refusal(*arguments):
    with pytest.raises(UserError) as raised:
        run(*arguments)
    return str(raised.value)


def ram_bytes(plan):
    parts = ("trunk", "table", "context", "working", "expert")
    return plan["server_bytes"] + sum(plan[f"{part}_bytes"]["ram"] for part in parts)


def test_granite_in_little_memory(granite, edgeserve_home):
    edgeserve_home.mkdir()
    (edgeserve_home / "config.toml").write_text('memory = "1 gb"\ncontext = "4k"')
    plan = report(granite)
    assert (plan["context_tokens"], len(plan["nodes"]), plan["expert_bytes"]["gpu"]) == (4096, 1, 0)
    assert ram_bytes(plan) == 10**9 and 0 < plan["expert_bytes"]["ssd"] < 730e6
    assert plan["short"]["decode"]["tokens_per_s"] > plan["full"]["decode"]["tokens_per_s"] > 0
    text = run(granite, "--context", "2k").stdout
    assert "2,048 tokens" in text and re.search(r"Decode after 256 tokens +[\d.]+ +reading", text)


def test_what_if(granite):
    plan = report(granite, "--assume", "gpu=8GB,ram=320GB")
    assert plan["assumed"] == {"gpus": [8 * 10**9], "ram": 320 * 10**9} and plan["memory_bytes"] > 300e9
    assert plan["context_tokens"] == 65536 and plan["expert_bytes"]["gpu"] > 0 == plan["expert_bytes"]["ram"]
    text = run(granite, "--assume", "gpu=8GB").stdout
    assert "GPU0 (assumed)" in text and "24 layers, all experts of 24" in text and "not measured" in text


def test_what_if_there_were_a_peer(granite):
    options = granite, "--memory", "1GB", "--context", "4k", "--assume", "peer=64GB@10Gbit"
    plan = report(*options, "--split", "Assumed-1:12-23")
    [share] = plan["shares"]
    assert (plan["nodes"][1], share["start"], share["stop"], share["experts_only"]) == ("assumed-1", 12, 24, False)
    assert share["context_bytes"] == plan["context_bytes"]["ram"] == 12 * 4096 * 2048
    text = run(*options, "--split", "assumed-1:experts:0-11,absent:23").stdout
    assert re.search(r"assumed-1 .* 9,400 Mbit/s.* the experts of layers 0-11", text) and "absent stays here" in text
    assert "layers are 0-23" in refusal(*options, "--split", "assumed-1:12-24")


def test_a_repository_is_planned_without_a_download(hub, builds, edgeserve_home):
    hub.repositories["org/repo"] = contents(builds)
    remote, local = report("org/repo:q8_0", "--memory", "1GB"), report(builds / "m-Q8_0.gguf", "--memory", "1GB")
    assert (remote["model"]["name"], remote["model"]["path"]) == ("org/repo:Q8_0", None)
    assert (remote["expert_bytes"], remote["floor_bytes"]) == (local["expert_bytes"], local["floor_bytes"])
    assert hub.transfers == [("m-Q8_0.gguf", "bytes=0-262143")]
    assert not list(edgeserve_home.rglob("*.gguf*"))


def test_a_refusal_says_by_how_much_and_what_would_fit(hub, builds):
    hub.repositories["org/repo"] = contents(builds) | {"m-Q5_0.gguf": bytes(9 * 10**6)}
    options = ("--context", "1024", "--memory")
    wide = report("org/repo:F16", *options, "1GB")
    least = wide["floor_bytes"] + wide["server_bytes"]
    tight = report("org/repo:Q4_0", *options, "1GB")["floor_bytes"] + wide["server_bytes"]
    message = refusal("org/repo:F16", *options, tight)
    assert 0 <= byte_count(re.search(r"by ([\d.]+ \w+),", message)[1]) - (least - tight) < 10**5
    assert "org/repo:Q4_0" in message
    assert "no smaller quantisation fits" in refusal("org/repo:F16", *options, tight - 1)
    assert "look for its Q" in refusal(builds / "m-F16.gguf", *options, tight)


def test_bad_input_gets_one_sentence(hub):
    assert "No model is named" in refusal()
    assert "--assume" in refusal("granite-1b", "--assume", "tpu=1GB")
    hub.faults, hub.repositories["org/repo"] = ["drop"], {"m-Q4_0.gguf": b"GGUF" * 100}
    assert "Cannot reach 127.0.0.1" in refusal("org/repo")
