"""Times work that several threads do at once."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Part = TypeVar("Part")


def round_seconds(work: Callable[[Part], object], parts: Sequence[Part], total_seconds: float) -> list[float]:
    """Of each round, in which every part has a thread. The work must release the GIL."""
    rounds: list[float] = []
    with ThreadPoolExecutor(len(parts)) as pool:
        list(pool.map(work, parts))
        while sum(rounds) <= total_seconds:
            start = time.perf_counter()
            list(pool.map(work, parts))
            rounds.append(time.perf_counter() - start)
    return rounds
