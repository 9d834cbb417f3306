"""/v1/embeddings, from all-MiniLM-L6-v2 beside a tiny chat model."""

import os
import shutil
import signal
import socket
from dataclasses import replace
from functools import partial

import httpx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeserve.api.openai.embeddings import MAX_INPUTS
from edgeserve.engine.embedding.records import groups
from tests.api.daemons import Home, eventually, serving
from tests.models import mock_hub
from tests.support.tiny_families import FAMILIES
from tests.support.tiny_models import build

TEXTS = [
    "A cat sits on the mat.",
    "Crème brûlée in 東京, twice!\r\n",
    "",
    "The engine keeps every expert that it needs in memory. " * 40,
    *(f"{count} kittens rest on a rug." for count in range(40)),
]
# With [CLS] and [SEP], the 512 tokens that the model can read.
LONGEST = "word " * 510


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return build("qwen3moe", tmp_path_factory.mktemp("tiny") / "tiny.gguf")


@pytest.fixture(scope="module")
def server(minilm, tiny, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("home"), tiny, "--embedding-model", minilm / "minilm.gguf") as daemon:
        yield daemon


@pytest.fixture
def home(tmp_path):
    with Home(tmp_path / "node") as home:
        yield home


def post(daemon, sent="Hello", **fields):
    return daemon.http.post("/v1/embeddings", json={"input": sent} | fields)


def vectors(daemon, sent="Hello", **fields):
    return np.array([entry["embedding"] for entry in post(daemon, sent, **fields).raise_for_status().json()["data"]])


def refusal(response, status):
    assert response.status_code == status
    return response.json()["error"]


def install(home, repository, file):
    (folder := home.path / "models/downloads" / repository).mkdir(parents=True)
    return shutil.copy(file, folder / "model-F16.gguf")


def test_vectors_and_usage_match_transformers(server, minilm, request):
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(minilm)(TEXTS).input_ids
    reference = AutoModel.from_pretrained(minilm)
    # Its threads spin while they wait for each other, which takes minutes on a busy machine.
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    with torch.inference_mode():
        expected = [reference(torch.tensor([ids])).last_hidden_state[0].mean(0) for ids in tokens]
    expected = torch.nn.functional.normalize(torch.stack(expected)).numpy()

    # The SDK asks for base64 by itself. Strict validation would take that for a wrong type.
    sdk = server.sdk.with_options(_extra_kwargs={"_strict_response_validation": False})
    answer = sdk.embeddings.create(model="minilm", input=TEXTS)
    floats = server.sdk.embeddings.create(model="minilm", input=TEXTS, encoding_format="float")
    assert answer.to_dict() == floats.to_dict()
    assert [entry.index for entry in answer.data] == list(range(len(TEXTS)))
    assert answer.usage.prompt_tokens == answer.usage.total_tokens == sum(map(len, tokens))
    found = np.array([entry.embedding for entry in answer.data])
    np.testing.assert_allclose(found, expected, atol=2e-3)
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), 1, atol=1e-6)

    for sent in (tokens[0], tokens[0][1:-1], [tokens[0]], TEXTS[0]):
        np.testing.assert_allclose(vectors(server, sent), found[:1], atol=1e-3)


def test_fewer_dimensions_are_the_first_ones_normalised(server):
    start = vectors(server)[0, :64]
    np.testing.assert_allclose(vectors(server, dimensions=64)[0], start / np.linalg.norm(start), atol=1e-6)


def test_a_long_input_is_refused_and_never_cut(server):
    assert post(server, LONGEST).json()["usage"]["prompt_tokens"] == 512
    for sent, size in [(LONGEST + "more", "513 tokens"), ([2000] * 511, "513 tokens"), ("x" * 10**7, "characters")]:
        error = refusal(post(server, ["Fine", sent]), 400)
        assert (error["code"], error["param"]) == ("context_length_exceeded", "input[1]")
        assert size in error["message"] and "512" in error["message"]


def test_control_tokens_in_a_text_stay_text(server):
    assert (vectors(server, "a [SEP] b") == vectors(server, "a [ sep ] b")).all()


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        *(({"input": sent}, "input") for sent in (None, [], [[]], 5, [1, "a"], [True], [[1.5]], [None], {})),
        ({"input": ["a"] * (MAX_INPUTS + 1)}, "input"),
        *(({"input": [token]}, "input[0]") for token in (-1, 30522, 10**30)),
        ({"input": [2000], "model": "text-embedding-3-small"}, "input"),
        *(({"dimensions": count}, "dimensions") for count in (0, 385)),
        ({"encoding_format": "int8"}, "encoding_format"),
    ],
)
def test_a_bad_field_is_named(server, fields, param):
    assert refusal(post(server, **fields), 400)["param"] == param


