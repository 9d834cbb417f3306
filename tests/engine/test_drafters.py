"""Drafts from a model's own head and from a draft model, on real llama.cpp."""

from contextlib import ExitStack

import pytest

from edgeserve.engine.drafting import BatchCosts
from edgeserve.engine.llama import drafters
from edgeserve.engine.records import LONGEST_DRAFT, Beams, Output, Speculation
from edgeserve.errors import UserError
from edgeserve.kv.pages import Chain
from edgeserve.placement.records import Wishes
from edgeserve.placement.shape.reading import read_shape
from edgeserve.placement.speculation import WITH_HEADS, with_affordable_drafts
from tests.engine.cores import opened
from tests.engine.heads import counting, with_head
from tests.placement.samples import node
from tests.support.tiny_models import build


@pytest.fixture(autouse=True)
def drafts_are_cheap(monkeypatch):
    """Whatever the clock says."""
    monkeypatch.setattr(BatchCosts, "note", lambda costs, *_: setattr(costs, "unit_seconds", 1000))


@pytest.mark.parametrize("family", sorted(WITH_HEADS))
def test_a_head_is_planned_for_and_drafts_from_the_right_state(family, tmp_path, monkeypatch):
    monkeypatch.setattr(drafters, "DRAFTER_CONTEXT_TOKENS", 256)
    monkeypatch.setattr(drafters, "DRAFTER_BATCH_TOKENS", 128)
    path, wanted = with_head(family, tmp_path / "model.gguf"), Speculation(LONGEST_DRAFT, head=True)
    speculation = with_affordable_drafts(read_shape(path), Wishes(speculation=wanted), node(10**10)).speculation
    assert speculation.head and speculation.drafter_bytes > read_shape(path).table_bytes
    with opened(path, speculation=speculation, cache_bytes=0, parallel=1) as bench:
        # Nothing here can be looked up. The first text is longer than the head's context.
        assert bench.answer(bench.ask([0] * 200, 150)) == list(range(1, 151))
        bench.core._renew()
        assert bench.answer(bench.ask([200], 20)) == list(range(201, 221))
        report = bench.core.speculator.report()
        # A search with one beam is alone in its batches too, but its text does not grow.
        if bench.core.facts.most_beams:
            [beam] = bench.events[bench.ask([7], 3, output=Output(beams=Beams(1)))][-1].beams
            assert [token.id for token in beam.tokens] == [8, 9, 10]
    assert report.sources == ["lookup", "head"] and report.accepted == report.drafted > 120


@pytest.mark.parametrize("family", ["granitemoe", "granitehybrid"])
def test_a_draft_model_predicts_as_it_would_alone_after_taking_its_drafts_back(family, tmp_path):
    path = build(family, tmp_path / "draft.gguf", "Q8_0", expert_width=256)
    with opened(path, cache_bytes=0) as bench, ExitStack() as cleanup:
        prompt = bench.turn(0, 10)
        text = prompt + bench.answer(bench.ask(prompt, 30))
        drafter, chain = drafters.DraftModel(path, bench.core.model, 1, True, cleanup), Chain(b"", (), prompt)
        assert not drafter._context.kernels.store_report().ssd_bytes
        for count, kept in [(3, 1), (1, 2), (7, 4), (3, 4), (3, 1), (7, 0)]:
            assert drafter.draft(chain, count) == text[len(chain) :][:count]
            for token in text[len(chain) :][:kept]:
                chain.append(token)


def test_a_useless_draft_model_is_soon_left_alone_and_another_vocabulary_is_refused(tmp_path):
    path = counting(build("granitemoe", tmp_path / "model.gguf", "F16", expert_width=256))
    draft = build("llama", tmp_path / "draft.gguf", "Q8_0")
    with opened(path, cache_bytes=0, speculation=Speculation(15, draft)) as bench:
        assert bench.answer(bench.ask([0], 100)) == list(range(1, 101))
        assert 0 < bench.core.speculator.report().drafted < 10
    other = build("llama", draft, "Q8_0", vocabulary_size=2048)
    with pytest.raises(UserError, match="another vocabulary"), opened(path, speculation=Speculation(15, other)):
        pass
