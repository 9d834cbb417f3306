"""What the planner says of a share, against a real worker."""

import pytest

from edgeserve.engine.llama import Context, Model, Run
from edgeserve.engine.records import BATCH_TOKENS, EngineOptions
from edgeserve.placement.costs.traffic import traffic
from edgeserve.placement.planner import make_plan
from edgeserve.placement.records import Wishes
from edgeserve.placement.shape.reading import read_shape
from edgeserve.placement.split import Span, Split
from tests.placement.samples import GB, node, pool
from tests.support.tiny_models import build
from tests.support.workers import relayed_worker


@pytest.mark.parametrize("span", [Span("n1", 1, 4, False), Span("n1", 1, 3, True)], ids=str)
def test_a_share_fits_in_what_it_asks_for_and_sends_about_what_is_predicted(span, tmp_path):
    path = build("granitemoe", tmp_path / "model.gguf", "Q8_0", layers=4, context=32768)
    shape, wishes = read_shape(path), Wishes(32768, split=Split((span,)))
    [share] = make_plan(shape, pool(node(8 * GB), node(8 * GB)), wishes).shares
    with relayed_worker(share.needed_bytes) as worker:
        remotes = [worker.remote(span.start, span.stop, span.experts_only)]
        with (
            Model(path, unread=True, remotes=remotes) as model,
            Context(model, EngineOptions(path, 32768, 1), 8) as context,
        ):
            context.decode([Run(0, 0, [1] * BATCH_TOKENS, 1)])
            context.decode([Run(0, BATCH_TOKENS, [1], 1)])
            before = worker.counts()
            context.decode([Run(0, BATCH_TOKENS + 1, [1], 1)])
            round_trips, sent, received = (new - old for new, old in zip(worker.counts(), before, strict=True))
    predicted, _ = traffic(shape, wishes, span, BATCH_TOKENS)
    assert round_trips == predicted.round_trips and sent + received == pytest.approx(predicted.size_bytes, rel=0.35)
