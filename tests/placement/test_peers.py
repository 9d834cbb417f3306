import json
import math
import random
from dataclasses import astuple, replace

import pytest

from benchmarks.planner_cases import best_score, huge_model, mixed_pool, small_case
from edgeserve.engine.records import MOST_REMOTES
from edgeserve.errors import UserError
from edgeserve.placement.costs.footprint import kv_bytes
from edgeserve.placement.nodes import ComputeRate, Corrections, Disk, Link
from edgeserve.placement.planner import DoesNotFit, make_plan
from edgeserve.placement.records import Wishes
from edgeserve.placement.split import parse_split
from tests.placement.samples import FAST, GB, LARGE, SLOW, node, pool

WISHES = Wishes(context=8192, cache_bytes=GB)


def plan_or_none(shape, nodes, wishes=WISHES):
    try:
        return make_plan(shape, nodes, wishes)
    except DoesNotFit:
        return None


def forced(text, nodes, shape=LARGE, wishes=WISHES):
    return make_plan(shape, nodes, replace(wishes, split=parse_split([text])))


def check_places(shape, nodes, wishes, plan):
    memory = {one.name: one.cpu.memory_bytes for one in nodes}
    parts = plan.trunk_bytes, plan.table_bytes, plan.context_bytes, plan.working_bytes, plan.expert_bytes
    assert sum(part.ram for part in parts) <= memory[plan.host] and min(min(astuple(part)) for part in parts) >= 0
    for name in plan.nodes[1:]:
        assert 0 < sum(share.needed_bytes for share in plan.shares if share.node == name) <= memory[name]
    layers = [layer for share in plan.shares for layer in share.layers]
    assert len(set(plan.nodes)) == len(plan.nodes) and layers == sorted(set(layers) & set(range(shape.layers)))
    experts, weights, context = (
        sum(getattr(share, f"{part}_bytes") for share in plan.shares) for part in ("expert", "weight", "context")
    )
    assert experts + sum(astuple(plan.expert_bytes)) == shape.expert_bytes
    assert weights - experts + plan.trunk_bytes.ram == shape.trunk_bytes
    assert context + plan.context_bytes.ram == kv_bytes(shape, wishes, plan.context_tokens)
    assert (plan.floor_bytes == 0) == plan.elsewhere and plan.floor_bytes <= nodes[0].cpu.memory_bytes
    assert json.loads(json.dumps(plan.as_json(), allow_nan=False)) == plan.as_json()


@pytest.mark.parametrize(("layers", "count", "seeds"), [(4, 2, 20), (5, 3, 10), (4, 4, 3), (8, 3, 2)])
def test_small_cases_come_within_five_percent_of_trying_everything(layers, count, seeds):
    splits = 0
    for seed in range(seeds):
        shape, nodes = small_case(seed, layers, count)
        plan, best = plan_or_none(shape, nodes), best_score(shape, nodes, WISHES, 8192)
        assert best * (1 - 1e-9) <= (plan.score if plan else math.inf) <= best * 1.05, seed
        if plan:
            check_places(shape, nodes, WISHES, plan)
            splits += bool(plan.shares)
    assert splits


def test_a_huge_model_is_spread_over_many_small_nodes():
    nodes = pool(*[node(32 * GB)] * 16)
    plan = make_plan(huge_model(), nodes, WISHES)
    check_places(huge_model(), nodes, WISHES, plan)
    assert len(plan.shares) == MOST_REMOTES
    assert plan.request_seconds < make_plan(huge_model(), nodes[:1], WISHES).request_seconds / 2


def test_on_a_slow_link_no_plan_is_much_slower_than_the_better_node_alone():
    kinds = set()
    for seed in range(40):
        draw = random.Random(seed)
        here, other = mixed_pool(draw, [int(draw.uniform(3, 24) * GB) for _ in range(2)])
        link = Link(other.name, 11.7e6, draw.uniform(2e-3, 40e-3))
        nodes = [replace(here, links=(link,)), replace(other, has_model=True, kept_bytes=seed % 2 * 99 * GB)]
        plan = make_plan(LARGE, nodes, WISHES)
        assert plan.request_seconds <= 1.05 * min(make_plan(LARGE, [one], WISHES).request_seconds for one in nodes)
        assert not any(share.experts_only and len(share.layers) > 12 for share in plan.shares)
        kinds.add((plan.elsewhere, bool(plan.shares)))
    assert len(kinds) >= 3


def test_a_model_that_fits_stays_here_unless_a_peer_is_clearly_faster():
    here = node(40 * GB)
    assert make_plan(LARGE, pool(here, replace(here, corrections=Corrections(0.98, 0.98))), WISHES).is_local
    nodes = pool(here, replace(here, corrections=Corrections(0.9, 0.9)))
    plan = make_plan(LARGE, nodes, WISHES)
    assert (plan.nodes, plan.elsewhere, plan.wanted_bytes, plan.sending_seconds) == (("n1",), True, 0, 0)
    assert make_plan(LARGE, nodes, replace(WISHES, may_forward=False)).is_local


def test_this_nodes_threads_are_not_got_round_by_making_it_a_worker():
    nodes = pool(node(40 * GB), node(3 * GB, [ComputeRate(1, 5e9, 1e11)]))
    assert make_plan(LARGE, nodes, replace(WISHES, threads=1)).is_local


