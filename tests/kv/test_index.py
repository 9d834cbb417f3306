import numpy as np

from benchmarks import page_eviction, workload
from edgeserve.engine.records import PromptCost
from edgeserve.kv import reuse
from edgeserve.kv.index import Index, Tier
from edgeserve.kv.reuse import History


def put(index, name, history, now, worth=1):
    index.describe(name, worth, history, now)
    index.add(Tier.SSD, name, 1)


def test_of_equally_likely_pages_the_cheapest_goes_first():
    index = Index()
    for worth in (2, 1, 3):
        put(index, bytes([worth]), History.OPENED, 0, worth)
    assert index.victims(Tier.SSD, 1, now=5) == [b"\1", b"\2"]


def test_the_chance_of_reuse_is_learnt_even_from_pages_that_were_evicted():
    def first_to_go(now):
        for history in (History.OPENED, History.CONTINUED):
            put(index, f"{history} at {now}".encode(), history, now)
        [victim] = index.victims(Tier.SSD, 1, now + 1)
        for name in list(index.sizes[Tier.SSD]):
            index.remove(Tier.SSD, name)
        return History(int(victim[:1]))

    index = Index()
    assert first_to_go(0) is History.OPENED
    for now in range(100, 3000, 100):
        first_to_go(now)
        index.touch(f"{History.OPENED} at {now}".encode(), now + 20, 1)
    assert first_to_go(3000) is History.CONTINUED


def test_waiting_pages_count_as_much_together_as_one_by_one():
    chance, one_by_one = np.random.default_rng(0), reuse.Reuse()
    histories, ages = chance.integers(len(History), size=200), np.exp(chance.uniform(-1, 17, 200)) - 1
    for history, age in zip(histories, ages, strict=True):
        one_by_one.observe(history, age, hit=False)
    assert np.allclose(reuse._exposure_of(histories, ages, reuse._span(ages)), one_by_one._exposure)


def test_in_half_the_room_an_agent_loses_less_time_than_under_lru(granite):
    prompts, markers = workload.tokenised(granite)
    indexes = Index(), page_eviction.Lru(), page_eviction.LruFromTheEnd()
    ours, *others = (page_eviction.recompute_seconds(index, prompts, markers, PromptCost()) for index in indexes)
    assert 0 < ours < min(others)
