from dataclasses import replace

import pytest

from edgeserve.daemon.team import outlook
from edgeserve.daemon.team.offers import OFFER, Loaded, Offer, steady
from edgeserve.daemon.team.outlook import Asker
from edgeserve.daemon.team.setbacks import LEAST_SECONDS, MOST_SECONDS, Setbacks
from edgeserve.net.address import Address
from edgeserve.placement.nodes import Link
from edgeserve.pool.records import Peer, own_versions
from tests.placement.samples import node

LOW, HIGH, THIRD = "1" * 30, "2" * 30, "3" * 30
BIRCH = Peer(HIGH, "birch", own_versions(), Address("127.0.0.1", 1), visit=1)
ASKER = Asker(LOW, "same", True, 4096, "f16", False, frozenset(), {})


def offer(*loaded, loans=None, **settings):
    return Offer(node(1000), loans or {}, loaded, **settings)


def model(digest="other", in_use=False, nodes=(HIGH,), borrowed=0, context=4096):
    return Loaded(digest, nodes, context, 600, borrowed, in_use)


def seen(offered, peer=BIRCH, **asker):
    [found] = outlook.nodes_of(replace(ASKER, **asker), [(peer, offered)])
    return found


def test_only_a_model_in_use_takes_an_idle_ones_memory_and_none_takes_a_busy_ones():
    assert seen(offer(model())).worker_bytes == 1000
    assert seen(offer(model()), in_use=False).worker_bytes == 400
    assert seen(offer(model(in_use=True))).worker_bytes == 400


def test_of_two_idle_nodes_with_the_same_model_exactly_one_may_take_from_the_other():
    assert seen(offer(model("same")), in_use=False).worker_bytes == 1000
    assert seen(offer(model("same", nodes=(LOW,))), replace(BIRCH, id=LOW), id=HIGH, in_use=False).worker_bytes == 400


def test_a_peer_keeps_counting_for_what_it_has_lent_to_this_model():
    offered = offer(model(in_use=True), loans={LOW: 700, THIRD: 200})
    assert seen(offered).worker_bytes == 700
    assert seen(offered, for_others={"birch": 300}).worker_bytes == 400


def test_a_peer_that_runs_the_model_counts_with_its_workers_but_lends_only_what_is_spare():
    offered = offer(model("same", in_use=True, nodes=(HIGH, LOW), borrowed=500))
    assert (seen(offered).cpu.memory_bytes, seen(offered).worker_bytes, seen(offered).has_model) == (1500, 400, True)
    assert outlook.hosts_using_this_node(ASKER, [(BIRCH, offered)]) == {HIGH}


def test_prompts_that_stay_off_this_disk_stay_off_a_peers():
    assert seen(offer(caches_on_disk=True), holders={HIGH}).has_model
    assert seen(offer(), holders={HIGH}, caches_on_disk=False).has_model
    assert not seen(offer(caches_on_disk=True), holders={HIGH}, caches_on_disk=False).has_model


@pytest.mark.parametrize(
    "offered",
    [
        offer(context=512),
        offer(kv_type="q8_0"),
        offer(kv_codec=True),
        offer(sparse=True),
        offer(model("same", context=512)),
        offer(model("same", nodes=(THIRD,))),
        offer(model("same", nodes=(LOW,))),
    ],
)
def test_whole_requests_go_to_no_peer_that_would_do_worse_or_pass_them_on(offered):
    assert seen(offer(), holders={HIGH}).has_model
    found = seen(offered, holders={HIGH}, may_copy=True)
    assert not found.has_model and found.free_disk_bytes == 0


def test_a_peer_cannot_name_itself_or_invent_links():
    claimed = replace(node(1000), name="ash", links=(Link("ash", 1e15, 0), Link(LOW, 1e15, 0)), kept_bytes=10**12)
    found = seen(Offer(claimed, {}, ()))
    assert (found.name, found.links, found.kept_bytes) == ("birch", (), 0)


def test_a_malformed_offer_is_none():
    sound = OFFER.as_json(offer(model()))
    assert OFFER.of(replace(BIRCH, report={"offer": sound})) == offer(model())
    for change in ({"loans": {LOW: -1}}, {"loaded": [sound["loaded"][0] | {"nodes": []}]}, {"node": 3}):
        assert OFFER.of(replace(BIRCH, report={"offer": sound | change})) is None


def test_a_reported_figure_ignores_jitter_and_never_promises_too_much():
    shown = steady(None, 10**9)
    assert all(steady(shown, 10**9 + jitter) == shown for jitter in (-5 * 10**6, 5 * 10**6))
    assert steady(shown, shown - 1) < shown - 1 and steady(shown, 2 * 10**9) > 1.9e9


def test_a_failing_peer_is_left_out_ever_longer_but_not_once_it_has_been_away():
    now, waits = [0.0], []
    setbacks = Setbacks(lambda: now[0])
    for _ in range(8):
        start = now[0]
        for _ in range(3):
            setbacks.blame([BIRCH], "It failed.")
        assert setbacks.reason(replace(BIRCH, visit=2)) is None
        while setbacks.reason(BIRCH):
            now[0] += 1
        waits.append(now[0] - start)
    assert waits[:2] == [LEAST_SECONDS, 2 * LEAST_SECONDS] and waits[-2:] == [MOST_SECONDS] * 2


def test_a_peer_is_pardoned_only_once():
    setbacks = Setbacks(lambda: 0)
    for is_pardoned in (True, False):
        setbacks.blame([BIRCH], "It failed.")
        assert setbacks.pardon([BIRCH]) == is_pardoned == (setbacks.reason(BIRCH) is None)
