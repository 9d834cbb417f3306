from hypothesis import given
from hypothesis import strategies as st

from edgeserve.engine.batching.scheduler import SECONDS_BESIDE_STREAMS, Demand, Limits, can_admit, due_time, share_batch

LIMITS = Limits(context_tokens=3200, batch_tokens=64, least_chunk_tokens=4)


@st.composite
def demands(draw):
    tokens = draw(st.integers(1, 300))
    computed = draw(st.integers(0, tokens - 1) | st.just(tokens - 1))
    return Demand(tokens, computed, 10, stop=draw(st.just(tokens) | st.integers(computed, tokens)))


@given(st.lists(demands(), min_size=1, max_size=8), st.floats(1e-5, 1))
def test_streams_always_advance_and_prompts_keep_to_the_batch_and_the_time(running, token_seconds):
    shares = share_batch(running, LIMITS, lambda start, end: (end - start) * token_seconds)
    streams = [demand.computed + 1 == demand.stop == demand.tokens for demand in running]
    assert all(share == 1 for share, stream in zip(shares, streams, strict=True) if stream)
    assert all(demand.computed + share <= demand.stop for demand, share in zip(running, shares, strict=True))
    assert sum(shares) <= 64 and bool(sum(shares)) == any(demand.stop > demand.computed for demand in running)
    if any(streams):
        assert sum(shares) - sum(streams) <= max(4, SECONDS_BESIDE_STREAMS / token_seconds + 1e-6)


def test_a_prompt_alone_fills_the_batch():
    assert share_batch([Demand(500, 0, 1, 500)], LIMITS, lambda start, end: end - start) == [64]


def test_admission_counts_what_requests_will_need():
    running = [Demand(2000, 500, allowance=5000)]
    assert can_admit(Demand(1000, 0, allowance=100), running, 500, LIMITS)
    assert not can_admit(Demand(1001, 0, allowance=100), running, 500, LIMITS)
    assert can_admit(Demand(1099, 0, allowance=1), running, 500, LIMITS)
    assert can_admit(Demand(1400, 400, allowance=100), running, 500, LIMITS)
    assert can_admit(Demand(3199, 0, allowance=100), [], 0, LIMITS)


def test_a_long_request_is_passed_only_for_as_long_as_it_would_take():
    assert due_time(1, 0.1) < due_time(0, 60) < due_time(60, 0.1)
