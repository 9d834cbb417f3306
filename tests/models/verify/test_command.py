import json
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import psutil
import pytest
import torch

from edgeserve.cli.verify import verify
from edgeserve.engine import isolated
from edgeserve.engine.isolated import call as call_in_child
from edgeserve.errors import UserError
from edgeserve.models import library
from edgeserve.models.convert import convert
from edgeserve.models.verify import candidate, reference
from tests.conftest import TEST_CACHE
from tests.support.tiny_checkpoints import make_checkpoint
from tests.support.tiny_models import build


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A checkpoint, and a bare GGUF of it."""
    folder, gguf = tmp_path_factory.mktemp("checkpoint"), tmp_path_factory.mktemp("bare") / "tiny.gguf"
    make_checkpoint("granitemoe", folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGESERVE_HOME", str(tmp_path_factory.mktemp("home")))
        convert(folder, gguf, "Q4_0")
    return str(folder), str(gguf)


def test_granite(granite, monkeypatch, capsys, request):
    """llama.cpp runs in real children. torch runs here, where it is imported already."""

    def call(function, *arguments):
        return (
            function(*arguments) if function.__module__ == reference.__name__ else call_in_child(function, *arguments)
        )

    monkeypatch.setattr(isolated, "call", call)
    monkeypatch.setenv("EDGESERVE_HOME", str(TEST_CACHE))
    # Beside other tests, a second thread mostly waits for the first.
    monkeypatch.setenv("EDGESERVE_THREADS", "1")
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    verify("granite-1b", tokens="64", as_json=True)
    report = json.loads(capsys.readouterr().out)
    assert report["passed"] and report["experts_on_own_kernels"]
    assert (report["tokens"], report["texts"], report["texts_tokenised_alike"]) == (64, 2, 2)
    assert list(report["modes"]) == ["prompt", "decode"]
    for mode in report["modes"].values():
        for engine in ("edgeserve", "llama_cpp"):
            assert 0.01 < mode[engine]["mean_kl"] < 0.2
            assert mode[engine]["top1_agreement"] > 0.7


def test_own_text_gives_the_same_however_it_was_saved(tiny, tmp_path, capsys):
    folder, gguf = tiny
    outputs = []
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n")):
        (tmp_path / "text").write_text("A line, naïvely repeated.\n" * 50, encoding=encoding, newline=newline)
        verify(gguf, folder, tmp_path / "text", "100")
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1]
    assert "100 tokens" in outputs[0]
    assert "1 of 1 texts" in outputs[0]


def test_worse_kernels_fail(tiny, monkeypatch, capsys):
    score = candidate.score

    def worse_decoding(options, passages, batch_tokens, reference):
        scores, ran = score(options, passages, batch_tokens, reference)
        spoil = options.own_kernels and batch_tokens == 1
        return replace(scores, kl=np.multiply(scores.kl, 2 if spoil else 1)), ran

    monkeypatch.setattr(candidate, "score", worse_decoding)
    with pytest.raises(UserError, match=r"times llama\.cpp's in decode:"):
        verify(tiny[0] + ":Q4_0", tokens="256", as_json=True)
    assert json.loads(capsys.readouterr().out)["passed"] is False


def test_another_models_checkpoint_fails(tiny, tmp_path):
    folder, gguf = tiny
    make_checkpoint("granitemoe", tmp_path / "other", seed=1)
    with pytest.raises(UserError, match="far from the reference"):
        verify(gguf, str(tmp_path / "other"), tokens="64")
    with pytest.raises(UserError, match="512 tokens and the reference 640"):
        verify(str(build("llama", tmp_path / "llama.gguf")), folder, tokens="64")


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "No such file"), (b"Too short.", "has only"), (b"caf\xe9 " * 99, "not UTF-8")]
)
def test_bad_text(content, cause, tiny, tmp_path):
    if content:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(UserError, match=cause):
        verify(tiny[1], tiny[0], tmp_path / "text")


@pytest.mark.parametrize("tokens", ["many", "-5", "3", "1M"])
def test_bad_count(tokens, tiny):
    with pytest.raises(UserError, match="--tokens"):
        verify(tiny[0], tokens=tokens)


def test_a_bare_gguf_needs_a_reference(tiny):
    with pytest.raises(UserError, match="--reference"):
        verify(tiny[1])


def test_without_the_extra(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match=r" -m pip install torch==[\d.]+ transformers`") as refusal:
        verify(tiny[0])
    assert sys.executable in str(refusal.value)


def test_too_little_memory_is_noticed_before_any_download(tiny, monkeypatch):
    memory = psutil.virtual_memory()._replace(available=10**9)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    with pytest.raises(UserError, match=r"needs 1\.5 GB of memory and 1\.0 GB"):
        verify(tiny[0])
    monkeypatch.delattr(library, "checkpoint")
    with pytest.raises(UserError, match=r"needs 6\.\d GB of memory"):
        verify("granite-1b")
