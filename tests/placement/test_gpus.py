"""Plans for machines with GPUs."""

import math
from dataclasses import astuple, replace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from edgeserve.engine.gpu_records import GpuPlan, GpuReport, GpuShare
from edgeserve.engine.reports import EngineStatus, Work
from edgeserve.placement.assume import assumed_usable_bytes, parse_assumptions, with_assumed_gpus
from edgeserve.placement.costs.footprint import kv_bytes
from edgeserve.placement.costs.predict import SpeedModel
from edgeserve.placement.memory import gpus as gpu_memory
from edgeserve.placement.memory.gpus import Restraint, Setback, after_failure, may_change, worthwhile
from edgeserve.placement.nodes import Corrections
from edgeserve.placement.planner import DoesNotFit, make_plan
from edgeserve.placement.profile.live import gpu_timings
from edgeserve.placement.records import Wishes
from edgeserve.placement.replan import next_plan, reassess, retuned
from edgeserve.placement.shape.context import summed
from edgeserve.placement.shape.records import Attention, Layer
from edgeserve.placement.split import parse_split
from tests.placement import samples
from tests.placement.samples import GB, LARGE, MB, node


def shape_of(layers, embedding_bytes, head_bytes, **fields):
    sizes = tuple(layer.expert_bytes for layer in layers if layer.expert_bytes)
    return replace(
        LARGE,
        layers=len(layers),
        trunk_bytes=embedding_bytes + head_bytes + sum(layer.trunk_bytes for layer in layers),
        embedding_bytes=embedding_bytes,
        layer_expert_bytes=sizes,
        least_cache_bytes=max(sizes, default=0) * 33 // 32,
        whole_cache_bytes=sum(sizes) * 33 // 32,
        products=sum(layer.products for layer in layers),
        attention=summed(group for layer in layers for group in layer.attention),
        by_layer=tuple(layers),
        **fields,
    )


# About gpt-oss-120b, of whose layers every other one has a window.
HUGE = shape_of(
    [Layer(34 * MB, 1692 * MB, 127 * MB, 100 * MB, (Attention(1024, 8192, w),), 0, 4 * MB) for w in (128, None) * 18],
    615 * MB,
    615 * MB,
    experts_used=4,
)


def machine(text):
    assumed = parse_assumptions([text])
    return with_assumed_gpus(node(assumed_usable_bytes(assumed.ram, None)), assumed)


def with_gpu_memory(here, size_bytes):
    return replace(here, gpus=tuple(replace(gpu, memory_bytes=size_bytes) for gpu in here.gpus))


def check(shape, here, wishes, plan):
    """Every byte has one place, and no memory is overcommitted."""
    parts = plan.trunk_bytes, plan.expert_bytes, plan.short.expert_bytes, plan.context_bytes
    context = kv_bytes(shape, replace(wishes, batch_tokens=plan.gpu.batch_tokens), plan.context_tokens)
    assert [sum(astuple(part)) for part in parts] == [shape.trunk_bytes, *[shape.expert_bytes] * 2, context]
    placed = plan.trunk_bytes, plan.table_bytes, plan.context_bytes, plan.working_bytes, plan.expert_bytes
    assert min(plan.copy_bytes, *(size for part in placed for size in astuple(part))) >= 0
    gpus, shares = {gpu.name: gpu for gpu in here.gpus}, plan.gpu.shares
    assert sum(part.gpu for part in placed) == sum(share.needed_bytes for share in shares)
    assert all(share.needed_bytes <= gpus[share.name].memory_bytes for share in shares)
    unified = sum(share.needed_bytes for share in shares if share.unified)
    assert sum(part.ram for part in placed) + plan.copy_bytes + unified <= here.cpu.memory_bytes
    assert unified <= plan.idle_bytes <= plan.floor_bytes <= here.cpu.memory_bytes
    layers = [layer for share in shares for layer in share.layers]
    assert layers == list(range(shape.layers - len(layers), shape.layers))
    # llama.cpp divides the cache by these.
    weights = {share.cache_bytes / (len(share.layers) + (share is shares[-1])) for share in shares if share.cache_bytes}
    assert len(weights) <= 1
    assert reassess(shape, [here], wishes, plan) == plan


def planned(text, shape=LARGE, **wishes):
    plan = make_plan(shape, [machine(text)], Wishes(**wishes))
    check(shape, machine(text), Wishes(**wishes), plan)
    return plan


def test_a_laptop_has_the_trunk_an_agents_context_and_some_experts_on_its_gpu():
    plan, alone = planned("gpu=8GB,ram=32GB"), planned("ram=32GB")
    [share] = plan.gpu.shares
    assert (len(share.layers), plan.context_tokens, plan.context_bytes.ram) == (48, 32768, 0)
    assert share.cache_bytes + share.expert_bytes > GB and 32 < plan.gpu.stream_tokens <= 1024
    assert min(astuple(planned("gpu=8GB,ram=16GB").expert_bytes)) > 0
    assert (
        plan.short.decode.tokens_per_s > alone.short.decode.tokens_per_s
        and plan.request_seconds < alone.request_seconds / 1.5
    )


