"""Whole models over the store."""

import errno
from contextlib import contextmanager

import numpy as np
import pytest

from edgeserve.engine.hot_set import HotSet
from edgeserve.engine.llama import Context, Model, Run
from edgeserve.engine.records import EngineOptions, MemoryLimit
from experts.store import reader
from experts.store.files import StoreFault
from tests.support.tiny_models import FAMILIES, build

TOKENS = np.random.default_rng(0).integers(0, 500, 1024).tolist()

# With experts in one layer or none, the least cache holds them all.
FEW_LAYERS = ("llama", "nemotron_h_moe")


@contextmanager
def opened(path, share=1.0, **options):
    """With room for that share of the experts."""
    with (
        Model(path, unread=True) as model,
        Context(model, EngineOptions(path, 2048, **{"threads": 1} | options)) as context,
    ):
        supply = context.kernels.supply
        supply._room = lambda: int(1.1 * share * supply.cache.expert_bytes.sum()) + (share == 1) * 10**9
        yield context


def logits(context, prompt=40, steps=12):
    first = context.decode([Run(0, 0, TOKENS[:prompt], 1)])[0].copy()
    rest = [context.decode([Run(0, at, [TOKENS[at]], 1)])[0].copy() for at in range(prompt, prompt + steps)]
    context.sequences.drop(0)
    return np.stack([first, *rest])


def fill(context):
    context.kernels.supply.fit()
    while context.kernels.supply.fill():
        pass


@pytest.mark.parametrize(
    ("family", "quant"),
    # Q8_0 is made far sooner. Only in Q4_K_M do the layers' experts differ in size.
    [*((f, "Q8_0") for f in FAMILIES if f not in FEW_LAYERS), ("granitemoe", "Q4_K_M"), ("mixtral", "Q4_1")],
)
def test_the_least_cache_changes_no_bit_in_any_family(family, quant, tmp_path):
    path = build(family, tmp_path / "model.gguf", quant, layers=4)
    with opened(path) as whole, opened(path, 0, threads=3) as least:
        fill(whole)
        assert np.array_equal(logits(least), logits(whole))
        assert least.kernels.store_report().ssd_bytes and not whole.kernels.store_report().misses


def test_no_size_of_cache_changes_a_bit_and_a_larger_one_misses_less(granite):
    results, misses = [], []
    for share in (0, 0.5, 1):
        with opened(granite, share) as context:
            results.append(logits(context, prompt=20, steps=5))
            misses.append(context.kernels.store_report().misses)
    assert all(np.array_equal(result, results[0]) for result in results)
    assert misses == sorted(set(misses), reverse=True)


def test_the_report_says_which_experts_the_kernels_have(tmp_path):
    with opened(build("qwen3moe", tmp_path / "model.gguf", layers=4), 0) as context:
        logits(context)
        context.kernels._reader.wait()
        supply, flags = context.kernels.supply, context.kernel_report().experts_in_ram
        for number, layer in supply.layers.items():
            assert [flag == "1" for flag in flags[number]] == layer.addresses.all(axis=0).tolist()
        assert {*"".join(flags.values())} == {"0", "1"}
        assert 0 < supply.waited_seconds < context.kernels.backend.busy_seconds


def test_a_prompt_reads_each_expert_once_and_leaves_what_decoding_needs(granite):
    with opened(granite, 0.5) as context:
        logits(context, steps=40)
        kernels, cache = context.kernels, context.kernels.supply.cache
        hot, before = np.argsort(-cache.heat.scores)[:150], kernels.store_report()
        context.decode([Run(0, 0, TOKENS[100:400], 1)])
        read = kernels.store_report().read_bytes - before.read_bytes
        # Room for the stream is made by evicting the coldest, some of which are then needed.
        assert 0.8 * before.ssd_bytes < read < 1.3 * before.ssd_bytes
        assert cache.present()[hot].mean() > 0.95


def test_the_hot_set_is_read_first_after_a_restart(granite, edgeserve_home):
    def misses():
        with opened(granite, 0.4) as context:
            hot_set = HotSet(granite, context.kernels.supply)
            fill(context)
            context.logits(TOKENS[:1], 1)
            missed = context.kernels.store_report().misses
            context.logits(TOKENS[:3], 1)
            hot_set.save()
            return missed

    cold, warm = misses(), misses()
    [saved] = (edgeserve_home / "hot").iterdir()
    saved.write_bytes(saved.read_bytes()[:-3])
    assert warm < cold / 2 and misses() == cold


def test_a_read_error_fails_the_batch(tmp_path, monkeypatch):
    class Failing:
        def seek(self, _):
            raise OSError(errno.EIO, "Input/output error")

    with opened(build("granitemoe", tmp_path / "model.gguf"), 0) as context:
        logits(context)
        read_piece = reader._read_piece
        monkeypatch.setattr(reader, "_read_piece", lambda _, r, *rest: read_piece({r.extent.path: Failing()}, r, *rest))
        with pytest.raises(StoreFault, match=r"can no longer be read \(Input/output error\)"):
            logits(context)


def test_a_batch_that_cannot_keep_to_the_bound_fails(tmp_path):
    path = build("granitemoe", tmp_path / "model.gguf")
    options = EngineOptions(path, memory=MemoryLimit(bound_bytes=10**6))
    with Model(path) as model, Context(model, options) as context, pytest.raises(StoreFault, match="--memory"):
        logits(context)
