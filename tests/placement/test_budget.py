from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from edgeserve.placement.memory.budget import LINGER_SECONDS, Claim, divide, limits, needed_bytes, to_unload
from edgeserve.placement.memory.machine import server_bytes

GB = 10**9
sizes = st.integers(0, 4 * GB)


@st.composite
def claim(draw):
    idle = draw(sizes)
    floor = idle + draw(sizes)
    unused = draw(st.none() | st.floats(0, 4 * LINGER_SECONDS))
    return Claim(idle, floor, floor + draw(sizes), idle + draw(sizes), unused)


claims = st.lists(claim(), min_size=1, max_size=4)


def model(unused_seconds=None):
    return Claim(1 * GB, 2 * GB, 6 * GB, 1 * GB, unused_seconds)


def test_the_idle_one_gives_way_and_busy_ones_share():
    assert divide([model(), model(60)], 6 * GB) == [5 * GB, 1 * GB]
    assert divide([model(), model(99), model(60)], 10 * GB) == [6 * GB, 1 * GB, 3 * GB]
    assert divide([model(), model()], 6 * GB) == [3 * GB, 3 * GB]


def test_plenty_of_memory_gives_limits_that_do_not_follow_the_budget():
    assert limits([model(), model(60)], 30 * GB, None) == limits([model(), model(60)], 40 * GB, None)


@given(claims, sizes)
def test_what_fits_gets_what_it_needs_and_no_more_is_handed_out_than_there_is(claims, spare):
    total = sum(claim.needed_bytes for claim in claims) + spare
    shares = divide(claims, total)
    assert sum(shares) <= total
    assert all(share >= claim.needed_bytes for share, claim in zip(shares, claims, strict=True))
    assert total - sum(shares) < len(claims) or all(s >= c.wanted_bytes for s, c in zip(shares, claims, strict=True))


@given(claims, sizes, st.data())
def test_the_bound_holds_in_whatever_order_the_engines_follow_their_limits(claims, spare, data):
    bound = sum(max(claim.resident_bytes, claim.needed_bytes) for claim in claims) + spare
    for _ in range(8):
        given_limits = limits(claims, 100 * GB, bound)
        assert all(limit.bound_bytes >= claim.floor_bytes for limit, claim in zip(given_limits, claims, strict=True))
        index = data.draw(st.integers(0, len(claims) - 1))
        moved = claims[index]
        resident = max(given_limits[index].target_bytes, data.draw(st.integers(moved.idle_bytes, moved.needed_bytes)))
        claims[index] = replace(moved, resident_bytes=resident)
        assert sum(claim.resident_bytes for claim in claims) <= bound


def test_the_longest_unused_goes_first_and_a_busy_one_never():
    three = [model(10), model(), model(20)]
    assert to_unload(three, needed_bytes(three)) == []
    assert to_unload(three, needed_bytes(three) - 1) == [2]
    assert to_unload(three, 2 * GB + server_bytes(1)) == [2, 0]
    assert to_unload(three, 2 * GB + server_bytes(1) - 1) is None
