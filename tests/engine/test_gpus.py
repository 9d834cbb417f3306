"""Models on a stand-in for a GPU, against the same models on the CPU."""

import weakref
from contextlib import contextmanager

import numpy as np
import pytest

from edgeserve.engine import kernels
from edgeserve.engine.gpu_records import GpuPlan
from edgeserve.engine.llama import Context, Model, Run
from edgeserve.engine.records import EngineOptions, MemoryLimit
from edgeserve.errors import UserError
from edgeserve.placement.shape.reading import read_shape
from experts.ggml.gpu.devices import Gpu
from experts.store.files import StoreFault
from tests.engine.cores import opened
from tests.support.gpus import stand_in
from tests.support.tiny_models import FAMILIES, build
from tests.support.workers import relayed_worker

TOKENS = np.random.default_rng(0).integers(0, 500, 400).tolist()
LEAST_RAM = MemoryLimit(target_bytes=1)
# A prompt that is streamed, one that is not, a few tokens at once, and then single ones.
BATCHES = [64, 40, 5, *[1] * 12]


@pytest.fixture(scope="module")
def gpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpus")
    with stand_in(folder) as first, stand_in(folder) as second:
        yield first, second


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return build("granitemoe", tmp_path_factory.mktemp("deep") / "model.gguf", "Q8_0", layers=6, expert_width=256)


@contextmanager
def context_of(path, plan=None, remotes=(), **options):
    options = EngineOptions(path, 256, threads=1, **options)
    with (
        Model(path, unread=options.own_kernels, remotes=remotes, gpu=plan) as model,
        Context(model, options) as context,
    ):
        yield context


def computed(context):
    ends = np.cumsum(BATCHES).tolist()
    runs = [Run(0, end - size, TOKENS[end - size : end], size) for end, size in zip(ends, BATCHES, strict=True)]
    return np.concatenate([np.stack(context.decode([run])) for run in runs])


def logits(path, *arguments, **options):
    with context_of(path, *arguments, **options) as context:
        return computed(context)


def assert_close(found, expected):
    """Other kernels round differently, and now and then that changes a token's experts. A wrong expert gives 0.3."""
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert max(np.median(part) for part in np.split(errors, [64, 104, 109])) < 0.06, errors.round(2)


def cached(gpu, path, layers=None, part=0.6, cpu_share=0.5, **fields):
    shape = read_shape(path)
    cache_bytes = (
        int(shape.expert_bytes * part) + 2 * (shape.experts_used + 1) * shape.layer_expert_bytes[0] // shape.experts
    )
    share = gpu.share(layers or range(shape.layers), cache_bytes=cache_bytes, **fields)
    return GpuPlan((share,), cpu_share, stream_tokens=48)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "llama"])
def test_every_family_is_right_with_experts_in_all_tiers(family, gpus, tmp_path):
    path = build(family, tmp_path / "model.gguf", "Q8_0", expert_width=256)
    with context_of(path, cached(gpus[0], path), memory=LEAST_RAM) as context:
        found, [counts] = computed(context), context.gpu_report().counts.values()
    assert_close(found, logits(path))
    assert counts.uploads and counts.hits
    # Where the experts come from changes nothing.
    assert np.array_equal(found, logits(path, cached(gpus[0], path)))


def test_the_store_gives_what_the_file_would(gpus, deep):
    plan = GpuPlan((cached(gpus[0], deep).shares[0],), stream_tokens=33)
    with context_of(deep, plan, memory=LEAST_RAM) as context:
        found, store = computed(context), context.kernels.store_report()
    assert store.ssd_bytes and store.read_bytes > read_shape(deep).expert_bytes
    assert np.array_equal(found, logits(deep, plan, own_kernels=False))


def test_every_use_of_an_expert_is_counted_once(gpus, deep, monkeypatch):
    monkeypatch.setattr(kernels, "TIMED_EVERY", 2)
    shape = read_shape(deep)
    with context_of(deep, cached(gpus[0], deep, part=0.3)) as context:
        while context.kernels.supply.fill():
            pass
        for position in range(60):
            context.decode([Run(0, position, [TOKENS[position]], 1)])
        report, use = context.gpu_report(), context.kernel_report().expert_use
        [counts] = report.counts.values()
        assert min(counts.hits, counts.uploads, counts.cpu_misses) > 0
        assert counts.hits + counts.uploads + counts.cpu_misses == 60 * shape.layers * shape.experts_used
        assert [sum(layer) for layer in use.values()] == [60 * shape.experts_used] * shape.layers
        assert counts.uploaded_bytes == counts.uploads * shape.layer_expert_bytes[0] // shape.experts
        assert 0.3 <= sum(map(len, report.cached.values())) / (shape.layers * shape.experts) < 0.6
        assert min(*report.timed_uploads, *report.timed_misses) > 0
        assert counts.allocated_bytes == pytest.approx(gpus[0].held_bytes, rel=0.01)


