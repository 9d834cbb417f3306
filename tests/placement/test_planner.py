import json
from dataclasses import astuple, replace

import pytest
from hypothesis import assume, given

from edgeserve.engine.records import Reading
from edgeserve.errors import UserError
from edgeserve.placement.assume import Assumed, AssumedPeer, parse_assumptions
from edgeserve.placement.costs.footprint import kv_bytes
from edgeserve.placement.nodes import ComputeRate, DiskRate
from edgeserve.placement.planner import DoesNotFit, make_plan
from edgeserve.placement.records import Wishes
from experts.store.blocks import CAN_SPILL
from tests.placement import samples
from tests.placement.samples import GB, LARGE, MB, node


def plan_for(memory_bytes, shape=LARGE, **wishes):
    return make_plan(shape, [node(memory_bytes)], Wishes(**wishes))


def plan_or_none(shape, machine, wishes):
    try:
        return make_plan(shape, [machine], wishes)
    except DoesNotFit:
        return None


@given(samples.shapes(), samples.nodes, samples.wishes)
def test_every_byte_has_one_place_within_the_budget(shape, machine, wishes):
    assume(plan := plan_or_none(shape, machine, wishes))
    parts = plan.trunk_bytes, plan.table_bytes, plan.expert_bytes, plan.short.expert_bytes, plan.context_bytes
    context = kv_bytes(shape, wishes, plan.context_tokens)
    sizes = shape.trunk_bytes, shape.table_bytes, shape.expert_bytes, shape.expert_bytes, context
    assert tuple(sum(astuple(part)) for part in parts) == sizes
    assert min(size for part in parts for size in astuple(part)) >= 0
    placed = plan.trunk_bytes, plan.table_bytes, plan.context_bytes, plan.working_bytes, plan.expert_bytes
    assert sum(part.ram for part in placed) <= machine.cpu.memory_bytes
    assert plan.idle_bytes <= plan.floor_bytes <= min(plan.wanted_bytes, machine.cpu.memory_bytes)
    assert (plan.expert_bytes.ssd == 0) == (plan.wanted_bytes <= machine.cpu.memory_bytes)
    assert plan.short.expert_bytes.ssd <= plan.expert_bytes.ssd
    assert plan.context_tokens == (wishes.context or plan.context_tokens) <= min(shape.trained_context, 65536)
    assert json.loads(json.dumps(plan.as_json(), allow_nan=False)) == plan.as_json()


