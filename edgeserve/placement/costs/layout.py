"""Where the bytes go on the engine's node: first what it cannot run without, then context, then experts. Pure."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace

from edgeserve.engine.gpu_records import GpuPlan
from edgeserve.engine.lengths import longest_allowed
from edgeserve.engine.records import Reading
from edgeserve.errors import UserError
from edgeserve.placement.costs.footprint import (
    buffer_bytes,
    codec_bytes,
    key_index_bytes,
    kv_bytes,
    process_bytes,
    spillable_kv_bytes,
    touched_kv_bytes,
)
from edgeserve.placement.costs.gpu_speed import absent_share, cached_bytes
from edgeserve.placement.costs.predict import Pace, SpeedModel
from edgeserve.placement.nodes import Node
from edgeserve.placement.records import Tiers, Wishes
from edgeserve.placement.shape.records import Shape
from edgeserve.sizes import describe_bytes

CONTEXT_STEP_TOKENS = 1024
SHORT_CONTEXT_TOKENS = 256
# Measurements this close count as equal.
TIE = 0.1
# With one read in flight, the disk idles whenever its thread must wait for a core. It is measured without that.
LONE_READ_SHARE = 0.7


class DoesNotFit(UserError):
    """`fitting_context` is a shorter one than was asked for."""

    def __init__(self, lacking_bytes: int, context_tokens: int, fitting_context: int | None) -> None:
        self.lacking_bytes = lacking_bytes
        lacking = describe_bytes(lacking_bytes, round_up=True)
        self._cause = f"This model does not fit in memory by {lacking}, with {context_tokens:,} tokens of context"
        self._ways_out = [f"set --context to {fitting_context} or less"] if fitting_context else []
        self._ways_out.append("give it more memory (free some, or raise --memory)")
        other = "" if fitting_context else "ask `edgeserve plan MODEL` which quantisation fits"
        super().__init__(self.wording(other))

    def wording(self, way_out: str = "", remark: str = "") -> str:
        cause = ", ".join(filter(None, (self._cause, remark)))
        return f"{cause}: {', or '.join(filter(None, (*self._ways_out, way_out)))}."


@dataclass(frozen=True)
class Layout:
    """Where everything is, with part of a context in use."""

    trunk: Tiers
    tables: Tiers
    context: Tiers
    working: Tiers
    experts: Tiers
    # Of a token's experts, the share that is read from the disk.
    miss_share: float
    # In RAM, of what a GPU holds too.
    copy_bytes: int
    # Of RAM, with the least expert cache and with the whole.
    least_bytes: int
    wanted_bytes: int
    # Of the context, what need not be in RAM.
    spillable_bytes: int


def context_choices(shape: Shape, wishes: Wishes) -> list[int]:
    most = longest_allowed(wishes.context, shape.trained_context)
    return [*range(CONTEXT_STEP_TOKENS, most, CONTEXT_STEP_TOKENS), most]


def longest_context(shape: Shape, wishes: Wishes, lacking_bytes: Callable[[int], int]) -> int:
    """Among those that lack nothing. On the engine's node it costs the experts nothing until it is used."""
    choices = context_choices(shape, wishes)
    fitting = bisect_right(choices, 0, key=lacking_bytes)
    longest, least = choices[fitting - 1] if fitting else None, wishes.context or choices[0]
    if longest is None or longest < least:
        raise DoesNotFit(lacking_bytes(least), least, longest)
    return longest


def speed_model(shape: Shape, node: Node, wishes: Wishes) -> SpeedModel:
    """With the threads and the reads that suit the node."""
    reading = _reading(shape, node)
    threads = wishes.threads or _threads(shape, node, wishes, reading)
    return SpeedModel(shape, node, threads, reading, wishes.kv_type, sparse=wishes.sparse and node.cpu.own_kernels)


