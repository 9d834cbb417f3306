"""Measures RAM and the expert kernels. It loads llama.cpp, so it runs only in a child process."""

import statistics
from collections import defaultdict

import numpy as np

from edgeserve.engine.kernels import open_launcher
from edgeserve.placement.profile import figures
from edgeserve.placement.profile.ledger import Figures
from edgeserve.placement.profile.rounds import round_seconds
from experts.ggml.rates import Experts
from experts.ggml.workbench import Workbench
from experts.kernels import targets
from experts.kernels.library import Library
from experts.pages import untouched

_KERNEL_SECONDS, _MEMORY_SECONDS = 0.6, 0.1
# Each thread count has several turns, so that a slow moment does not fall on one alone.
_TURNS = 3


def measure(type_name: str, thread_counts: list[int], room_bytes: int) -> Figures:
    launcher = open_launcher(threads=1)
    library = launcher.library if launcher else None
    # Compiles and tries what the engine will need too, while this process is still small.
    with Workbench() as bench:
        Experts(bench, library, type_name, room_bytes=0).weight_bytes_per_s(threads=1, seconds=0)
    rates = _kernel_rates(library, type_name, thread_counts, room_bytes)
    rates[figures.MEMORY] = _memory_bytes_per_s(max(thread_counts), room_bytes)
    # Even if they could not be compiled just now: that may pass sooner than this measurement runs out.
    return rates | ({figures.OWN_KERNELS: 1.0} if targets.chosen() else {})


def _kernel_rates(library: Library | None, type_name: str, counts: list[int], room_bytes: int) -> dict[str, float]:
    turns, seconds = defaultdict(list), _KERNEL_SECONDS / (2 * _TURNS * len(counts))
    with Workbench() as bench:
        experts = Experts(bench, library, type_name, room_bytes)
        for threads in counts * _TURNS:
            turns[figures.decode(threads)].append(experts.weight_bytes_per_s(threads, seconds))
            turns[figures.prompt(threads)].append(experts.products_per_s(threads, seconds))
    return {name: statistics.median(rates) for name, rates in turns.items()}


def _memory_bytes_per_s(threads: int, room_bytes: int) -> float:
    memory = np.frombuffer(untouched(room_bytes), np.uint64, room_bytes // 8)
    memory[:] = 1
    parts = np.array_split(memory, threads)
    # Among many threads one part is read as quickly as a thread wakes, so each goes on through its neighbours' parts.
    tours = [(parts * 2)[first : first + max(1, threads // 8)] for first in range(threads)]
    seconds = round_seconds(lambda tour: [part.max() for part in tour], tours, _MEMORY_SECONDS)
    return sum(part.nbytes for tour in tours for part in tour) / min(seconds)
