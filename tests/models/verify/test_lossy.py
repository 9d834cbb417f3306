import json

import pytest

from edgeserve.cli.verify import verify
from edgeserve.engine.llama import sequences
from edgeserve.errors import UserError
from edgeserve.kv import vault
from edgeserve.models.verify import recall
from edgeserve.models.verify.haystacks import Haystack
from tests.engine.cores import opened
from tests.engine.test_sliding import WINDOW, errors, reference
from tests.support.tiny_models import build

SHORT = {"tokens": "64", "lossy": True, "context": "512"}


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("EDGESERVE_THREADS", "1")


def model(family, folder):
    return build(family, folder / "model.gguf", "F16", expert_width=64, vocabulary_size=320)


@pytest.mark.parametrize("window", [None, WINDOW])
def test_the_logits_are_those_of_a_plain_transformer(window, tmp_path):
    with opened(path := model("llama", tmp_path)) as bench, bench.core.context.with_outputs(16):
        tokens, prompt = bench.turn(0, 200), recall.PROMPT_TOKENS
        reader = recall.Reader(bench.core, Haystack(tokens, range(150, 180), []), window)
        found = [row.copy() for row in reader.logits()]
    expected = reference(path, tokens[:prompt], tokens[prompt:], window or 2048)[150 - prompt :]
    assert errors(found, expected).max() < 0.01


def test_each_option_is_compared_with_the_exact_model(tmp_path, capsys):
    verify(str(model("qwen35moe", tmp_path)), **SHORT, only="Q8_0, sliding", window="100")
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("64 tokens after a text of 512.") and "keeps 100 tokens" in lines[0]
    rows = {line[:20].strip(): line[20:].split() for line in lines[3:]}
    assert list(rows) == ["exact", "--kv-type q8_0", "--attention sliding"]
    exact, rounded, sliding = ((float(row[0][:-1]), float(row[1])) for row in rows.values())
    assert exact == (1, 0) and rounded[0] == 1.9 and 3 < sliding[0] < 4
    assert rounded[1] < 0.01 < sliding[1]
    assert not list(vault.stored_files())


def test_what_a_model_cannot_have_is_not_reported_as_free(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sequences, "_SAVED_WHOLE", {"llama"})
    verify(str(model("llama", tmp_path)), **SHORT, only="codec,sliding", as_json=True)
    exact, codec, sliding = json.loads(capsys.readouterr().out)["options"].values()
    assert exact["perplexity"] > 1 and codec is sliding is None


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"reference": "org/repo"}, "leave out --reference"),
        ({"only": "zip"}, "some of q8_0, codec, sparse, sliding"),
        ({"context": "0"}, "512 or more"),
        ({"context": "long"}, "not valid for --context"),
        ({"context": "4k"}, "trained for 2048"),
        ({"window": "2"}, "--window"),
        ({"lossy": False}, "add --lossy"),
    ],
)
def test_refusals(options, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        verify(str(model("llama", tmp_path)), **SHORT | options)
