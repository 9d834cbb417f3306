"""How far to trust what was measured, and when to measure again. Pure.

Nothing here can get stuck. Every measurement runs out; the next one tries every thread count and read size again,
whatever was chosen meanwhile; two measurements push out all before them; and corrections fade.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field

MINUTE, DAY = 60, 86_400
# Trust grows with each measurement that confirms the last, so a busy spell misleads for only a few times its length.
LEAST_TRUST_SECONDS, TRUST_GROWTH, MOST_TRUST_SECONDS = 15 * MINUTE, 8, 30 * DAY
# Figures within this factor of each other confirm each other.
AGREEMENT = 1.4
LARGEST_CORRECTION = 16
# A correction goes halfway to what is seen in this much work, and halfway back to 1 in this much time.
HALF_LEARNT_SECONDS, HALF_FADED_SECONDS = 2, 7 * DAY

Rate = Annotated[float, Field(gt=0, allow_inf_nan=False)]
# Speeds, by name.
Figures = Annotated[Mapping[str, Rate], Field(min_length=1)]
Time = Annotated[float, Field(allow_inf_nan=False)]


@dataclass(frozen=True)
class Correction:
    factor: Annotated[float, Field(ge=1 / LARGEST_CORRECTION, le=LARGEST_CORRECTION)]
    seen_at: Time


@dataclass(frozen=True)
class Timing:
    """Of some work done while serving. The prediction is from the measured figures alone."""

    seconds: float
    predicted_seconds: float


@dataclass(frozen=True)
class Ledger:
    """All that is known of one CPU or disk."""

    latest: Figures
    previous: Figures
    measured_at: Time
    trust_seconds: Annotated[float, Field(gt=0, le=MOST_TRUST_SECONDS)]
    corrections: Mapping[str, Correction]
    format: Literal[1] = 1

    @property
    def figures(self) -> Figures:
        """Other programs can only slow a measurement down, so a loss must be seen twice to be believed."""
        return {name: max(rate, self.previous.get(name, 0)) for name, rate in self.latest.items()}

    def is_due(self, now: float) -> bool:
        # A clock that was wrong when this was written must not keep it for ever.
        return abs(now - self.measured_at) >= self.trust_seconds

    def correction(self, name: str, now: float) -> float:
        kept = self.corrections.get(name, Correction(1.0, now))
        return kept.factor ** (0.5 ** (abs(now - kept.seen_at) / HALF_FADED_SECONDS))


def renewed(ledger: Ledger | None, figures: Figures, now: float) -> Ledger:
    if ledger is None:
        return Ledger(figures, figures, now, LEAST_TRUST_SECONDS, {})
    longer = min(ledger.trust_seconds * TRUST_GROWTH, MOST_TRUST_SECONDS)
    trust = longer if _agree(figures, ledger.latest) else LEAST_TRUST_SECONDS
    new = Ledger(figures, ledger.latest, now, trust, ledger.corrections)
    # Corrections were learnt against the figures of their time.
    return new if _agree(new.figures, ledger.figures) else replace(new, corrections={})


def corrected(ledger: Ledger, timings: Mapping[str, Timing], now: float) -> Ledger:
    corrections = dict(ledger.corrections)
    for name, timing in timings.items():
        # The lesser of the two, so that a stall, such as compiling a kernel, weighs only as much as the work in it.
        work_seconds = min(timing.seconds, timing.predicted_seconds * ledger.correction(name, now))
        if work_seconds > 0:
            old_share = 0.5 ** (work_seconds / HALF_LEARNT_SECONDS)
            seen = _bounded(timing.seconds / timing.predicted_seconds)
            factor = ledger.correction(name, now) ** old_share * seen ** (1 - old_share)
            corrections[name] = Correction(_bounded(factor), now)
    return replace(ledger, corrections=corrections)


def _bounded(factor: float) -> float:
    return min(max(factor, 1 / LARGEST_CORRECTION), LARGEST_CORRECTION)


def _agree(left: Figures, right: Figures) -> bool:
    """Most of them must: among a dozen short timings, one or two are always off."""
    close = [name for name in left if 1 / AGREEMENT <= right.get(name, 0) / left[name] <= AGREEMENT]
    return len(close) >= 0.75 * len(left)
