import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from edgeserve.engine.logprobs import kl_divergence
from edgeserve.models.verify.statistics import Scores, compare

LOGITS = arrays(np.float32, 20, elements=st.floats(-1000, 1000, width=32))


def scores(kl):
    return Scores(kl, kl < 0.1)


@given(LOGITS, LOGITS)
def test_kl_is_torchs(reference, logits):
    expected, found = (torch.tensor(row).double().log_softmax(0) for row in (reference, logits))
    kl = torch.nn.functional.kl_div(found, expected, reduction="sum", log_target=True).item()
    assert kl_divergence(reference, logits) == pytest.approx(kl, abs=1e-9)


def draw(seed, ratio, tokens):
    """Heavy-tailed, as real divergences are, and with noise that lasts over neighbouring tokens."""
    random = np.random.default_rng(seed)
    shared = 0.05 * random.lognormal(size=tokens)
    ours, plain = shared * random.lognormal(sigma=0.3, size=(2, tokens // 8)).repeat(8, axis=1)
    return compare(scores(ratio * ours), scores(plain))


def test_the_standard_error_is_the_spread_of_the_ratio():
    comparisons = [draw(seed, 1, 4096) for seed in range(300)]
    claimed = np.mean([comparison.kl_ratio_standard_error for comparison in comparisons])
    assert claimed == pytest.approx(np.std([comparison.kl_ratio for comparison in comparisons]), rel=0.15)


@pytest.mark.parametrize(("ratio", "verdict"), [(1.0, "within"), (1.25, "worse")])
def test_verdicts(ratio, verdict):
    assert {draw(seed, ratio, 4096).verdict for seed in range(20)} == {verdict}


def test_one_outlier_is_unclear_and_rounding_is_no_fault():
    plain = np.full(256, 0.05)
    assert compare(scores(np.r_[5, plain[1:]]), scores(plain)).verdict == "unclear"
    assert compare(scores(plain * 1e-5), scores(plain * 0)).verdict == "within"
