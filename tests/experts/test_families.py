"""Whole models on our device, against plain llama.cpp on the same file."""

from collections import Counter

import numpy as np
import pytest

from edgeserve.engine.llama import Context, Model, Run
from edgeserve.engine.records import EngineOptions
from experts.ggml.trials import Trials
from experts.kernels.launch import Launcher
from experts.kernels.operations import Attention, Product
from tests.support.tiny_models import FAMILIES, build

TOKENS = np.random.default_rng(0).integers(0, 500, 90).tolist()
# Their activation is several nodes, which stay on ggml's kernels between our products.
UNFUSED_GATES = {"step35", "nemotron_h_moe"}


@pytest.fixture(autouse=True)
def operations(monkeypatch):
    """Uses every kernel, whatever its speed here, and counts what was handed to them."""
    seen, steps = Counter(), Launcher.steps

    def counted(launcher, operation):
        if isinstance(operation, Product) and operation.ids:
            seen["gated" if operation.gate else "mixed" if operation.shares else "plain"] += 1
        seen["attention"] += isinstance(operation, Attention)
        return steps(launcher, operation)

    monkeypatch.setattr(Trials, "approves", lambda *_: True)
    monkeypatch.setattr(Launcher, "steps", counted)
    return seen


def logits(path, batch_tokens, **options):
    with Model(path) as model, Context(model, EngineOptions(path, **{"threads": 1} | options)) as context:
        return context.logits(TOKENS, batch_tokens), context.kernel_report()


def assert_agree(ours, theirs):
    """By the median, since a rounding error may tip a router to another expert, in llama.cpp's own batches too."""
    errors = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)
    assert np.median(errors) < 0.03 and np.quantile(errors, 0.9) < 0.2


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_agrees_with_llama_cpp(family, tmp_path, operations):
    path = build(family, tmp_path / "model.gguf", "MXFP4_MOE" if family == "gpt-oss" else "Q4_K_M")
    for batch_tokens in (512, 1):
        ours, report = logits(path, batch_tokens)
        assert_agree(ours, logits(path, batch_tokens, own_kernels=False)[0])
    # llama.cpp spells Grok's attention out as plain products.
    assert operations["attention"] or family == "grok"
    if family != "llama":
        assert report.own_layers and sorted(report.own_layers) == sorted(report.expert_use)
        assert bool(operations["gated"]) == (family not in UNFUSED_GATES)
        assert len({sum(counts) for counts in report.expert_use.values()}) == 1


@pytest.mark.parametrize("family", ["granitemoe", "qwen3moe", "gpt-oss", "gemma4"])
@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_small_batches_and_thread_counts_change_no_bit(family, kv_type, tmp_path):
    path = build(family, tmp_path / "model.gguf")
    alone = logits(path, 1, threads=1, kv_type=kv_type)[0]
    for batch_tokens, threads in ((16, 2), (5, 3)):
        assert np.array_equal(logits(path, batch_tokens, threads=threads, kv_type=kv_type)[0], alone)


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_other_sequences_change_no_bit(granite, kv_type):
    with Model(granite) as model, Context(model, EngineOptions(granite, kv_type=kv_type)) as context:
        alone = context.logits(TOKENS[:12], 1)
        context.decode([Run(1, 0, TOKENS[20:], 0)])
        for position, token in enumerate(TOKENS[:12]):
            beside = [Run(1, 70 + position, [7], 1)]
            if position % 2:
                beside.append(Run(2, 3 * (position // 2), [8, 9, 10], 0))
            crowded = context.decode([*beside, Run(0, position, [token], 1)])
            assert np.array_equal(crowded[-1], alone[position])


@pytest.mark.parametrize("family", ["granitemoe", "gpt-oss", "gemma4"])
@pytest.mark.parametrize("batch_tokens", [1, 512])
def test_a_q8_0_cache_costs_no_more_accuracy_than_in_llama_cpp(family, batch_tokens, tmp_path):
    path = build(family, tmp_path / "model.gguf")
    reference = logits(path, batch_tokens, own_kernels=False)[0]
    ours, theirs = (logits(path, batch_tokens, own_kernels=own, kv_type="q8_0")[0] for own in (True, False))
    assert np.median(np.abs(ours - reference)) < 1.25 * np.median(np.abs(theirs - reference))


def test_experts_of_a_type_without_a_kernel_use_ggmls_arithmetic_and_are_still_counted(tmp_path):
    path = build("mixtral", tmp_path / "model.gguf", "Q4_1")
    ours, report = logits(path, 512)
    assert_agree(ours, logits(path, 512, own_kernels=False)[0])
    assert not report.own_layers
    assert [sum(counts) for counts in report.expert_use.values()] == [4 * len(TOKENS)] * 2


def test_an_exception_in_the_device_fails_the_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(Launcher, "steps", lambda *_: 1 / 0)
    with pytest.raises(RuntimeError, match="failed on a batch"):
        logits(build("mixtral", tmp_path / "model.gguf"), 512)
