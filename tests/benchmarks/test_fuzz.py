"""The fuzzer's targets, without the fuzzer: on their seeds, and on those with a few bytes changed."""

import random
from dataclasses import replace

import pytest

from benchmarks.fuzz import calls, gguf, pages, pool
from edgeserve.daemon.team.terms import is_sound
from edgeserve.gguf_header import parse_header
from edgeserve.placement.shape.reading import shape_of


@pytest.mark.parametrize("target", [calls, gguf, pages, pool], ids=lambda target: target.__name__)
def test_parsers_take_or_refuse_damaged_input(target):
    chance, seeds = random.Random(0), list(target.seeds())
    for seed in seeds:
        target.check(seed)
    for _ in range(100):
        data = bytearray(chance.choice(seeds))
        for _ in range(3):
            data[chance.randrange(len(data))] = chance.randrange(256)
        target.check(bytes(data))


def test_a_peers_shape_is_refused_if_no_plan_could_be_made_from_it():
    assert all(is_sound(shape_of(parse_header(bytearray(seed), ""))) for seed in gguf.seeds())
    for change in ({"trunk_bytes": 10**400}, {"embedding_bytes": 10**12}, {"experts": 0}, {"vocabulary": -1}):
        assert not is_sound(replace(pool.SHAPE, **change))
