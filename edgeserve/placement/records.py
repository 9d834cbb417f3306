"""The user's wishes, and the plan that follows from them, a model's shape and the nodes."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Literal

from edgeserve.engine.gpu_records import BATCH_TOKENS, GpuPlan
from edgeserve.engine.records import KvType, Reading, Speculation
from edgeserve.placement.split import Span, Split


@dataclass(frozen=True)
class Wishes:
    """None leaves the choice to the planner."""

    context: int | None = None
    kv_type: KvType = "f16"
    parallel: int = 8
    threads: int | None = None
    # The quota for KV pages on disk.
    cache_bytes: int = 0
    split: Split | None = None
    # False keeps the engine on this node, as for a peer's requests, which must not be passed on again.
    may_forward: bool = True
    kv_codec: bool = False
    speculation: Speculation = Speculation()
    # GPUs that are named are used even where the CPU alone is predicted to be faster.
    gpus: tuple[str, ...] | None = None
    # That of an engine which is running.
    gpu_plan: GpuPlan | None = None
    batch_tokens: int = BATCH_TOKENS
    # Of sliding attention. None is no window.
    window: int | None = None
    sparse: bool = False

    @property
    def sequences(self) -> int:
        """The engine keeps one more than it has requests, to cut pages with."""
        return self.parallel + 1


@dataclass(frozen=True)
class Tiers:
    """Bytes, by where they are."""

    gpu: int = 0
    ram: int = 0
    ssd: int = 0


Limit = Literal["weights", "context", "compute", "disk", "network", "gpu_misses"]


@dataclass(frozen=True)
class Speed:
    tokens_per_s: float
    # The largest part of the time: reading weights, attending to the context, products, the disk, links, or
    # uploading and computing the experts that a GPU lacks.
    limited_by: Limit


@dataclass(frozen=True)
class Forecast:
    """For one request, with this much of the context in use. The rest of the context holds experts meanwhile."""

    used_tokens: int
    expert_bytes: Tiers
    # The share of a token's experts that must be read from the disk.
    miss_share: float
    decode: Speed
    prompt: Speed


@dataclass(frozen=True)
class Share(Span):
    """A span, and what it takes of the worker's RAM."""

    weight_bytes: int
    # The part of those that is routed experts.
    expert_bytes: int
    context_bytes: int
    # With the worker's process and buffers, which count in a node's first share.
    needed_bytes: int
    threads: int


@dataclass(frozen=True)
class Plan:
    """Memory figures are for the engine's process, without what workers hold. Speeds are for all nodes together."""

    # The one that runs the engine, and then those with shares.
    nodes: tuple[str, ...]
    context_tokens: int
    kv_type: KvType
    threads: int
    reading: Reading
    # The RAM that it was made for.
    memory_bytes: int
    # With the whole context in use and the least expert cache; the same with an empty context; with every expert.
    # They are claims on this node, so 0 if the engine is elsewhere.
    floor_bytes: int
    idle_bytes: int
    wanted_bytes: int
    # These five are all that is placed, with the whole context in use.
    trunk_bytes: Tiers
    table_bytes: Tiers
    context_bytes: Tiers
    working_bytes: Tiers
    expert_bytes: Tiers
    short: Forecast
    full: Forecast
    # For a typical request, prompt and answer.
    request_seconds: float
    # What plans are compared by: that time, with a margin for depending on peers and a part of `sending_seconds`.
    score: float
    # Whether a peer runs the engine.
    elsewhere: bool = False
    shares: tuple[Share, ...] = ()
    # Until the model's file and the workers' tensors have arrived.
    sending_seconds: float = 0.0
    # Whether it follows Wishes.split.
    forced: bool = False
    # Sentences for the user, on peers that cannot be used.
    remarks: tuple[str, ...] = ()
    gpu: GpuPlan = GpuPlan()
    # In RAM beside the five, of what a GPU holds too.
    copy_bytes: int = 0
    # Whether attention on the CPU is sparse, and whether it may then keep part of the context on disk.
    sparse: bool = False
    spills_kv: bool = False

    @property
    def host(self) -> str:
        return self.nodes[0]

    @property
    def is_local(self) -> bool:
        return not (self.elsewhere or self.shares)

    @property
    def spans(self) -> tuple[Span, ...]:
        return tuple(Span(share.node, share.start, share.stop, share.experts_only) for share in self.shares)

    def as_json(self) -> dict[str, Any]:
        return json.loads(json.dumps(asdict(self)))
