"""The choice of a draft, and looking one up."""

from array import array
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeserve.engine import speculator
from edgeserve.engine.drafting import Batch, BatchCosts, best_draft
from edgeserve.engine.llama import Run
from edgeserve.engine.lookup import Lookup
from edgeserve.kv.pages import Chain


def test_a_draft_is_shorter_where_it_costs_more_or_is_less_likely_down_to_none():
    def length(chance, power, streams=1, room=15):
        return best_draft([chance] * room, streams, lambda tokens: (streams + tokens) ** power).tokens

    assert [length(chance, 0.6) for chance in (0.98, 0.87, 0.75, 0.4)] == [15, 7, 3, 0]
    assert [length(0.9, power) for power in (0.3, 0.8, 1)] == [15, 3, 0]
    assert (length(0.98, 0.6, streams=3), length(0.98, 0.6, room=6), length(1, 0.1, room=0)) == (13, 3, 0)


@pytest.mark.parametrize("power", [0.15, 0.95])
def test_costs_are_learnt_through_noise_pauses_and_a_changing_load(power):
    rng, costs = np.random.default_rng(0), BatchCosts()
    for step in range(300):
        drafted, load = int(rng.choice([0, 0, 0, 3, 15])), 1 + step / 100
        pause = 20 if step % 50 == 49 else 1
        costs.note(1, drafted, 0.02 * (1 + drafted) ** power * load * pause * rng.lognormal(0, 0.1))
    assert costs.relative(Batch(1, 15)) == pytest.approx(16**power, rel=0.15)


def test_a_size_is_not_judged_by_its_first_batch():
    costs = BatchCosts()
    usual = costs.relative(Batch(1, 15))
    for drafted, seconds in [(0, 1), (0, 1), (15, 20), (0, 1)]:
        costs.note(1, drafted, seconds)
    assert costs.relative(Batch(1, 15)) == usual


def following(tokens, more):
    lookup = Lookup(text := array("i", tokens), len(tokens) + len(more))
    text.extend(more)
    lookup.catch_up()
    return lookup


def test_the_longest_match_is_copied_and_a_loop_goes_round():
    assert following([1, 2, 3, 4, 5, 9, 2, 3, 6], [1, 2, 3]).draft(3) == [4, 5, 9]
    assert following([7, 1, 2, 1, 2], []).draft(5) == [1, 2, 1, 2, 1]
    assert following([1, 2], [3]).chances(4) == []


def test_a_copy_goes_on_after_an_edit():
    source = [*range(100, 120), 5, 6, 7, *range(120, 200), 5, 8, 8]
    assert following(source, [*range(100, 119), 42, 43, 5]).draft(2) == [6, 7]


def test_an_edit_is_made_again_in_later_drafts_until_it_fails():
    source = [*range(100, 120), 5, *range(120, 140), 5, *range(140, 160), 5, 160, 5, 161]
    text = [*range(100, 120), 6, 7, *range(120, 138)]
    assert following(source, text).draft(6) == [138, 139, 6, 7, 140, 141]
    assert following(source, [*text, 138, 139, 6]).draft(2) == [7, 140]
    assert following(source, [*text, 138, 139, 5, *range(140, 159)]).draft(3) == [159, 5, 160]


def test_an_answer_that_opens_with_a_copy_is_trusted_sooner_than_one_that_repeats_the_question():
    prompt = list(range(100, 300))
    copy, echo = (following(prompt, [1, *range(start, start + 4)]).chances(1)[0] for start in (110, 280))
    assert copy > 0.8 and echo < 0.5


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 30), st.lists(st.integers(0, 5), max_size=2)), max_size=9))
def test_any_edited_copy_has_a_draft_wherever_it_has_chances(pieces):
    text = array("i", [token * token % 11 for token in range(45)])
    lookup = Lookup(text, 400)
    for start, length, inserted in pieces:
        for token in [*text[-start:][:length], *inserted]:
            text.append(token)
            lookup.catch_up()
            assert not lookup.chances(15) or len(lookup.draft(15)) == 15


def test_guesses_that_keep_failing_are_no_longer_trusted():
    def chance(ends):
        return following([0], [token for end in ends for token in (1, 2, 3, 4, end)] + [1, 2, 3, 4]).chances(1)[0]

    assert chance(range(10, 30)) < 0.25 and chance([9] * 20) > 0.95


@pytest.mark.parametrize(("token_seconds", "pays"), [(0.1, True), (1, False)])
def test_a_drafter_is_judged_by_its_pace_once_it_has_caught_up(token_seconds, pays, monkeypatch):
    clock, chain = [0], Chain(b"", (), [0])
    monkeypatch.setattr(speculator, "time", SimpleNamespace(perf_counter=lambda: clock[0]))

    def draft(_, count):
        clock[0] += count * token_seconds if clock[0] else 50
        return list(range(len(chain), len(chain) + count))

    drafts = speculator.Speculator(15, SimpleNamespace(name="head", follow=lambda *_: None, draft=draft))
    stream = speculator.Stream(chain, 1000)
    for _ in range(30):
        _, tokens = drafts.draft([stream], 100) or (None, [])
        size = len(tokens) + 1
        drafts.note([Run(0, len(chain) - 1, [0, *tokens], size)], size**0.6, chain, size)
        for _ in range(size):
            chain.append(len(chain))
    assert (drafts.report().drafted > 30) == pays
