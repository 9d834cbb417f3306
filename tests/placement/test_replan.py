import random
from dataclasses import replace

import pytest

from edgeserve.placement.nodes import Corrections
from edgeserve.placement.planner import DoesNotFit, make_plan
from edgeserve.placement.records import Wishes
from edgeserve.placement.replan import Patience, forecast_of, next_plan, prompt_cost_of, reassess, should_replan
from edgeserve.placement.split import parse_split
from tests.placement.samples import GB, LARGE, SLOW, node, pool

WISHES = Wishes(context=8192)
HALF, WHOLE = node(11 * GB), node(40 * GB)


def changes(plan, pools, wishes=WISHES, step_seconds=1):
    """The times at which the plan changes, and the new plans."""
    patience, found = Patience(), []
    for step, nodes in enumerate(pools):
        old, new = reassess(LARGE, nodes, wishes, plan), next_plan(LARGE, nodes, wishes, plan)
        due, patience = should_replan(old, new, patience, step * step_seconds)
        if due:
            found.append((step * step_seconds, plan := new))
    return found


def test_a_peer_is_taken_on_after_a_wait_dropped_at_once_and_taken_on_again():
    both, alone = pool(HALF, HALF), [HALF]
    found = changes(make_plan(LARGE, alone, WISHES), [both] * 4 + [alone] + [both] * 6)
    assert [(at, plan.nodes) for at, plan in found] == [(2, ("here", "n1")), (4, ("here",)), (9, ("here", "n1"))]


def test_noise_around_the_point_where_a_peer_begins_to_pay_changes_the_plan_once():
    draw = random.Random(1)
    speeds = [draw.uniform(0.93, 0.99) for _ in range(20)]
    pools = [pool(WHOLE, replace(WHOLE, corrections=Corrections(speed, speed))) for speed in speeds]
    assert {make_plan(LARGE, nodes, WISHES).elsewhere for nodes in pools[:8]} == {False, True}
    assert len(changes(make_plan(LARGE, [WHOLE], WISHES), pools, step_seconds=1000)) == 1


def test_large_swings_are_followed_ever_more_slowly():
    plans = [make_plan(LARGE, pool(WHOLE, replace(WHOLE, corrections=Corrections(0.5, 0.5))), WISHES)]
    plans.append(make_plan(LARGE, [WHOLE], WISHES))
    patience, in_force, times = Patience(), 0, []
    for now in range(600):
        best = now // 20 % 2
        old = plans[in_force] if in_force == best else replace(plans[in_force], request_seconds=1e6)
        due, patience = should_replan(old, plans[best], patience, now)
        if due:
            in_force, times = best, [*times, now]
    assert times == [22, 44, 68, 96]


def test_a_split_that_has_been_paid_for_is_kept_until_its_link_is_too_slow():
    plan = make_plan(LARGE, pool(HALF, HALF), WISHES)
    assert not changes(plan, [pool(HALF, HALF, link=SLOW)] * 2, step_seconds=10)
    [(_, new)] = changes(plan, [pool(HALF, HALF, link=(1e6, 0.2))] * 2, step_seconds=10)
    assert new.is_local


def test_the_context_is_kept():
    plan = make_plan(LARGE, [node(4 * GB)], Wishes())
    moved = next_plan(LARGE, pool(node(4 * GB), WHOLE), Wishes(), plan)
    assert moved.elsewhere and moved.context_tokens == plan.context_tokens < 65536
    squeezed = reassess(LARGE, [replace(node(GB), name="renamed")], Wishes(), plan)
    assert (squeezed.context_tokens, squeezed.memory_bytes) == (plan.context_tokens, plan.floor_bytes)
    with pytest.raises(DoesNotFit):
        next_plan(LARGE, [node(4 * GB)], Wishes(), make_plan(LARGE, pool(node(4 * GB), WHOLE), Wishes()))


def test_a_plan_does_not_outlive_its_workers_memory_or_version():
    here, peer = nodes = pool(HALF, HALF)
    plan = make_plan(LARGE, nodes, WISHES)
    assert reassess(LARGE, nodes, WISHES, plan).short == plan.short == forecast_of(LARGE, nodes, WISHES, plan, 256)
    for changed in (peer.with_memory(plan.shares[0].needed_bytes - 1), replace(peer, engine="other")):
        assert reassess(LARGE, [here, changed], WISHES, plan) is None


def test_a_forced_split_is_taken_up_when_its_peer_arrives():
    wishes, nodes = replace(WISHES, split=parse_split(["n1:24-47"])), pool(WHOLE, WHOLE, link=SLOW)
    alone = make_plan(LARGE, [WHOLE], wishes)
    [(at, plan)] = changes(alone, [nodes] * 9, wishes)
    assert (at, plan.spans) == (2, wishes.split.spans)
    before, after = (prompt_cost_of(LARGE, nodes, wishes, one) for one in (alone, plan))
    assert after.seconds > before.seconds and after.seconds_per_position == pytest.approx(before.seconds_per_position)