def test_names(server):
    for name in ("", "MiniLM", "text-embedding-3-small", "Text-Embedding-Ada-002"):
        assert post(server, model=name).json()["model"] == "minilm"
    assert "'minilm'" in refusal(post(server, model="text-embedding-nomic"), 404)["message"]
    for response in (
        *(post(server, model=name) for name in ("tiny", "gpt-4o")),
        *(server.post(model=name, stream=True) for name in ("minilm", "text-embedding-3-large")),
    ):
        assert refusal(response, 400)["code"] == "wrong_model_kind"
    assert server.post().json()["model"] == server.status()["model"]["name"] == "tiny"
    assert [(model.id, model.kind) for model in server.sdk.models.list()] == [("tiny", "chat"), ("minilm", "embedding")]
    assert "up to 512 tokens" in server.home.run("status").stdout


def test_a_short_request_passes_a_long_one_and_a_client_may_leave(server):
    expected = vectors(server)
    body = httpx.Request("POST", server.url, json={"input": [LONGEST] * MAX_INPUTS}).content
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as leaver:
        leaver.sendall(b"POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body))
        leaver.sendall(body)
        eventually(lambda: server.status()["embedding_models"][0]["unused_seconds"] is None)
        assert (vectors(server) == expected).all()
        assert server.status()["embedding_models"][0]["unused_seconds"] is None
    assert (vectors(server) == expected).all()
    [report] = eventually(lambda: [m for m in server.status()["embedding_models"] if m["unused_seconds"]])
    assert report["resident_bytes"] <= report["needed_bytes"]


def test_alone_it_survives_a_crash_is_unloaded_and_is_no_chat_model(home, minilm):
    daemon = home.up(minilm / "minilm.gguf", "--unload-after", "2s")
    expected = vectors(daemon, TEXTS)
    # The daemon kills a process that is suspended while a request waits for it.
    os.kill(daemon.status()["embedding_models"][0]["pid"], signal.SIGSTOP)
    assert (vectors(daemon, TEXTS) == expected).all()
    assert daemon.status()["embedding_models"][0]["restarts"] == 1
    assert refusal(daemon.post(), 503)["code"] == "model_not_loaded"
    assert not (home.path / "last-model").exists()
    eventually(lambda: len(home.processes()) == 1)
    assert (vectors(daemon, TEXTS) == expected).all()

    assert home.run("memory", "200MB").returncode == 0
    assert "does not fit" in refusal(post(daemon), 503)["message"]
    assert daemon.status()["embedding_models"] == []


def test_a_pulled_model_is_found_and_a_second_never_takes_its_place(home, minilm, tmp_path, monkeypatch):
    daemon = home.up()
    assert "--embedding-model" in refusal(post(daemon), 404)["message"]
    with mock_hub.serving(tmp_path, monkeypatch) as hub:
        hub.repositories["maker/mini-GGUF"] = {"mini.f16.gguf": (minilm / "minilm.gguf").read_bytes()}
        home.env |= {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
        assert home.run("pull", "maker/mini-GGUF").returncode == 0
    other = install(home, "maker/other", minilm / "minilm.gguf")
    assert "'maker/other:F16'" in refusal(post(daemon), 400)["message"]
    other.unlink()
    assert post(daemon, model="text-embedding-3-small").json()["model"] == "maker/mini-GGUF:F16"
    shutil.copy(minilm / "minilm.gguf", other)
    assert post(daemon, model="maker/other:F16").json()["model"] == "maker/other:F16"
    assert post(daemon, model="text-embedding-3-small").json()["model"] == "maker/mini-GGUF:F16"
    assert refusal(daemon.post(model="gpt-4o"), 503)["code"] == "model_not_loaded"


def test_a_decoder_pools_as_its_file_says(home, tmp_path, monkeypatch):
    """As Qwen3-Embedding does: with a KV cache, which must not carry one input into the next."""
    for name, pooling in {"first": 2, "last": 3, "reranker": 4}.items():
        keys = FAMILIES["llama"].keys(None) | {"pooling_type": pooling}
        monkeypatch.setitem(FAMILIES, name, replace(FAMILIES["llama"], keys=lambda _, keys=keys: keys))
        install(home, f"maker/{name}", build(name, tmp_path / f"{name}.gguf", "F16"))
    daemon, inputs = home.up(), [[5, 6, 7], [5, 8], [5, 6, 7]]
    first, last = (vectors(daemon, inputs, model=f"maker/{name}:F16") for name in ("first", "last"))
    np.testing.assert_allclose(first, first[[1, 2, 0]], atol=1e-3)
    np.testing.assert_allclose(last[0], last[2], atol=1e-3)
    np.testing.assert_allclose(last[1:2], vectors(daemon, inputs[1], model="maker/last:F16"), atol=1e-3)
    assert last[0] @ last[1] < 0.9
    assert "reranker" in refusal(post(daemon, model="maker/reranker:F16"), 503)["message"]
    assert "empty" in refusal(post(daemon, "", model="maker/last:F16"), 400)["message"]


def test_a_chat_model_is_refused_as_the_embedding_model(home, tiny):
    assert "not an embedding model" in home.run("up", "--embedding-model", tiny).stderr


@given(st.lists(st.text(max_size=12)))
def test_groups_keep_the_order_and_their_limits(items):
    made = list(groups(items, 10, 3))
    assert [item for group in made for item in group] == items
    assert all(len(group) == 1 or (1 < len(group) <= 3 and sum(map(len, group)) <= 10) for group in made)
