"""From logits to a verdict."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

BOUND = 1.1
# A mean KL below this is rounding, and the ratio of two such means says nothing.
NEGLIGIBLE_KL = 1e-4
# Neighbouring tokens err together, so the standard error counts runs of this many as one observation.
BLOCK_TOKENS = 16

Verdict = Literal["within", "unclear", "worse"]


@dataclass(frozen=True)
class Scores:
    """For each position: KL(reference || candidate) in nats, and whether both rank the same token first."""

    kl: NDArray[np.float64]
    agrees: NDArray[np.bool_]


@dataclass(frozen=True)
class Summary:
    mean_kl: float
    top1_agreement: float


@dataclass(frozen=True)
class Comparison:
    edgeserve: Summary
    llama_cpp: Summary
    kl_ratio: float
    kl_ratio_standard_error: float
    verdict: Verdict


def mean_and_error(values: NDArray[np.float64]) -> tuple[float, float]:
    """The mean of a figure for each token, and its standard error."""
    sums = np.add.reduceat(values - values.mean(), np.arange(0, len(values), BLOCK_TOKENS))
    return float(values.mean()), float(sums.std(ddof=1) * math.sqrt(len(sums)) / len(values))


def compare(ours: Scores, plain: Scores) -> Comparison:
    starts = np.arange(0, len(ours.kl), BLOCK_TOKENS)
    our_sums, plain_sums = np.add.reduceat(ours.kl, starts), np.add.reduceat(plain.kl, starts)
    plain_mean = max(plain_sums.mean(), np.finfo(np.float32).tiny)
    ratio = float(our_sums.mean() / plain_mean)
    # The delta method for a ratio of paired sums: what the two have in common cancels.
    error = float((our_sums - ratio * plain_sums).std(ddof=1) / math.sqrt(len(starts)) / plain_mean)
    verdict: Verdict = "worse"
    if ratio <= BOUND or ours.kl.mean() < NEGLIGIBLE_KL:
        verdict = "within"
    elif ratio - 2 * error <= BOUND:
        verdict = "unclear"
    return Comparison(_summarise(ours), _summarise(plain), ratio, error, verdict)


def _summarise(scores: Scores) -> Summary:
    return Summary(float(scores.kl.mean()), float(scores.agrees.mean()))
