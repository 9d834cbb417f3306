"""What is measured for a model: which kernels, on which file, and where the results are kept."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gguf import LlamaFileType

from edgeserve.engine import isolated
from edgeserve.engine.threads import default_threads
from edgeserve.gguf_header import read_header
from edgeserve.models import store
from edgeserve.placement.memory.gpus import Sighting
from edgeserve.placement.profile import disk, figures, gpus, shelf
from edgeserve.placement.profile.ledger import Figures
from edgeserve.shards import shard_names
from experts.kernels.jobs import FLOAT_TYPES, QUANTISED_TYPES

# The weights that are timed: more than a processor's caches hold, where memory allows.
_LEAST_ROOM_BYTES, _FULL_ROOM_BYTES = 16 << 20, 192 << 20
_KERNEL_TYPES, _USUAL_TYPE = (*QUANTISED_TYPES, *FLOAT_TYPES), "Q4_K"


@dataclass(frozen=True)
class Subject:
    # A rough measurement has a file of its own, so that it never takes the place of a proper one.
    proper_file: Path
    file: Path
    measure: Callable[[], Figures]
    is_complete: Callable[[Figures], bool]


def cpu_for(model_path: Path | None, memory_bytes: int) -> Subject:
    cores, type_name = default_threads(), _weight_type(_shards(model_path)[0]) if model_path else _USUAL_TYPE
    room = min(max(memory_bytes - gpus.PROCESS_BYTES, _LEAST_ROOM_BYTES), _FULL_ROOM_BYTES)
    # A type without a kernel of ours is timed as the usual one, but has a file of its own for its corrections.
    proper, timed = shelf.cpu_file(type_name), type_name if type_name in _KERNEL_TYPES else _USUAL_TYPE
    return Subject(
        proper,
        proper if room == _FULL_ROOM_BYTES else shelf.cpu_file(type_name, "in little memory"),
        partial(isolated.call, _measure_cpu, timed, figures.thread_counts(cores), room),
        partial(figures.are_of_cpu, cores=cores),
    )


def gpu_for(seen: Sighting, memory_bytes: int) -> Subject:
    file, spare = shelf.gpu_file(seen.name, seen.description), min(seen.free_bytes, memory_bytes - gpus.PROCESS_BYTES)
    room = min(max(spare // 3, _LEAST_ROOM_BYTES), _FULL_ROOM_BYTES)
    return Subject(file, file, partial(gpus.measure, seen.name, room), figures.are_of_gpu)


def disk_for(model_path: Path | None) -> Subject:
    """With no model, for the disk that downloads go to."""
    files = _shards(model_path) if model_path else _stored_files()
    largest = max(files, key=lambda path: path.stat().st_size, default=None)
    is_large = largest is not None and largest.stat().st_size >= disk.LEAST_FILE_BYTES
    if largest and (is_large or model_path):
        proper, measure = shelf.disk_file(largest), partial(isolated.call, disk.measure, largest)
        file = proper if is_large else shelf.disk_file(largest, "on a small file")
        return Subject(proper, file, measure, figures.are_of_disk)
    rough = shelf.disk_file(store.root(), "on a file just written")
    return Subject(shelf.disk_file(store.root()), rough, _measure_stand_in, figures.are_of_disk)


def _stored_files() -> list[Path]:
    shelves = store.downloads(), store.conversions(), store.local_conversions()
    return [path for folder in shelves for path in folder.rglob("*.gguf") if path.is_file()]


def _shards(model_path: Path) -> list[Path]:
    shards = [model_path.with_name(name) for name in shard_names(model_path.name)]
    # A whole model may be named like a shard.
    return shards if all(shard.exists() for shard in shards) else [model_path]


def _weight_type(first_shard: Path) -> str:
    """The model's main one, whose kernel has to be compiled in any case."""
    code = read_header(first_shard).metadata.get("general.file_type")
    mix = next((kind.name for kind in LlamaFileType if kind == code), _USUAL_TYPE)
    return next((name for name in _KERNEL_TYPES if f"_{name}" in mix), mix)


def _measure_cpu(type_name: str, thread_counts: list[int], room_bytes: int) -> Figures:
    from edgeserve.placement.profile import cpu

    return cpu.measure(type_name, thread_counts, room_bytes)


def _measure_stand_in() -> Figures:
    from edgeserve.models.convert.scratch import scratch_folder

    with scratch_folder("measurement", disk.STAND_IN_BYTES) as folder:
        disk.write_stand_in(folder / "stand-in")
        return isolated.call(disk.measure, folder / "stand-in")
