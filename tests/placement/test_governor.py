"""The governor against a simulated machine, on which an engine follows the budget late and fills its cache slowly."""

import random
from dataclasses import dataclass
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from edgeserve.placement.memory.governor import MOST_CALM_SECONDS, Observation, govern, pause_seconds
from edgeserve.placement.memory.machine import SystemMemory

GB = 10**9
TICK_SECONDS = 0.02
LEAST_HELD_BYTES = GB // 2
# From a new budget until the engine acts on it, and how fast it then lets go.
LAG_SECONDS, RELEASE_BYTES_PER_S = 0.04, 20 * GB

totals = st.sampled_from([8 * GB, 16 * GB, 24 * GB, 128 * GB])
fills = st.sampled_from([GB // 20, GB // 2, 3 * GB])
seeds = st.integers(0, 2**16)
quick = settings(max_examples=25)


@dataclass(frozen=True)
class Moment:
    at: float
    budget: int
    held: float
    available: float


def simulate(total, owner, seconds, fill=3 * GB, seed=0, noise=20e6):
    """`owner` gives the bytes that other programs hold at each time. Also returns how often the governor looked."""
    draw = random.Random(seed)
    governor, due, held, history, looks = None, 0, LEAST_HELD_BYTES, [], 0
    for tick in range(int(seconds / TICK_SECONDS)):
        now = tick * TICK_SECONDS
        available = total - owner(now) - held
        if now >= due:
            reading = SystemMemory(total, int(max(0, available + draw.uniform(-noise, noise))))
            seen = Observation(now, reading, int(held))
            governor = govern(governor, seen)
            due, looks = now + pause_seconds(governor, seen), looks + 1
        history.append(Moment(now, governor.budget_bytes, held, available))
        target = max(LEAST_HELD_BYTES, history[max(0, tick - round(LAG_SECONDS / TICK_SECONDS))].budget)
        held = min(max(target, held - RELEASE_BYTES_PER_S * TICK_SECONDS), held + fill * TICK_SECONDS)
    return history, looks


def changes(history, since=0):
    return [b.budget - a.budget for a, b in pairwise(history) if a.budget != b.budget and b.at >= since]


def room(total, owner_bytes):
    return SystemMemory(total, total - owner_bytes).room_bytes(0)


def slack(total, owner_bytes):
    return SystemMemory(total, total - owner_bytes).reserve_bytes(0) / 4


@quick
@given(totals, fills, seeds)
def test_neither_noise_nor_our_own_cache_filling_moves_the_budget(total, fill, seed):
    history, _ = simulate(total, lambda _: total // 4, 120, fill, seed)
    assert changes(history) == []
    assert abs(history[-1].budget - room(total, total // 4)) < slack(total, total // 4)


@quick
@given(totals, st.sampled_from([GB // 2, 2 * GB, 4 * GB]), st.floats(50, 51), seeds)
def test_a_program_that_takes_half_of_the_memory_never_runs_out_and_all_comes_back(total, rate, start, seed):
    taken = start + total / 2 / rate
    end = taken + 10

    def owner(now):
        return total // 8 + (min(total / 2, (now - start) * rate) if start < now < end else 0)

    history, _ = simulate(total, owner, end + 15, seed=seed)
    assert min(moment.available for moment in history) > 0
    pressed = total // 8 + total // 2
    for moment in history:
        if taken + 0.5 < moment.at < end:
            assert moment.held < room(total, pressed) + slack(total, pressed) + 20e6
    assert history[-1].budget > room(total, total // 8) - 2 * slack(total, total // 8)
    growth = changes(history, since=end)
    assert len(growth) > 1
    assert min(growth) > 0


@settings(max_examples=15)
@given(totals, st.floats(1, 12), fills, seeds)
def test_a_program_that_comes_and_goes_does_not_make_it_flap(total, period, fill, seed):
    def owner(now):
        return total // 8 + (total // 2 if now % period > period / 2 else 0)

    history, _ = simulate(total, owner, 300, fill, seed)
    # The program comes at least 25 times. The wait doubles five times, and from then on it is tried once in each wait.
    cycles = {b.at // period for a, b in pairwise(history) if a.budget > b.budget < b.held}
    assert len(cycles) <= 5 + 300 / MOST_CALM_SECONDS


def test_even_after_long_unrest_the_memory_comes_back():
    history, _ = simulate(16 * GB, lambda now: 8 * GB * (now < 400 and now % 50 < 5), 400 + MOST_CALM_SECONDS + 10)
    assert history[-1].budget > room(16 * GB, 0) - 2 * slack(16 * GB, 0)


def test_it_looks_seldom_while_memory_is_plentiful():
    assert simulate(64 * GB, lambda _: 0, 60, fill=0)[1] <= 60