def lay_out(
    shape: Shape, node: Node, wishes: Wishes, context: int, used: int, gpu: GpuPlan, is_split: bool = False
) -> Layout:
    """A GPU's memory is divided once, for the whole context. RAM is taken only as it is touched."""
    shares, wishes = gpu.shares, replace(wishes, batch_tokens=gpu.batch_tokens) if gpu.shares else wishes
    gpu_trunk, gpu_context = sum(s.trunk_bytes for s in shares), sum(s.context_bytes for s in shares)
    trunk = Tiers(gpu_trunk, shape.trunk_bytes - gpu_trunk)
    # Without the store, llama.cpp maps the whole file.
    tables = Tiers(ssd=shape.table_bytes) if node.cpu.own_kernels else Tiers(ram=shape.table_bytes)
    touched, whole_kv = touched_kv_bytes(shape, wishes, context, used), kv_bytes(shape, wishes, context)
    # Other devices would read the KV past the engine's pager.
    may_spill = node.cpu.own_kernels and not (shares or is_split)
    spillable = spillable_kv_bytes(shape, wishes, context, used) if may_spill else 0
    kv_ram = (touched + key_index_bytes(shape, wishes, used)) * (whole_kv - gpu_context) // max(1, whole_kv)
    drivers = sum(each.host_bytes for each in node.gpus if each.name in gpu.names)
    gpu_working = sum(s.working_bytes + s.driver_bytes + s.cache_bytes - cached_bytes(shape, s) for s in shares)
    for_options = wishes.speculation.drafter_bytes + codec_bytes(shape, wishes)
    working_ram = process_bytes(shape) + buffer_bytes(shape, wishes, context) + drivers + for_options
    copies, unified = _trunk_copy_bytes(shape, gpu), sum(s.needed_bytes for s in shares if s.unified)
    needed = trunk.ram + tables.ram + kv_ram - spillable + working_ram + copies + unified
    whole, cached = sum(s.expert_bytes for s in shares), sum(cached_bytes(shape, s) for s in shares)
    least = wanted = rest = shape.expert_bytes - whole
    if node.cpu.own_kernels and rest:
        least = shape.least_cache_bytes
        wanted = max(least, -(-shape.whole_cache_bytes * rest // shape.expert_bytes))
    store = min(wanted, node.cpu.memory_bytes - needed)
    stored = rest * store // wanted if wanted else 0
    # The store and a GPU's cache choose by themselves, so some experts are in both.
    on_ssd = -(-(rest - stored) * (rest - cached) // max(1, rest))
    experts = Tiers(whole + cached, rest - cached - on_ssd, on_ssd)
    working = Tiers(gpu_working, working_ram + store - stored)
    # Only caches keep the experts that are used most.
    missed = absent_share(rest - on_ssd, rest) * rest / max(1, shape.expert_bytes)
    copies += stored - experts.ram
    spilled = min(spillable, max(0, needed + wanted + spillable - node.cpu.memory_bytes))
    kv, most = Tiers(gpu_context, kv_ram - spilled, spilled), needed + wanted + spillable
    return Layout(trunk, tables, kv, working, experts, missed, copies, needed + least, most, spillable)


def _trunk_copy_bytes(shape: Shape, gpu: GpuPlan) -> int:
    """An embedding that is the output head too, and the biases of experts that the CPU may compute."""
    if not gpu.shares:
        return 0
    tied = 0 if shape.embedding_bytes else shape.trunk_bytes - sum(layer.trunk_bytes for layer in shape.by_layer)
    fed = (layer for share in gpu.shares for layer in set(share.layers) - set(share.expert_layers))
    return tied + sum(shape.by_layer[layer].bias_bytes for layer in fed)


def _reading(shape: Shape, node: Node) -> Reading:
    # A read ends where one of an expert's three matrices does, so the rate for much larger pieces is out of reach.
    matrix_bytes = max(shape.layer_expert_bytes, default=0) // max(1, 3 * shape.experts)
    largest = max(2 * matrix_bytes, min(rate.reading.piece_bytes for rate in node.disk.rates))
    rates = [rate for rate in node.disk.rates if rate.reading.piece_bytes <= largest]
    speeds = {rate.reading: rate.bytes_per_s * (1 if rate.reading.depth > 1 else LONE_READ_SHARE) for rate in rates}
    tied = [reading for reading, speed in speeds.items() if speed >= max(speeds.values()) * (1 - TIE)]
    return min(tied, key=lambda reading: (reading.depth, -reading.piece_bytes))


def _threads(shape: Shape, node: Node, wishes: Wishes, reading: Reading) -> int:
    def seconds(threads: int) -> float:
        model = SpeedModel(shape, node, threads, reading, wishes.kv_type)
        return Pace(model.decode(SHORT_CONTEXT_TOKENS), model.prompt(SHORT_CONTEXT_TOKENS)).request_seconds

    times = {rate.threads: seconds(rate.threads) for rate in node.cpu.rates}
    # Whatever else ran during a measurement made many threads look worse than they are.
    return max(threads for threads, time in times.items() if time <= min(times.values()) * (1 + TIE))
