"""Learns how soon pages are used again, from the hits that this engine sees. Pure."""

from enum import IntEnum
from math import prod

import numpy as np
from numpy.typing import NDArray


class History(IntEnum):
    # Of a prompt that continued nothing, as side requests do.
    OPENED = 0
    # Of a prompt that continued a known text, as an agent's next turn does.
    CONTINUED = 1
    # Clients may send it back changed, or not at all.
    GENERATED = 2
    REUSED = 3
    # Found on disk: from an earlier run, or of another model.
    INHERITED = 4


# Ages are counted in spans that double, from a few seconds to over a month.
_ENDS = 8 * 2.0 ** np.arange(20)
_WIDTHS = np.diff(_ENDS, prepend=0)
# Before anything is seen: the share of pages that are used again in each span, and how many pages that belief is worth.
_PRIOR_SHARES = np.array([0.03, 0.1, 0.05, 0.15, 0.03])[:, None]
_PRIOR_PAGES = 8
_PAGES_REMEMBERED = 20_000


class Reuse:
    def __init__(self) -> None:
        self._hits, self._exposure = np.zeros((2, len(History), len(_ENDS)))

    def observe(self, history: History, age: float, hit: bool) -> None:
        """A page was used again at that age, or was lost sight of."""
        self._exposure[history] += _lived(np.array(age), np.arange(len(_ENDS)))
        self._hits[history, _span(age)] += hit
        if self._exposure[history, 0] > _PAGES_REMEMBERED:
            self._hits[history] /= 2
            self._exposure[history] /= 2

    def chances(self, histories: NDArray[np.intp], ages: NDArray[np.float64]) -> NDArray[np.float64]:
        """For every page that still waits for a hit: the hits to expect for each second that it is kept.

        That they have waited so long is evidence too. A page counts as kept for the time that suits it best.
        """
        spans = _span(ages)
        exposure = self._exposure + _exposure_of(histories, ages, spans)
        hazard = np.minimum((self._hits + _PRIOR_SHARES * _PRIOR_PAGES) / (exposure + _PRIOR_PAGES), 0.95)
        waiting = np.cumprod(1 - hazard, axis=1) / (1 - hazard)
        hits, seconds = waiting * hazard, waiting * _WIDTHS
        best = [(hits[:, span:].cumsum(1) / seconds[:, span:].cumsum(1)).max(1) for span in range(len(_ENDS))]
        return np.array(best)[spans, histories]


def _span(ages: float | NDArray[np.float64]) -> NDArray[np.intp]:
    return np.minimum(np.searchsorted(_ENDS, np.asarray(ages)), len(_ENDS) - 1)


def _lived(ages: NDArray[np.float64], spans: NDArray[np.intp]) -> NDArray[np.float64]:
    """The share of each span that has passed at that age."""
    return np.clip((ages - (_ENDS - _WIDTHS)[spans]) / _WIDTHS[spans], 0, 1)


def _exposure_of(
    histories: NDArray[np.intp], ages: NDArray[np.float64], spans: NDArray[np.intp]
) -> NDArray[np.float64]:
    """Each page has lived through all spans before its own, and a part of that."""
    places, shape = histories * len(_ENDS) + spans, (len(History), len(_ENDS))
    pages, parts = (np.bincount(places, each, prod(shape)).reshape(shape) for each in (None, _lived(ages, spans)))
    return pages.sum(1, keepdims=True) - pages.cumsum(1) + parts
