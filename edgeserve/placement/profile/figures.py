"""The names under which speeds are kept, and the planner's records made from them."""

from edgeserve.engine.records import Reading
from edgeserve.placement.memory.gpus import Sighting, driver_bytes
from edgeserve.placement.nodes import ComputeRate, Device, Disk, DiskRate, Gpu
from edgeserve.placement.profile.ledger import Figures

MEMORY = "memory"
# Present, as 1, where the CPU has our kernels.
OWN_KERNELS = "own kernels"
UPLOAD, PINNED_UPLOAD, ROUND_TRIPS, DRIVER_RAM = "upload", "pinned upload", "round trips", "driver's RAM"
# Pinned pages take time to lock, and cannot be swapped out, so they must be this much faster.
GAIN_TO_PIN = 1.15
# The least demanding first.
READINGS = tuple(
    sorted(
        (Reading(piece << 10, depth) for piece in (256, 1024, 4096) for depth in (1, 4, 16) if piece * depth <= 16384),
        key=lambda reading: reading.piece_bytes * reading.depth,
    )
)


def thread_counts(cores: int) -> list[int]:
    """A few, however many cores there are. Memory is often saturated by a part of them, and some may be slow ones."""
    return sorted({max(1, round(cores * share)) for share in (1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)})


def decode(threads: int) -> str:
    return f"weight bytes on {threads} threads"


def prompt(threads: int) -> str:
    return f"products on {threads} threads"


def read(reading: Reading) -> str:
    return f"pieces of {reading.piece_bytes} bytes, {reading.depth} at a time"


def are_of_cpu(figures: Figures, cores: int) -> bool:
    return figures.keys() >= {MEMORY, *(name(count) for name in (decode, prompt) for count in thread_counts(cores))}


def are_of_disk(figures: Figures) -> bool:
    return any(read(reading) in figures for reading in READINGS)


def are_of_gpu(figures: Figures) -> bool:
    return figures.keys() >= {MEMORY, decode(1), prompt(1), UPLOAD, ROUND_TRIPS, DRIVER_RAM}


def gpu_of(figures: Figures, seen: Sighting) -> Gpu:
    pins = figures.get(PINNED_UPLOAD, 0) > GAIN_TO_PIN * figures[UPLOAD]
    return Gpu(
        seen.name,
        seen.room_bytes(),
        max(figures[MEMORY], figures[decode(1)]),
        ComputeRate(1, figures[decode(1)], figures[prompt(1)]),
        figures[PINNED_UPLOAD if pins else UPLOAD],
        1 / figures[ROUND_TRIPS],
        pins,
        seen.unified,
        driver_bytes(seen.total_bytes, seen.unified),
        int(figures[DRIVER_RAM]),
        seen.description,
    )


def cpu_of(figures: Figures, cores: int, memory_bytes: int) -> Device:
    rates = tuple(ComputeRate(count, figures[decode(count)], figures[prompt(count)]) for count in thread_counts(cores))
    # The kernels prefetch, so they can outrun a plain read.
    bandwidth = max(figures[MEMORY], *(rate.weight_bytes_per_s for rate in rates))
    return Device("cpu", memory_bytes, bandwidth, rates, own_kernels=OWN_KERNELS in figures)


def disk_of(figures: Figures) -> Disk:
    return Disk(tuple(DiskRate(reading, figures[read(reading)]) for reading in READINGS if read(reading) in figures))
