"""How likely the model itself found a token, and how far two of its predictions are apart."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from edgeserve.engine.records import Logprob

# JSON has no infinity.
_IMPOSSIBLE = -9999.0


def log_total(logits: NDArray[np.float32]) -> float:
    """A logit less this is a log probability."""
    peak = logits.max()
    return float(peak) + float(np.log(np.exp(logits - peak).sum()))


def logprob(logits: NDArray[np.float32], token: int, likeliest: int, piece: Callable[[int], bytes]) -> Logprob:
    offset = log_total(logits)

    def of(token: int, others: tuple[Logprob, ...] = ()) -> Logprob:
        return Logprob(piece(token), max(float(logits[token]) - offset, _IMPOSSIBLE), others)

    count = min(likeliest, len(logits))
    top = np.argpartition(logits, -count)[-count:].tolist() if count else []
    return of(token, tuple(map(of, sorted(top, key=lambda other: (-logits[other], other)))))


def kl_divergence(reference_logits: NDArray[np.float32], logits: NDArray[np.float32]) -> float:
    expected, found = _log_softmax(reference_logits), _log_softmax(logits)
    return max(float(np.sum(np.exp(expected) * (expected - found))), 0.0)


def surprise(logits: NDArray[np.float32], token: int) -> float:
    return -float(_log_softmax(logits)[token])


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())