def test_two_halves_make_a_whole_if_the_tensors_can_be_there_soon_enough():
    half = node(11 * GB)
    alone, plan = (make_plan(LARGE, nodes, WISHES) for nodes in ([half], pool(half, half)))
    [share] = plan.shares
    assert (share.stop, share.experts_only) == (48, False) and plan.sending_seconds > share.weight_bytes / FAST[0]
    assert plan.short.decode.tokens_per_s > 1.5 * alone.short.decode.tokens_per_s
    assert plan.floor_bytes < alone.floor_bytes and plan.wanted_bytes < alone.wanted_bytes - share.weight_bytes
    assert make_plan(LARGE, pool(half, half, link=SLOW), WISHES).is_local
    assert make_plan(LARGE, pool(half, replace(half, kept_bytes=11 * GB), link=SLOW), WISHES).shares


def test_a_long_context_makes_a_worker_take_only_experts():
    nodes = pool(node(12 * GB), replace(node(4 * GB), has_model=False), link=(1.1e9, 0.1e-3))
    assert [share.experts_only for share in make_plan(LARGE, nodes, Wishes(65536)).shares] == [True]


def test_whoever_lacks_the_file_needs_a_copy_and_room_for_it():
    here, lacking = node(40 * GB), replace(node(40 * GB), has_model=False)
    assert make_plan(LARGE, pool(lacking, here), WISHES).elsewhere
    assert make_plan(LARGE, pool(lacking, node(3 * GB)), WISHES).host == "here"
    assert make_plan(LARGE, pool(replace(lacking, free_disk_bytes=GB), node(3 * GB)), WISHES).host == "n1"
    plan = make_plan(LARGE, pool(node(3 * GB), lacking), WISHES)
    assert plan.elsewhere and plan.sending_seconds == (LARGE.trunk_bytes + LARGE.expert_bytes) / FAST[0]
    assert not make_plan(LARGE, pool(node(3 * GB), replace(lacking, free_disk_bytes=GB)), WISHES).elsewhere


def test_the_context_is_one_that_this_node_could_keep_alone_or_else_the_longest_in_the_pool():
    small = node(4 * GB)
    alone, split = (make_plan(LARGE, nodes, Wishes()) for nodes in ([small], pool(*[small] * 8)))
    assert split.shares and split.context_tokens == alone.context_tokens < 65536
    assert make_plan(LARGE, pool(small, node(40 * GB)), Wishes()).context_tokens == 65536
    nodes = pool(*[node(12 * GB)] * 2, *[node(60 * GB)] * 2)
    assert not plan_or_none(huge_model(), [node(18 * GB)], Wishes())
    plan = make_plan(huge_model(), pool(node(18 * GB), *nodes[1:]), Wishes(may_forward=False))
    assert plan.shares and plan.context_tokens > 1024
    assert not plan_or_none(huge_model(), nodes[:2], Wishes())


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"engine": "0.4.0"}, "engine is version '0.4.0'"),
        ({"name": "stranger"}, "link has not been measured"),
        ({"disk": Disk(())}, "no usable measurements"),
        ({"corrections": Corrections(decode=math.nan)}, "no usable measurements"),
        ({"cpu": node(99 * GB, [ComputeRate(0, 1e9, 1e9)]).cpu}, "no usable measurements"),
    ],
)
def test_a_peer_that_cannot_be_used_is_named(change, reason):
    here, peer = pool(node(3 * GB), node(99 * GB))
    plan = make_plan(LARGE, [here, replace(peer, **change)], WISHES)
    assert plan.is_local and reason in plan.remarks[0]


def test_a_forced_split_is_followed_though_it_is_slower():
    nodes = pool(*[node(40 * GB)] * 3, link=SLOW)
    plan = forced("N1:40-47,n2:experts:0-3,n1:experts:10-11,here:20", nodes)
    assert list(map(str, plan.spans)) == ["n2:experts:0-3", "n1:experts:10-11", "n1:40-47"] and not plan.remarks
    assert plan.short.decode.limited_by == "network"
    check_places(LARGE, nodes, WISHES, plan)
    check_places(LARGE, nodes, WISHES, forced("n1:0-47", nodes))
    assert forced("n2:all", nodes).nodes == ("n2",)
    assert forced("none", pool(node(3 * GB), node(99 * GB))).is_local


def test_what_a_peer_cannot_take_of_a_forced_split_stays_here():
    nodes = pool(node(9 * GB), node(5 * GB), node(GB))
    plan = forced("n1:0-7,n2:8-15,gone:16-23", nodes)
    assert plan.nodes == ("here", "n1") and "lacks" in plan.remarks[0] and "gone stays here" in plan.remarks[1]
    assert forced("n2:all", nodes).is_local and forced("gone:all", nodes).is_local
    shorter = forced("n1:0-10", nodes, wishes=Wishes())
    assert shorter.shares and shorter.context_tokens < make_plan(LARGE, nodes[:1], Wishes()).context_tokens


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("a:60-64", "layers are 0-63"),
        ("a:experts:0-2", "no experts"),
        (",".join(f"a:{layer}" for layer in range(0, 16, 2)), "more than 13 parts"),
    ],
)
def test_a_split_that_the_model_does_not_allow_is_refused(text, reason):
    with pytest.raises(UserError, match=reason):
        forced(text, [node(99 * GB)], huge_model())
