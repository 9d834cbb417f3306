"""Drafts, right and wrong, must leave no trace: on real llama.cpp, against the same engine without them."""

import itertools
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from edgeserve.engine.llama import sequences
from edgeserve.engine.records import Constraint, MemoryLimit, Output, Sampling, Speculation
from edgeserve.placement.shape.reading import read_shape
from edgeserve.placement.speculation import ROLLING_BACK
from tests.engine.cores import GREEDY, distance, opened
from tests.support.tiny_models import build
from tests.support.workers import relayed_worker

# ggml computes their attention, or part of it, and rounds a batch differently.
NOT_ON_OUR_KERNELS = {"deepseek2", "grok"}
KINDS = ["granitemoe", "gpt-oss", "qwen35moe", "nemotron_h_moe"]
WARM = Sampling(0.9, top_p=0.95, repeat_penalty=1.2, presence_penalty=0.3, frequency_penalty=0.2, seed=5)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")

    def of(family):
        path = folder / f"{family}.gguf"
        return path if path.exists() else build(family, path, "Q8_0", expert_width=256, context=4096)

    return of


@contextmanager
def drafting(path, texts, longest=15, **options):
    """An engine whose drafts go on as those texts do, for a random number of tokens and with random errors."""
    rng = np.random.default_rng(0)
    with opened(path, speculation=Speculation(longest), **options) as bench:

        def draft(stream, _, room):
            known = stream.chain.tokens.tolist()
            rest = next((text[len(known) :] for text in texts if text[: len(known)] == known), [])
            tokens = [*rest, *[7] * room][: rng.integers(room + 1)]
            return [token if rng.random() < 0.8 else int(rng.integers(256)) for token in tokens]

        bench.core.speculator._draft = draft
        yield bench
        report = bench.core.speculator.report()
        assert 0 < report.accepted < report.drafted or not report.longest


def texts_of(bench):
    """Each request's whole text, once it has ended."""
    texts, add = [], bench.core.batcher.add
    bench.core.batcher.add = lambda *arguments: (texts.append(arguments[-1].tokens), add(*arguments))
    return texts


def both(path, script, **options):
    """The engines, without drafts and with them, after each has run the script."""
    with opened(path, cache_bytes=0, **options) as plain:
        texts = texts_of(plain)
        script(plain)
    with drafting(path, [text.tolist() for text in texts], cache_bytes=0, **options) as drafted:
        script(drafted)
    return plain, drafted


def assert_same(plain, drafted):
    assert drafted.events == plain.events
    assert all(np.array_equal(drafted.logits[request], rows) for request, rows in plain.logits.items())


@pytest.mark.parametrize("family", [*KINDS, "gemma4", "llama4", "granitehybrid", *sorted(NOT_ON_OUR_KERNELS)])
def test_drafts_change_no_logit(family, model):
    plain, drafted = both(model(family), lambda bench: bench.ask(bench.turn(0, 20), 30), parallel=2)
    shape = read_shape(model(family))
    assert bool(drafted.core.speculator.report().longest) == (not shape.state_bytes or family in ROLLING_BACK)
    if family in NOT_ON_OUR_KERNELS:
        assert (
            np.median([distance([a], [b]) for a, b in zip(drafted.logits[1][:9], plain.logits[1], strict=False)]) < 0.03
        )
    else:
        assert_same(plain, drafted)


@pytest.mark.parametrize("family", KINDS)
def test_several_streams_keep_their_tokens_with_seeds_penalties_logprobs_grammars_and_endings(family, model):
    digits = Constraint('%llguidance {"no_forcing": true}\nstart: /[0-9]{30}/')

    def script(bench):
        ending = bench.core.model.ending_tokens()[0]
        bench.send(bench.turn(0, 4), 50, sampling=replace(WARM, ignore_eos=True), output=Output(top_logprobs=2))
        bench.send(bench.turn(1, 4), 50, sampling=WARM, output=Output(digits))
        bench.send(bench.turn(2, 4), 200, sampling=replace(WARM, logit_bias={ending: 5}))
        bench.send(bench.turn(3, 4), 7)
        bench.core.batcher._requests[2].guide.result()
        bench.work()

    plain, drafted = both(model(family), script)
    assert [plain.events[request][-1].reason for request in (1, 2, 3, 4)] == ["length", "stop", "stop", "length"]
    assert_same(plain, drafted)


def test_drafts_change_no_logit_when_a_sliding_windows_cache_wraps_round(model):
    """It has 1,280 cells here."""

    def script(bench):
        for seed in range(4):
            bench.ask(bench.turn(seed, 1270), 30)
            bench.core.residents.evict_all(save=False)

    assert_same(*both(model("gpt-oss"), script, parallel=1))