def test_layers_may_be_on_the_cpu_and_on_two_gpus_and_some_may_be_whole(gpus, deep):
    first, second = (
        cached(gpu, deep, layers, 0.1).shares[0] for gpu, layers in zip(gpus, ([1, 2], [3, 4, 5]), strict=True)
    )
    second = gpus[1].share(second.layers, cache_bytes=second.cache_bytes, expert_layers=(5,))
    with context_of(deep, GpuPlan((first, second), 0.5, 48), memory=LEAST_RAM) as context:
        found, report = computed(context), context.gpu_report()
        assert sorted(context.kernels.supply.layers) == [0, 1, 2, 3, 4] and sorted(report.cached) == [1, 2, 3, 4]
    assert all(counts.uploads and counts.hits for counts in report.counts.values())
    assert_close(found, logits(deep))


def test_without_a_cache_or_streaming_our_kernels_compute_the_experts(gpus, deep):
    with context_of(deep, GpuPlan((gpus[0].share(range(6), expert_layers=(4, 5)),))) as context:
        found = computed(context)
        assert context.kernel_report().own_layers == [0, 1, 2, 3]
        assert not context.gpu_report().counts[gpus[0].name].uploads
    assert_close(found, logits(deep))


def test_a_gpu_works_beside_a_peer(gpus, deep):
    with relayed_worker() as worker:
        remotes = worker.remote(1, 2, experts_only=True), worker.remote(3, 5)
        assert_close(logits(deep, cached(gpus[0], deep, [0, 1, 2, 5], 0.3), remotes), logits(deep))


def test_biases_cost_the_cpu_no_extra_turn(gpus, tmp_path, monkeypatch):
    path, turns = build("gpt-oss", tmp_path / "model.gguf", "Q8_0"), []
    with context_of(path, cached(gpus[0], path)) as context:
        compute = context.kernels.backend._cpu.compute
        monkeypatch.setattr(context.kernels.backend._cpu, "compute", lambda *given: turns.append(1) or compute(*given))
        context.decode([Run(0, 0, [1], 1)])
    # One for the embedding, and one for each layer's misses.
    assert len(turns) == 1 + read_shape(path).layers


def test_pinned_memory_is_let_go_before_it_is_freed(gpus, deep, monkeypatch):
    pinned = set()

    def pin(chunk):
        pinned.add(span := (chunk.ctypes.data, chunk.ctypes.data + chunk.nbytes))
        weakref.finalize(chunk, pinned.remove, span)

    monkeypatch.setattr(Gpu, "pinner", lambda _: pin)
    plan = cached(gpus[0], deep)
    with context_of(deep, GpuPlan(plan.shares, 0.5, 48, pinned=True)) as context:
        computed(context)
        supply = context.kernels.supply
        addresses = [address for layer in supply.layers.values() for address in layer.addresses.flat if address]
        assert addresses and all(any(start <= address < end for start, end in pinned) for address in addresses)
        context.footprint.limit(LEAST_RAM)
        supply.fit()
        assert 0 < sum(end - start for start, end in pinned) <= supply.cache.least_bytes


def test_a_new_cache_size_keeps_the_conversation_and_frees_the_memory(gpus, deep):
    large, small = cached(gpus[0], deep, part=0.9), cached(gpus[0], deep, part=0.2, cpu_share=0)
    with opened(deep, gpu=large) as bench:
        bench.ask(TOKENS[:300])
        [before], [after] = bench.core.tune_gpus(large), bench.core.tune_gpus(small)
        assert after - before == pytest.approx(large.shares[0].cache_bytes - small.shares[0].cache_bytes, rel=0.2)
        bench.ask(TOKENS[:320])
        assert bench.core.activity().pages.cached_tokens >= 256


def test_nothing_is_allocated_beyond_a_share(gpus, deep):
    shape = read_shape(deep)
    with pytest.raises(UserError, match="cannot load"):
        logits(deep, GpuPlan((gpus[0].share(range(6), working_bytes=shape.trunk_bytes // 4),)))
    with pytest.raises(MemoryError):
        logits(deep, GpuPlan((gpus[0].share(range(6), working_bytes=shape.trunk_bytes),)))
    assert gpus[0].held_bytes <= shape.trunk_bytes


def test_a_file_that_is_cut_gives_an_error_and_no_logits(gpus, deep, tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(deep.read_bytes())
    with context_of(path, cached(gpus[0], path), memory=LEAST_RAM) as context, pytest.raises(StoreFault):
        context.decode([Run(0, 0, [1], 1)])
        with path.open("r+b") as file:
            file.truncate(path.stat().st_size // 2)
        context.decode([Run(0, 1, TOKENS[:64], 1)])
