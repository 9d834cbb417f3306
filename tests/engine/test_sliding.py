"""Sliding attention on real llama.cpp, against a transformer in NumPy that has a mask and no cache."""

import gguf
import numpy as np
import pytest

from edgeserve.engine.llama import sequences
from edgeserve.engine.records import Output, Sampling
from edgeserve.engine.residency import saving
from edgeserve.engine.sliding import Window, why_it_cannot_slide, why_it_never_slides
from edgeserve.kv import pages
from tests.engine.cores import distance, opened
from tests.engine.test_speculation import drafting
from tests.support.tiny_models import build

# So tokens are dropped four at a time.
WINDOW, STEP = 32, 4
SLIDING = Output(window=WINDOW)
# The seed alone chooses among these tokens, so that no text hangs on rounding.
DICE = Sampling(logit_bias=dict.fromkeys(range(30, 250), 1e12), seed=1)
KINDS = ["llama", "qwen35moe", "gpt-oss"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {name: build(name, folder / f"{name}.gguf", "F16", expert_width=64, vocabulary_size=320) for name in KINDS}


@pytest.fixture
def short_pages(monkeypatch):
    """Each is saved as soon as it is whole."""
    monkeypatch.setattr(pages, "PAGE_TOKENS", 16)
    monkeypatch.setattr(saving, "_MOST_UNSAVED_TOKENS", 0)


def reference(path, prompt, answer, window=WINDOW):
    """The logits from which each token of the answer is drawn."""
    weights = {t.name.removesuffix(".weight"): t.data.astype(np.float32) for t in gguf.GGUFReader(path).tensors}
    state = weights["token_embd"][prompt + answer[:-1]]
    query, key = np.indices((len(state),) * 2)
    block_start = query - (query - len(prompt)) % STEP
    mask = np.where((key <= query) & ((key < len(prompt)) | (key >= block_start - window)), 0, -np.inf)
    turns = np.exp(1j * np.outer(range(len(state)), 1e4 ** -np.linspace(0, 1, 32, endpoint=False))).astype("c8")

    def normed(name):
        return state / np.sqrt((state**2).mean(-1, keepdims=True) + 1e-5) * weights[name]

    for layer in ("blk.0.", "blk.1."):
        inputs = normed(layer + "attn_norm")
        q, k, v = ((inputs @ weights[f"{layer}attn_{part}"].T).reshape(len(state), -1, 64) for part in "qkv")
        q, k = ((heads.view("c8") * turns[:, None]).view("f4") for heads in (q, k))
        scores = np.exp(q.transpose(1, 0, 2) @ k.repeat(2, 1).transpose(1, 2, 0) / 8 + mask).astype("f4")
        mixed = scores / scores.sum(-1, keepdims=True) @ v.repeat(2, 1).transpose(1, 0, 2)
        state = state + np.hstack(mixed) @ weights[layer + "attn_output"].T
        gate, up = (normed(layer + "ffn_norm") @ weights[f"{layer}ffn_{part}"].T for part in ("gate", "up"))
        state = state + (gate / (1 + np.exp(-gate)) * up) @ weights[layer + "ffn_down"].T
    return (normed("output_norm") @ weights["output"].T)[len(prompt) - 1 :]


def errors(found, expected):
    return np.array([distance([row], [other]) for row, other in zip(found, expected, strict=True)])


def slide(bench, prompt, tokens, **order):
    return bench.send(prompt, tokens, sampling=DICE, output=SLIDING, **order)


def work_until(bench, request, tokens):
    while len(bench.logits[request]) < tokens:
        bench.core.step()


def test_an_answer_that_outgrows_the_context_agrees_with_the_reference_in_the_same_cells(models):
    with opened(models["llama"], context_tokens=256) as bench:
        context, prompt = bench.core.context, bench.turn(0, 256 - WINDOW - STEP)
        assert Window(len(prompt), WINDOW).answer_room(bench.core.facts) == 2048 - len(prompt)
        assert Window(len(prompt) + 1, WINDOW).answer_room(bench.core.facts) == WINDOW + STEP - 1
        request = slide(bench, prompt, 160)
        bench.work()
        answer = bench.answer(request)
        assert errors(bench.logits[request], reference(models["llama"], prompt, answer)).max() < 0.01
        assert errors(bench.logits[request], reference(models["llama"], prompt, answer, WINDOW + 1)).max() > 0.03
        assert context.sequences.cells.used == len(prompt) and context.footprint.cells_touched < 256 + 4
        # The speed model learns from how much each token has read.
        decode = bench.core.activity().decode
        assert decode.positions / decode.tokens < 256


def test_freed_cells_are_filled_again_in_a_context_with_room_to_spare(models):
    """llama.cpp saves a sequence's cells in the order in which they lie, each as its position, 1 and its slot."""
    with opened(models["llama"]) as bench:
        work_until(bench, slide(bench, bench.turn(0, 20), 200), 150)
        context = bench.core.context
        saved = context.sequences._get(0, 0)
        count = saved[12:16].view("i4")[0]
        positions = saved[16:][: 12 * count].view("i4")[::3]
        assert count == context.sequences.cells.used <= 20 + WINDOW + STEP
        places_in_a_ring = (positions[20:] - 20) % (WINDOW + STEP)
        assert positions.max() == 168 and (np.diff(places_in_a_ring) > 0).all()


def test_streams_with_drafts_and_too_little_room_agree_with_the_reference_beside_an_exact_one(models):
    path = models["llama"]
    with opened(path, cache_bytes=0) as plain:
        answer = plain.answer(plain.ask([1], 150, sampling=DICE))
        prompts = [plain.turn(seed, length) for seed, length in enumerate([70, 60, 40, 5])]
    with drafting(path, [prompt + answer for prompt in prompts], context_tokens=256) as bench:
        requests = [slide(bench, prompt, 150) for prompt in prompts[:3]] + [bench.send(prompts[3], 150, sampling=DICE)]
        bench.work()
        assert bench.core.batcher.tally.widest_batch >= 3
        for request, prompt, window in zip(requests, prompts, [WINDOW] * 3 + [2048], strict=True):
            assert errors(bench.logits[request], reference(path, prompt, answer, window)).max() < 0.01


@pytest.mark.parametrize("family", KINDS)
def test_an_answer_goes_on_alike_after_a_new_context_or_engine_and_with_drafts(family, models, short_pages):
    with opened(models[family], cache_bytes=0) as bench:
        prompt = bench.turn(0, 40)
        exact, request = bench.send(prompt, 100, sampling=DICE), slide(bench, prompt, 100)
        bench.work()
        answer, expected = bench.answer(request), bench.logits[request]
        lost = errors(expected, bench.logits[exact])
        assert np.median(lost[: WINDOW + STEP]) < 0.003 and np.median(lost[WINDOW + STEP :]) > 0.03
    with drafting(models[family], [prompt + answer], longest=3) as bench:
        request = slide(bench, prompt, 100)
        for tokens in (WINDOW + STEP - 1, WINDOW + STEP + 1, 60):
            work_until(bench, request, tokens)
            bench.core._renew()
        bench.work()
        assert np.quantile(errors(bench.logits[request], expected), 0.9) < 0.005
        # An exact text leaves pages of tokens that the answer must no longer see.
        bench.ask([*prompt, *answer, 1])
        request = slide(bench, prompt, 100, generated=answer[:80])
        bench.work()
        assert bench.answer(request) == answer[80:]
        assert np.median(errors(bench.logits[request], expected[80:])) < 0.005


@pytest.mark.parametrize("family", KINDS)
def test_only_what_is_exact_is_saved_lent_or_shared(family, models, short_pages):
    with opened(models[family]) as bench:
        core, prompt = bench.core, [*bench.turn(0, 40), *bench.turn(1, 20)]
        request, first_drop = slide(bench, prompt, 200), Window(len(prompt), WINDOW).first_drop
        work_until(bench, request, 100)
        chain = core.batcher._requests[request].chain

        def ends_of(names):
            cuts = map(chain.page_to, range(1, len(chain) + 1))
            return [page.end for page in cuts if page.name in names or page.checkpoint.name in names]

        assert 40 <= max(ends_of(core.residents.page_sizes())) <= len(prompt)
        assert 40 <= max(ends_of(core.tiers.index)) <= first_drop
        # Another owner's text is computed afresh.
        text = chain.tokens.tolist()
        beside, afresh = bench.send(text), bench.send(text, owner=b"other")
        work_until(bench, beside, 1)
        assert request in core.batcher._requests and 40 <= bench.cached(beside) <= first_drop
        bench.work()
        assert distance(bench.logits[beside], bench.logits[afresh]) < 0.01
        core.residents.evict_all(save=True)
        ends = ends_of(core.tiers.index)
        assert ends and max(ends) <= len(text) and not core.context.sequences.cells.used


def test_a_request_does_not_wait_for_tokens_that_will_never_be_shared(models):
    with opened(models["llama"], cache_bytes=0) as bench:
        prompt, answer = bench.turn(0, 20), bench.turn(1, 200)
        resumed = bench.send(prompt, 400, sampling=DICE, output=Output(window=128), generated=answer)
        work_until(bench, bench.send(prompt + answer), 1)
        assert len(bench.logits[resumed]) < 50


def test_what_cannot_slide_says_why(models, monkeypatch):
    with opened(models["llama"], context_tokens=256) as bench:
        assert not why_it_never_slides(128, bench.core.facts)
        assert "lower --window" in why_it_never_slides(250, bench.core.facts)
    monkeypatch.setattr(sequences, "_SAVED_WHOLE", {"qwen35moe"})
    with opened(models["qwen35moe"]) as bench:
        assert "qwen35moe" in why_it_cannot_slide(bench.core.facts) == why_it_never_slides(WINDOW, bench.core.facts)
