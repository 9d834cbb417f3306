"""Finds and measures GPUs, in child processes: the daemon never loads llama.cpp, and a driver may hang or abort."""

import logging
import os
import threading
from collections.abc import Sequence

import psutil

from edgeserve.engine import isolated
from edgeserve.engine.threads import default_threads
from edgeserve.errors import UserError
from edgeserve.install.installed import gpu_backends
from edgeserve.placement.memory.gpus import Sighting
from edgeserve.placement.nodes import MOST_GPUS
from edgeserve.placement.profile import figures
from edgeserve.placement.profile.ledger import Figures

# Python and llama.cpp, without a GPU's driver.
PROCESS_BYTES = 140 << 20
_SECONDS_TO_LIST, _SECONDS_TO_MEASURE, _SECONDS_FOR_A_FIGURE = 30, 120, 0.25


def found_gpus(names: Sequence[str] | None = None) -> list[Sighting]:
    """Those of that name that answer. With None, those that llama.cpp would choose."""
    if not (gpu_backends() if names is None else names):
        return []
    try:
        return isolated.call(_sight, names)[:MOST_GPUS]
    except (OSError, UserError):
        logging.warning("No GPU is used, since listing them failed: see `edgeserve doctor`.")
        return []


def measure(name: str, room_bytes: int) -> Figures:
    return isolated.call(_measure, name, room_bytes)


def _end_after(seconds: float) -> None:
    timer = threading.Timer(seconds, os._exit, [1])
    timer.daemon = True
    timer.start()


def _sight(names: Sequence[str] | None) -> list[Sighting]:
    _end_after(_SECONDS_TO_LIST)
    from experts.ggml.gpu import devices

    gpus = [(gpu, *gpu.memory()) for gpu in (devices.usual() if names is None else devices.named(names))]
    return [Sighting(gpu.name, gpu.description, gpu.unified, total, free) for gpu, free, total in gpus if total]


def _measure(name: str, room_bytes: int) -> Figures:
    _end_after(_SECONDS_TO_MEASURE)
    from experts.ggml.gpu import devices
    from experts.ggml.gpu.rates import GpuBench

    if not (found := devices.named([name])):
        raise UserError(f"{name} does not answer.")
    threads, pin = max(1, default_threads() - 1), found[0].pinner()
    try:
        with GpuBench(found[0], room_bytes, _SECONDS_FOR_A_FIGURE) as bench:
            rates = {
                figures.MEMORY: bench.memory_bytes_per_s(),
                figures.decode(1): bench.weight_bytes_per_s(),
                figures.prompt(1): bench.products_per_s(),
                figures.ROUND_TRIPS: bench.round_trips_per_s(),
                figures.UPLOAD: bench.upload_bytes_per_s(None, threads),
                **({figures.PINNED_UPLOAD: bench.upload_bytes_per_s(pin, threads)} if pin else {}),
            }
    except MemoryError as error:
        raise UserError(f"{name} could not be measured: {error}.") from None
    return rates | {figures.DRIVER_RAM: max(1, psutil.Process().memory_info().rss - PROCESS_BYTES)}