@pytest.mark.parametrize("family", [*KINDS, "saved whole"])
def test_no_rejected_token_reaches_a_page_or_a_checkpoint(family, model, monkeypatch):
    if family == "saved whole":
        monkeypatch.setattr(sequences, "_SAVED_WHOLE", {family := "qwen35moe"})
    with opened(model(family), cache_bytes=0) as plain:
        prompt = plain.turn(0, 240)
        text = prompt + plain.answer(plain.ask(prompt, 60))
    with drafting(model(family), [text]) as bench:
        request, rejected = bench.send(prompt, 60), [0]
        # The client leaves right after a rejection, when a page has been filled.
        while (generated := len(bench.logits[request])) < 30 or rejected[-1] == rejected[-2]:
            bench.core.step()
            rejected.append((report := bench.core.speculator.report()).drafted - report.accepted)
        bench.core.batcher.remove(request)
    with opened(model(family)) as bench:
        resumed = bench.ask(prompt, 60, generated=text[len(prompt) :][:generated])
        assert bench.computed == 60 - generated
    assert np.array_equal(bench.logits[resumed], plain.logits[1][generated:])


@pytest.mark.parametrize("family", KINDS[:3])
def test_streams_that_are_parked_or_fill_the_context_lose_nothing(family, model):
    def script(bench):
        for seed in range(2):
            bench.send(bench.turn(seed, 100), 60)
        bench.work()
        bench.core.residents.evict_all(save=False)
        bench.ask(bench.turn(2, 226), 30)

    plain, drafted = both(model(family), script, context_tokens=256)
    assert [len(drafted.answer(request)) for request in (1, 2, 3)] == [60, 60, 30]
    assert all(drafted.answer(request) == plain.answer(request) for request in (1, 2, 3))
    assert np.array_equal(drafted.logits[3], plain.logits[3])
    assert drafted.core.context.sequences.cells.used == 0


def test_drafts_change_no_logit_with_experts_on_the_disk(model):
    def script(bench):
        bench.ask(bench.turn(0, 10), 30)
        assert bench.core.activity().store.ssd_bytes

    assert_same(*both(model("granitemoe"), script, memory=MemoryLimit(target_bytes=0)))


def test_drafts_change_no_logit_with_layers_on_a_peer(model):
    with relayed_worker() as worker:
        for family, layers in (("gpt-oss", (0, 2)), ("qwen35moe", (0, 1))):
            remotes = (worker.remote(*layers),)
            assert_same(*both(model(family), lambda bench: bench.ask(bench.turn(0, 10), 30), remotes=remotes))


def test_drafts_are_not_timed_as_single_tokens_or_as_prompts(model):
    with drafting(model("granitemoe"), []) as bench:
        noted, bench.core.batcher._pace.note = [], lambda spans, _: noted.append(spans)
        bench.core.speculator._draft = lambda _, __, room: [7] * room
        bench.ask(bench.turn(0, 10), 30, sampling=replace(GREEDY, logit_bias={7: 4}))
        activity = bench.core.activity()
    assert activity.decode.tokens == activity.prompt.tokens == 0 and max(end - start for [(start, end)] in noted) == 10
    assert activity.speculative.tokens == 29 and activity.speculative.seconds > 0


def test_a_batch_may_be_shorter_than_a_tick_of_the_clock(model, monkeypatch):
    """On Windows before Python 3.13, `monotonic` ticks every 16 ms."""
    with (
        opened(model("granitemoe"), speculation=Speculation(15), cache_bytes=0) as bench,
        monkeypatch.context() as patch,
    ):
        patch.setattr(time, "monotonic", itertools.repeat(time.monotonic()).__next__)
        assert bench.answer(bench.ask([7] * 9, 20, sampling=replace(GREEDY, logit_bias={7: 100}))) == [7] * 20
        assert bench.core.speculator.report().accepted


def test_drafts_leave_the_distribution_as_it_is(model):
    """The tokens of many answers, against the chances that the model gives them."""
    with opened(model("granitemoe"), speculation=Speculation(15), cache_bytes=0, parallel=1) as bench:
        prompt, likely = bench.turn(0, 3), {7: 100, 8: 100, 9: 100}
        bench.core.speculator._draft = lambda _, __, room: [7] * room
        seen, expected = Counter(), Counter()
        for seed in range(120):
            request = bench.ask(prompt, 4, sampling=Sampling(3, logit_bias=likely, seed=seed))
            seen.update(enumerate(bench.answer(request)))
            for place, row in enumerate(bench.logits[request]):
                weights = np.exp(row[list(likely)] / 3)
                expected.update({(place, t): w for t, w in zip(likely, weights / weights.sum(), strict=True)})
        assert bench.core.speculator.report().accepted > 20
    # Of the chi-squared distribution with 8 degrees of freedom, one in a thousand lies beyond this.
    assert sum((seen[key] - count) ** 2 / count for key, count in expected.items()) < 26.1
