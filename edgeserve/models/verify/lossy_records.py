"""What passes between `verify --lossy` and its children."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgeserve.engine.records import EngineOptions


class Setup(NamedTuple):
    engine: EngineOptions
    # Of sliding attention, which belongs to a request and not to the engine.
    window: int | None = None


class Reading(NamedTuple):
    # For each scored token, in nats.
    kl: NDArray[np.float64]
    surprises: NDArray[np.float64]
    # For each fact, with its depth.
    found: list[tuple[float, bool]]
    # How many times smaller the KV became, by packing it or by dropping tokens.
    times_smaller: float