@given(samples.shapes(), samples.nodes, samples.wishes, samples.memories)
def test_more_memory_is_never_shorter_or_slower(shape, machine, wishes, extra):
    assume(small := plan_or_none(shape, machine, wishes))
    larger = machine.with_memory(machine.cpu.memory_bytes + extra // 8)
    assert make_plan(shape, [larger], wishes).context_tokens >= small.context_tokens
    large = make_plan(shape, [larger], replace(wishes, context=small.context_tokens))
    for before, after in ((small.short, large.short), (small.full, large.full)):
        assert after.decode.tokens_per_s >= before.decode.tokens_per_s * (1 - 1e-9)
        assert after.prompt.tokens_per_s >= before.prompt.tokens_per_s * (1 - 1e-9)


@given(samples.shapes(), samples.nodes, samples.wishes)
def test_a_refusal_says_exactly_how_much_is_lacking(shape, machine, wishes):
    with pytest.raises(DoesNotFit) as refusal:
        make_plan(shape, [machine.with_memory(-MB)], wishes)
    enough = refusal.value.lacking_bytes - MB
    assert make_plan(shape, [machine.with_memory(enough)], wishes).floor_bytes == enough
    assert plan_or_none(shape, machine.with_memory(enough - 1), wishes) is None


@given(samples.shapes(), samples.memories)
def test_the_context_is_the_longest_that_fits_with_the_least_cache(shape, memory):
    assume(plan := plan_or_none(shape, node(memory), Wishes()))
    longer = min(plan.context_tokens + 1024, shape.trained_context, 65536)
    assert longer == plan.context_tokens or plan_or_none(shape, node(memory), Wishes(longer)) is None


def test_an_agent_sized_context_comes_before_the_expert_cache():
    ample, tight = plan_for(64 * GB), plan_for(6 * GB)
    assert (ample.context_tokens, ample.expert_bytes.ssd) == (65536, 0)
    assert tight.context_tokens >= 32768 and tight.expert_bytes.ram < 2 * LARGE.least_cache_bytes


def test_unused_context_holds_experts():
    plan = plan_for(22 * GB)
    assert (plan.short.expert_bytes.ssd, plan.short.miss_share, plan.short.decode.limited_by) == (0, 0, "weights")
    assert plan.full.expert_bytes.ssd > 3 * GB and plan.full.decode.limited_by == "context"
    assert plan_for(3 * GB).short.decode.limited_by == "disk"


def test_a_context_that_was_asked_for_is_honoured_or_refused():
    assert plan_for(64 * GB, context=100_000).context_tokens == 100_000
    fitting = plan_for(6 * GB).context_tokens
    with pytest.raises(DoesNotFit, match=f"with 100,000 tokens of context: set --context to {fitting} or less"):
        plan_for(6 * GB, context=100_000)
    with pytest.raises(UserError, match="trained for 131072 tokens"):
        plan_for(640 * GB, context=131073)
    assert plan_for(6 * GB, kv_type="q8_0").context_tokens > 1.5 * fitting
    assert 0.8 * fitting < plan_for(6 * GB, kv_codec=True).context_tokens < fitting


def test_without_our_kernels_a_model_must_fit_whole():
    assert plan_or_none(LARGE, node(16 * GB, own_kernels=False), Wishes()) is None
    plan = make_plan(LARGE, [node(22 * GB, own_kernels=False)], Wishes())
    assert plan.expert_bytes.ssd == plan.table_bytes.ssd == 0 and plan.floor_bytes == plan.wanted_bytes


def test_threads_that_slow_the_others_down_are_left_idle():
    rates = [ComputeRate(2, 20e9, 4e11), ComputeRate(8, 40e9, 16e11), ComputeRate(16, 30e9, 14e11)]
    plans = [make_plan(LARGE, [node(64 * GB, rates)], Wishes(threads=threads)) for threads in (1, 2, 5, None)]
    assert [plan.threads for plan in plans] == [1, 2, 5, 8]
    speeds = [plan.short.decode.tokens_per_s for plan in plans]
    assert speeds == sorted(set(speeds))
    assert make_plan(LARGE, [node(64 * GB, [*rates[:2], ComputeRate(16, 39e9, 16e11)])], Wishes()).threads == 16


def test_reads_are_as_shallow_as_the_disk_allows_and_no_longer_than_a_matrix():
    table = {(1 << 18, 8): 2e9, (1 << 20, 1): 3e9, (1 << 20, 4): 3e9, (1 << 20, 16): 3.05e9, (1 << 23, 4): 5e9}
    disk = [DiskRate(Reading(*reading), rate) for reading, rate in table.items()]
    assert make_plan(LARGE, [node(8 * GB, disk=disk)], Wishes()).reading == Reading(1 << 20, 4)


@pytest.mark.parametrize(
    "typed", [["gpu=8GB,ram=32GB"], [" RAM = 32 gb , GPU=8G"], ["gpu=8 GB ram=32GB"], ["gpu=8g", "ram=32g"]]
)
def test_assumptions_as_people_type_them(typed):
    assert parse_assumptions(typed) == Assumed((8 * GB,), 32 * GB)


def test_assumed_peers_as_people_type_them():
    wired, slow = AssumedPeer(64 * GB, 117.5e6, 0.5e-3), AssumedPeer(16 * GB, 11.75e6, 10e-3)
    for typed in ("peer=64GB", "Peer = 64 GB @ 1 Gbit/s", "peer=64g@1000Mbps", "peer=64GB@1GbE"):
        assert parse_assumptions([typed]).peers == (wired,)
    assert parse_assumptions(["peer=2x16GB@100Mbit+10ms peer=64GB"]).peers == (slow, slow, wired)


@pytest.mark.parametrize(
    "typed",
    [
        *("", "gpu", "gpu=8", "gpu=-8GB", "disk=1TB", "ram=1GB,ram=2GB", "ram=1,5GB"),
        *("peer=", "peer=8GB@1GB/s", "peer=8GB@0Gbit", "peer=0x8GB", "peer=20x8GB,peer=20x8GB", "peer=8@1Gbit"),
    ],
)
def test_an_unclear_assumption_is_refused(typed):
    with pytest.raises(UserError, match="not valid for --assume"):
        parse_assumptions([typed])


@pytest.mark.skipif(not CAN_SPILL, reason="KV goes to disk only on Linux")
def test_sparse_attention_plans_a_context_that_exceeds_the_memory_but_not_without_a_disk_cache():
    exact, sparse = (plan_for(5 * GB, cache_bytes=GB, sparse=sparse) for sparse in (False, True))
    assert sparse.spills_kv and sparse.context_tokens > 2 * exact.context_tokens
    assert 2 * sparse.context_bytes.ssd > sum(astuple(sparse.context_bytes)) and sparse.floor_bytes <= 5 * GB
    in_ram = plan_for(5 * GB, sparse=True)
    assert not in_ram.spills_kv and in_ram.context_tokens <= exact.context_tokens
    roomy = plan_for(500 * GB, cache_bytes=GB, sparse=True)
    assert not roomy.context_bytes.ssd and roomy.full.decode.tokens_per_s > plan_for(500 * GB).full.decode.tokens_per_s