@pytest.mark.parametrize(("shape", "ram"), [(LARGE, "32GB"), (HUGE, "96GB"), (HUGE, "32GB")])
def test_a_desktop_fills_its_gpu_and_keeps_the_whole_context(shape, ram):
    plan = planned(f"gpu=24GB,ram={ram}", shape)
    assert plan.context_tokens == 65536 and plan.context_bytes.ram == 0
    assert plan.gpu.shares[0].needed_bytes > 0.95 * machine(f"gpu=24GB,ram={ram}").gpus[0].memory_bytes
    assert bool(plan.expert_bytes.ssd) == (shape is HUGE and ram == "32GB")


def test_two_unequal_gpus_get_layers_by_their_room():
    plan = planned("gpu=8GB,gpu=24GB,ram=96GB", HUGE)
    small, large = sorted(plan.gpu.shares, key=lambda share: share.name)
    assert len(large.layers) > 3 * len(small.layers) and len(large.layers) + len(small.layers) == 36
    assert plan.expert_bytes.gpu > planned("gpu=24GB,ram=96GB", HUGE).expert_bytes.gpu


def test_a_second_gpu_that_is_slow_is_left_alone_unless_it_is_named():
    here = machine("gpu=48GB,gpu=8GB,ram=64GB")
    slow = replace(here.gpus[1], rate=replace(here.gpus[1].rate, weight_bytes_per_s=5e9))
    here = replace(here, gpus=(here.gpus[0], slow))
    plan = make_plan(LARGE, [here], Wishes())
    assert (
        plan.gpu.names == ["GPU0"]
        and plan.expert_bytes.gpu == LARGE.expert_bytes
        and not plan.gpu.shares[0].cache_bytes
    )
    assert make_plan(LARGE, [here], Wishes(gpus=("gpu0", "gpu1"))).gpu.names == ["GPU1", "GPU0"]


def test_unified_memory_is_counted_once_and_holds_no_copies_of_experts():
    # About gpt-oss-20b.
    layers = [replace(layer, expert_bytes=423 * MB) for layer in HUGE.by_layer[:24]]
    medium = shape_of(layers, 615 * MB, 615 * MB, experts=32, experts_used=4)
    small, large = planned("unified=16GB", medium), planned("unified=128GB", HUGE)
    assert min(astuple(small.expert_bytes)) > 0 and small.context_tokens >= 32768 and small.context_bytes.ram == 0
    assert planned("unified=16GB", gpus=("gpu0",)).expert_bytes.ssd > 10 * GB
    assert large.expert_bytes.gpu == HUGE.expert_bytes and large.floor_bytes < HUGE.expert_bytes + 10 * GB
    assert large.copy_bytes == small.gpu.shares[0].cache_bytes == 0 and small.copy_bytes <= 24 * 4 * MB


def test_unified_memory_gives_way_when_the_ram_is_wanted():
    here = machine("unified=128GB")
    plan, short = make_plan(HUGE, [here], Wishes()), here.with_memory(30 * GB)
    assert reassess(HUGE, [short], Wishes(), plan) is None
    check(HUGE, short, Wishes(), next_plan(HUGE, [short], Wishes(), plan))


