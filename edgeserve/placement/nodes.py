"""A machine as a plan sees it: its memory and its measured rates."""

from dataclasses import dataclass, replace

from edgeserve.engine.records import Reading

# Of one node. llama.cpp takes 16 devices in all.
MOST_GPUS = 8


@dataclass(frozen=True)
class ComputeRate:
    """The speed of the matrix kernels on this many threads."""

    threads: int
    # For one token, on weights that are in no CPU cache.
    weight_bytes_per_s: float
    # For a batch of a prompt.
    products_per_s: float


@dataclass(frozen=True)
class Device:
    """A CPU with its RAM."""

    name: str
    # What a plan may use of it.
    memory_bytes: int
    # Plain reads of that memory.
    bytes_per_s: float
    # At least one.
    rates: tuple[ComputeRate, ...]
    # Without our kernels there is no expert store, so a model must fit whole.
    own_kernels: bool = True


@dataclass(frozen=True)
class Gpu:
    name: str
    # What a plan may use of it. If it is unified, that comes out of the node's RAM too.
    memory_bytes: int
    bytes_per_s: float
    rate: ComputeRate
    # From RAM, while the CPU computes too. With `pins`, from pages that are locked there.
    upload_bytes_per_s: float
    round_trip_s: float
    pins: bool = False
    unified: bool = False
    # What its driver takes for a process: of the GPU's memory, and of RAM.
    driver_bytes: int = 0
    host_bytes: int = 0
    description: str = ""


@dataclass(frozen=True)
class DiskRate:
    reading: Reading
    bytes_per_s: float


@dataclass(frozen=True)
class Disk:
    """The one that holds the model."""

    # At least one.
    rates: tuple[DiskRate, ...]


@dataclass(frozen=True)
class Link:
    """To another node."""

    # A name.
    to: str
    bytes_per_s: float
    # The tail.
    round_trip_s: float


@dataclass(frozen=True)
class Corrections:
    """Time seen while serving, over the time that the measured rates predict. Above 1 is slower."""

    decode: float = 1.0
    prompt: float = 1.0
    disk: float = 1.0
    # For what a GPU's cache lacks: uploading it, and computing it on the CPU. Then for all decoding with a GPU.
    upload: float = 1.0
    misses: float = 1.0
    gpu: float = 1.0


@dataclass(frozen=True)
class Node:
    """A peer's memory is what it could give this model, counting what it holds for it now."""

    # Unique among the nodes of one plan.
    name: str
    cpu: Device
    disk: Disk
    corrections: Corrections = Corrections()
    gpus: tuple[Gpu, ...] = ()
    # Either end may list a link. Two nodes without one do not work together.
    links: tuple[Link, ...] = ()
    # Its version. A peer whose version differs from this node's computes nothing for it.
    engine: str = ""
    # The model's file. Without it, a node needs a copy to run the engine, and room for that, where that is known.
    has_model: bool = True
    free_disk_bytes: int | None = None
    # Of the model's tensors, which its worker need not be sent again.
    kept_bytes: int = 0
    # What it would give a worker, where that is not its memory: an engine of its own may be using some.
    lendable_bytes: int | None = None

    @property
    def worker_bytes(self) -> int:
        return self.cpu.memory_bytes if self.lendable_bytes is None else self.lendable_bytes

    def with_memory(self, memory_bytes: int) -> "Node":
        return replace(self, cpu=replace(self.cpu, memory_bytes=memory_bytes))
