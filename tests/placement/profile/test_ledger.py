"""Whatever has happened before, a machine that behaves is soon described rightly again."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeserve.placement.profile.ledger import (
    DAY,
    LEAST_TRUST_SECONDS,
    MOST_TRUST_SECONDS,
    TRUST_GROWTH,
    Timing,
    corrected,
    renewed,
)

TRUE = {"one thread": 10.0, "two threads": 20.0}
BUSY = {"one thread": 5.0, "two threads": 0.1}
rates = st.floats(1e-3, 1e12)
measurements = st.dictionaries(st.sampled_from([*TRUE, "gone"]), rates, min_size=1)
timings = st.builds(Timing, st.floats(0, 1e6), st.floats(0, 1e6))
# The clock may jump either way.
histories = st.lists(st.tuples(st.floats(-1e9, 1e9), measurements | timings), max_size=12)


def after(history):
    ledger = renewed(None, BUSY, 0)
    for now, event in history:
        is_timing = isinstance(event, Timing)
        ledger = corrected(ledger, {"decode": event}, now) if is_timing else renewed(ledger, event, now)
    return ledger


@given(histories, st.floats(-1e9, 1e9))
def test_any_past_is_measured_over_within_a_bounded_time(history, now):
    ledger, measurements = after(history), 0
    # At worst it first waits for a date that lay in the future.
    for day in range(3 * MOST_TRUST_SECONDS // DAY + 4):
        if measurements < 2 and ledger.is_due(now + day * DAY):
            ledger, measurements = renewed(ledger, TRUE, now + day * DAY), measurements + 1
    assert ledger.figures == TRUE


@given(histories, st.floats(0.1, 10))
def test_any_correction_yields_to_what_is_seen_and_fades_when_nothing_is(history, factor):
    ledger, now = after(history), 2e9
    assert ledger.correction("decode", now) == pytest.approx(1)
    ledger = corrected(ledger, {"decode": Timing(1e6, 1e3 if factor < 1 else 1e9)}, now)
    for _ in range(60):
        ledger = corrected(ledger, {"decode": Timing(3, 3 / factor)}, now)
    assert ledger.correction("decode", now) == pytest.approx(factor, rel=0.01)
    assert ledger.correction("decode", now + 70 * DAY) == pytest.approx(1, rel=0.01)


@given(st.floats(60, 3 * DAY))
def test_a_busy_spell_misleads_for_only_a_few_times_its_length(busy_seconds):
    ledger = renewed(None, BUSY, 0)
    while ledger.figures != TRUE:
        now = ledger.measured_at + ledger.trust_seconds
        ledger = renewed(ledger, BUSY if now < busy_seconds else TRUE, now)
    assert now <= LEAST_TRUST_SECONDS + TRUST_GROWTH * busy_seconds


def test_a_steady_machine_is_seldom_measured_and_one_bad_measurement_is_not_believed():
    ledger = renewed(None, TRUE, 0)
    for _ in range(4):
        ledger = renewed(ledger, TRUE, 0)
    assert not ledger.is_due(20 * DAY)
    ledger = renewed(ledger, BUSY, 0)
    assert ledger.figures == TRUE
    assert ledger.is_due(LEAST_TRUST_SECONDS)


def test_corrections_last_only_as_long_as_the_figures_that_they_correct():
    ledger = corrected(renewed(None, BUSY, 0), {"decode": Timing(100, 400)}, 0)
    assert renewed(ledger, BUSY, 0).correction("decode", 0) == pytest.approx(0.25)
    assert renewed(ledger, TRUE, 0).correction("decode", 0) == 1


def test_a_stall_counts_for_little():
    ledger = corrected(renewed(None, TRUE, 0), {"decode": Timing(60, 0.1)}, 0)
    assert 1 < ledger.correction("decode", 0) < 1.15
