"""What an engine reports of its work."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import add

from edgeserve.engine.gpu_records import GpuReport


@dataclass(frozen=True)
class KernelReport:
    """What our kernels have computed since the engine started."""

    instruction_set: str | None = None
    # For each layer that has experts: how many tokens each of them took.
    expert_use: Mapping[int, Sequence[int]] = field(default_factory=dict)
    # Those of the layers whose experts ran on our kernels, and not on ggml's.
    own_layers: Sequence[int] = ()
    # Each kernel's speed as a multiple of ggml's, for "decode" and "prompt"; None where ggml's is used instead.
    trials: Mapping[str, Mapping[str, float | None]] = field(default_factory=dict)
    # For the same layers as the use: "1" for each expert that is in RAM now, and "0" for one that is only on SSD.
    experts_in_ram: Mapping[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class StoreReport:
    """Where the experts are now, and what it took to get them since the engine started."""

    ram_bytes: int = 0
    ssd_bytes: int = 0
    # Of each token's experts. One that was read ahead for it is a miss too, but only for a batch's first token.
    hits: int = 0
    misses: int = 0
    missed_bytes: int = 0
    # All reads, and the time during which any was under way.
    read_bytes: int = 0
    read_seconds: float = 0.0
    # Of the absent experts that were predicted a layer ahead, the share that was then needed.
    prediction_precision: float | None = None


@dataclass(frozen=True)
class Work:
    """Totals over batches since the engine started."""

    tokens: int = 0
    # The sum of each token's position: how much context they had to attend to.
    positions: int = 0
    seconds: float = 0.0
    missed_bytes: int = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(*map(add, vars(self).values(), vars(other).values()))


@dataclass
class Timesheet:
    """Where the time of all batches has gone since the engine started."""

    # Of streams, after the first of each.
    tokens: int = 0
    # Batches of streams alone; their part in our CPU device; and the part of that in which it waited for the disk.
    stream_seconds: float = 0.0
    device_seconds: float = 0.0
    disk_seconds: float = 0.0
    # The tokens of such batches, and the experts that they found absent.
    lone_tokens: int = 0
    missed_bytes: int = 0
    # Batches with any prompt, and the part of their time that streams spent in them.
    prompt_tokens: int = 0
    prompt_seconds: float = 0.0
    shared_seconds: float = 0.0


@dataclass(frozen=True)
class Progress:
    """Of one answer."""

    label: str
    is_running: bool
    prompt_tokens: int
    # Those of them that have their KV by now, and those among these that were not computed for it.
    ready_tokens: int
    cached_tokens: int
    generated_tokens: int


@dataclass(frozen=True)
class PageReport:
    """Where KV is now, and how much of all prompts since the engine started was there already."""

    engine_tokens: int = 0
    ram_bytes: int = 0
    # Of all models.
    ssd_bytes: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    # Of the engine's own KV, what sparse attention has on disk only.
    spilled_bytes: int = 0


@dataclass(frozen=True)
class DraftReport:
    """Where drafts come from, and their tokens since the engine started."""

    sources: Sequence[str] = ()
    longest: int = 0
    drafted: int = 0
    accepted: int = 0


@dataclass(frozen=True)
class Activity:
    running: int = 0
    waiting: int = 0
    # The most requests that have shared one batch.
    widest_batch: int = 0
    kernels: KernelReport = KernelReport()
    store: StoreReport = StoreReport()
    # Batches of one token, and batches of more than 64.
    decode: Work = Work()
    prompt: Work = Work()
    pages: PageReport = PageReport()
    drafts: DraftReport = DraftReport()
    gpus: GpuReport = GpuReport()
    timesheet: Timesheet = field(default_factory=Timesheet)
    progress: Sequence[Progress] = ()
    # The tokens that a lone stream kept of batches with a draft, and of the batch after each.
    speculative: Work = Work()


@dataclass(frozen=True)
class EngineStatus(Activity):
    """With what only its supervisor knows."""

    pid: int | None = None
    restarts: int = 0