@st.composite
def shapes(draw):
    experts = draw(st.sampled_from([0, 8, 128]))
    attention = st.builds(Attention, st.integers(0, 4096), st.integers(0, 10**4), st.none() | st.integers(16, 8192))
    sizes = st.integers(MB, 2 * GB) if experts else st.just(0)
    kinds = draw(
        st.lists(
            st.builds(
                Layer, st.integers(MB, 400 * MB), sizes, st.just(GB // 10), st.just(0), st.tuples(attention), st.just(0)
            ),
            min_size=1,
            max_size=2,
        )
    )
    embedding, head = draw(st.sampled_from([0, 300 * MB])), draw(st.integers(MB, GB))
    return shape_of(kinds * draw(st.integers(1, 12)), embedding, head, experts=experts, experts_used=min(experts, 4))


gigabytes = st.sampled_from([1, 2, 4, 8, 12, 24, 80])
machines = st.builds(
    lambda gpus, ram: "".join(f"gpu={size}GB," for size in gpus) + f"ram={2 * ram}GB",
    st.lists(gigabytes, min_size=1, max_size=3),
    gigabytes,
) | st.builds("unified={}GB".format, gigabytes)


@settings(max_examples=60)
@given(shapes(), machines, samples.wishes, st.floats(0, 1))
def test_no_plan_overcommits_before_or_after_a_gpu_shrinks(shape, text, wishes, part):
    here = machine(text)
    try:
        plan = make_plan(shape, [here], wishes)
    except DoesNotFit:
        assume(False)
    check(shape, here, wishes, plan)
    shrunk = replace(here, gpus=tuple(replace(gpu, memory_bytes=int(gpu.memory_bytes * part)) for gpu in here.gpus))
    if smaller := retuned(shape, [shrunk], wishes, plan):
        check(shape, shrunk, wishes, smaller)
        assert smaller.gpu.loads_like(plan.gpu) and smaller.context_tokens == plan.context_tokens


def test_a_small_loss_takes_a_new_context_and_a_large_one_a_new_engine():
    here = machine("gpu=24GB,ram=64GB")
    plan = make_plan(LARGE, [here], Wishes())

    def change(size_bytes):
        facts = LARGE, [with_gpu_memory(here, size_bytes)], Wishes(), plan
        return worthwhile(reassess(*facts), retuned(*facts), next_plan(*facts))

    assert change(here.gpus[0].memory_bytes + 100 * MB) is None
    assert change(14 * GB).gpu.loads_like(plan.gpu) and not change(4 * GB).gpu.loads_like(plan.gpu)
    assert change(0).gpu == GpuPlan() and change(0).context_tokens == plan.context_tokens


def test_a_gpu_works_with_a_peer_only_if_it_has_all_layers_that_stay():
    wishes = Wishes(32768, split=parse_split(["n1:experts:0-23"]))
    large, small = (
        make_plan(LARGE, samples.pool(machine(f"gpu={size}GB,ram=16GB"), node(32 * GB)), wishes) for size in (24, 3)
    )
    assert large.shares and len(large.gpu.shares[0].layers) == 48 and large.expert_bytes.gpu == LARGE.expert_bytes // 2
    assert small.shares and not small.gpu.shares


def test_requests_go_to_a_peer_that_has_a_gpu():
    plan = make_plan(LARGE, samples.pool(node(32 * GB), machine("gpu=24GB,ram=32GB")), Wishes())
    assert plan.elsewhere and plan.gpu.shares


def test_the_cpus_share_follows_what_the_engine_has_timed():
    here = machine("gpu=20GB,ram=64GB")
    plan = make_plan(LARGE, [here], Wishes())
    # 30 GB/s on the CPU, and 12 on the bus.
    assert plan.gpu.cpu_share == 0.7
    model = SpeedModel(LARGE, here, plan.threads, plan.reading, plan.kv_type, plan.gpu)
    truth = Corrections(upload=1.5, misses=0.75, gpu=1.5)
    seconds = replace(model, node=replace(here, corrections=truth)).decode(100).seconds
    before = EngineStatus(pid=1)
    report = GpuReport(timed_uploads=(8 * GB, 1.0), timed_misses=(40 * GB, 1.0))
    seen = gpu_timings(model, before, replace(before, decode=Work(10, 1000, 10 * seconds), gpus=report))
    learnt = Corrections(**{name: timing.seconds / timing.predicted_seconds for name, timing in seen.items()})
    assert astuple(learnt) == pytest.approx(astuple(truth), rel=0.01)
    assert retuned(LARGE, [replace(here, corrections=learnt)], Wishes(), plan).gpu.cpu_share == 0.85


def test_streaming_begins_later_on_a_slower_bus_and_not_at_all_on_a_very_slow_one():
    here = machine("gpu=12GB,ram=64GB")
    buses = (replace(here, gpus=(replace(here.gpus[0], upload_bytes_per_s=rate),)) for rate in (50e9, 12e9, 1e9))
    fast, usual, slow = (make_plan(LARGE, [each], Wishes()).gpu.stream_tokens for each in buses)
    assert fast < usual and slow is None


def test_a_gpu_gets_less_after_a_failure_and_nothing_after_two_and_is_tried_ever_more_rarely():
    plan = GpuPlan((GpuShare("GPU0", (0,), trunk_bytes=8 * GB),))
    first = after_failure(Setback(), plan, 0)
    second = after_failure(first, plan, 1)
    assert (first.limit("GPU0", 1), second.limit("GPU0", 2), second.limit("GPU1", 2)) == (6 * GB, 0, math.inf)
    assert second.limit("GPU0", second.until) == math.inf
    assert after_failure(second, plan, second.until).seconds == 2 * second.seconds


def test_changes_that_are_not_needed_wait_for_a_gap_and_become_rare():
    def changes(is_busy):
        restraint, times = Restraint(), []
        for now in range(3600):
            is_due, restraint = may_change(restraint, True, is_busy, now)
            times += [now] * is_due
        return times

    assert changes(False)[:3] == [0, 10, 30] and len(changes(False)) < 12
    assert changes(True)[0] == gpu_memory.SECONDS_FOR_GAP
