"""The speed model: how long a token takes, from measured rates and where the weights are. Pure."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from edgeserve.engine.gpu_records import GpuPlan
from edgeserve.engine.records import KvType, Reading
from edgeserve.placement.costs.footprint import KV_VALUE_BYTES
from edgeserve.placement.costs.gpu_speed import GpuWork, cpu_batch_seconds, touched_share
from edgeserve.placement.nodes import ComputeRate, Device, Node
from edgeserve.placement.records import Limit, Speed
from edgeserve.placement.shape.records import Attention, Shape
from experts.kernels.jobs import BLOCK_CELLS, EXACT_BLOCKS

# What a layer costs a decoded token beside its weights and its context: small operations, and threads that meet.
LAYER_SECONDS = 100e-6
# What a layer that lacks any expert costs beside the bytes: starting the reads, and waking threads when they end.
STALL_SECONDS = 1e-3
# The share of a decoded token's computing that goes on while experts are read.
OVERLAP = 0.1
# The time of one of attention's 16-bit products, over that of one of the weights' 8-bit products.
ATTENTION_COST = 1.5
# A prompt's time over that of its matrix products alone.
PROMPT_OVERHEAD = 1.4
# What the tokens beyond a short text cost under sparse attention, over what they cost exactly.
SPARSE_DECODE_SHARE, SPARSE_PROMPT_SHARE = 0.2, 0.4
# The request by which plans are compared.
TYPICAL_PROMPT_TOKENS, TYPICAL_ANSWER_TOKENS = 2048, 512


@dataclass(frozen=True)
class Time:
    """Seconds for one token, by what they go to. Of the disk's time, only the part that computing does not hide."""

    parts: Mapping[Limit, float] = field(default_factory=dict)

    def __add__(self, other: "Time") -> "Time":
        return Time({**self.parts, **{name: self.parts.get(name, 0) + part for name, part in other.parts.items()}})

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())

    @property
    def speed(self) -> Speed:
        return Speed(1 / self.seconds, max(self.parts, key=self.parts.__getitem__))


@dataclass(frozen=True)
class Pace:
    """For a decoded token, and for one of a prompt. Nodes work one after another, so their paces add up."""

    decode: Time = field(default_factory=Time)
    prompt: Time = field(default_factory=Time)

    def __add__(self, other: "Pace") -> "Pace":
        return Pace(self.decode + other.decode, self.prompt + other.prompt)

    @property
    def request_seconds(self) -> float:
        return TYPICAL_PROMPT_TOKENS * self.prompt.seconds + TYPICAL_ANSWER_TOKENS * self.decode.seconds


@dataclass(frozen=True)
class SpeedModel:
    """Its times include the node's corrections. `position` is how many tokens come before the one computed."""

    shape: Shape
    node: Node
    threads: int
    reading: Reading
    kv_type: KvType
    gpu: GpuPlan = GpuPlan()
    sparse: bool = False

    def disk_seconds(self, read_bytes: float) -> float:
        rates = self.node.disk.rates
        rate = next((rate for rate in rates if rate.reading == self.reading), rates[0])
        return read_bytes / rate.bytes_per_s * self.node.corrections.disk

    def decode(self, position: float, missed_bytes: float = 0) -> Time:
        """For a token that reads `missed_bytes` of experts from the disk."""
        shape, corrections, cpu = self.shape, self.node.corrections, self._cpu(self.node.corrections.decode)
        layers, trunk, experts = self._on_cpu
        read_bytes = trunk + experts * shape.experts_used / max(1, shape.experts)
        weights = layers * shape.layers * LAYER_SECONDS * corrections.decode + read_bytes / cpu.weight_bytes_per_s
        context = layers * self._attend(cpu, self._read_on_cpu(position, SPARSE_DECODE_SHARE))
        parts: dict[Limit, float] = {"weights": weights, "context": context}
        if self._gpus:
            parts["weights"] += sum(work.own_seconds() for work in self._gpus)
            parts["context"] += sum(work.layer_share * self._attend(work.gpu.rate, position) for work in self._gpus)
            parts["gpu_misses"] = sum(work.fed_seconds(self.misses_per_s, self.gpu.cpu_share) for work in self._gpus)
            parts = {name: seconds * corrections.gpu for name, seconds in parts.items()}
        disk = self._stall_seconds(missed_bytes) + _unhidden(self.disk_seconds(missed_bytes), OVERLAP * weights)
        return Time(parts | {"disk": disk})

    def prompt(self, position: float, missed_bytes: float = 0) -> Time:
        """For one token of a large batch. `missed_bytes` is its share of what the batch reads from the disk."""
        cpu, attention = self._cpu(self.node.corrections.prompt), self._attention_products(position)
        on_cpu = self._attention_products(self._read_on_cpu(position, SPARSE_PROMPT_SHARE))
        context = self._on_cpu[0] * on_cpu / cpu.products_per_s
        context += sum(work.layer_share * attention / work.gpu.rate.products_per_s for work in self._gpus)
        # A prompt is twice as long as its average position.
        tokens = min(self.gpu.batch_tokens, max(1, 2 * position))
        time = self.products(tokens, tokens >= (self.gpu.stream_tokens or math.inf)) + Time({"context": context})
        return time + Time({"disk": _unhidden(self.disk_seconds(missed_bytes), time.seconds)})

    def products(self, tokens: float, streamed: bool) -> Time:
        """For one token of a batch. If that is `streamed`, the GPUs fetch the weights that they lack."""
        shape, cpu = self.shape, self._cpu(self.node.corrections.prompt)
        if not self._gpus:
            return Time({"compute": shape.products * PROMPT_OVERHEAD / cpu.products_per_s})
        routed, touched = sum(layer.expert_products for layer in shape.by_layer), touched_share(shape, tokens)
        compute = lacking = 0.0

        def products_of(layer_share: float, expert_bytes: float) -> float:
            of_experts = routed * expert_bytes / max(1, shape.expert_bytes)
            return ((shape.products - routed) * layer_share + of_experts) * PROMPT_OVERHEAD

        def away(work: GpuWork, products: float, read_bytes: float, upload_bytes: float) -> float:
            if streamed:
                return products / work.gpu.rate.products_per_s + upload_bytes / tokens / work.upload_bytes_per_s
            return cpu_batch_seconds(cpu, products, read_bytes / tokens)

        for work in self._gpus:
            compute += products_of(work.layer_share, work.share.expert_bytes) / work.gpu.rate.products_per_s
            fed, uncached = work.fed_bytes, work.fed_bytes - work.cached_bytes
            lacking += away(work, products_of(0, fed), touched * fed, touched * uncached)
        layers, trunk, experts = self._on_cpu
        lacking += away(self._gpus[0], products_of(layers, experts), *[trunk + touched * experts] * 2)
        return Time({"compute": compute, "gpu_misses": lacking})

    @cached_property
    def misses_per_s(self) -> float:
        """The bytes of experts that the CPU computes beside a GPU."""
        return self._cpu(self.node.corrections.misses).weight_bytes_per_s

    @cached_property
    def _gpus(self) -> list[GpuWork]:
        by_name, upload = {gpu.name: gpu for gpu in self.node.gpus}, self.node.corrections.upload
        return [GpuWork.of(self.shape, by_name[share.name], share, upload) for share in self.gpu.shares]

    @cached_property
    def _on_cpu(self) -> tuple[float, int, int]:
        """What no GPU has a part in: a share of the layers, and bytes of the trunk and of experts."""
        layers, trunk, experts = 1.0, self.shape.trunk_bytes - self.shape.embedding_bytes, self.shape.expert_bytes
        for work in self._gpus:
            layers, trunk = layers - work.layer_share, trunk - work.share.trunk_bytes
            experts -= work.share.expert_bytes + work.fed_bytes
        return max(0.0, layers), trunk, experts

    def _stall_seconds(self, missed_bytes: float) -> float:
        shape = self.shape
        all_there = max(0, 1 - missed_bytes / shape.used_expert_bytes) ** shape.experts_used if missed_bytes else 1
        return (1 - all_there) * len(shape.layer_expert_bytes) * STALL_SECONDS * self.node.corrections.disk

    def _read_on_cpu(self, position: float, sparse_share: float) -> float:
        beyond = max(0, position - EXACT_BLOCKS * BLOCK_CELLS) if self.sparse else 0
        return position - beyond * (1 - sparse_share)

    def _attend(self, rate: ComputeRate, position: float) -> float:
        values = sum(group.kv_values * _seen(group, position) for group in self.shape.attention)
        # Recurrent state is read, and written back.
        read_bytes = values * KV_VALUE_BYTES[self.kv_type] + 2 * self.shape.state_bytes
        return max(read_bytes / rate.weight_bytes_per_s, self._attention_products(position) / rate.products_per_s)

    def _attention_products(self, position: float) -> float:
        return ATTENTION_COST * sum(group.products * _seen(group, position) for group in self.shape.attention)

    def _cpu(self, correction: float) -> ComputeRate:
        rate = rate_at(self.node.cpu, self.threads)
        return ComputeRate(self.threads, rate.weight_bytes_per_s / correction, rate.products_per_s / correction)


def rate_at(device: Device, threads: int) -> ComputeRate:
    """Between two measured thread counts, on the line that joins them. More threads than the most gain nothing."""
    rates = sorted(device.rates, key=lambda rate: rate.threads)
    for low, high in pairwise([ComputeRate(0, 0, 0), *rates]):
        if threads <= high.threads:
            along = (threads - low.threads) / (high.threads - low.threads)
            return ComputeRate(
                threads,
                (1 - along) * low.weight_bytes_per_s + along * high.weight_bytes_per_s,
                (1 - along) * low.products_per_s + along * high.products_per_s,
            )
    return rates[-1]


def _seen(group: Attention, position: float) -> float:
    return min(position, group.window or position)


def _unhidden(disk: float, overlapped: float) -> float:
    """Misses come unevenly, so some layers wait even when the disk has little to do on average."""
    return (disk**2 + overlapped**2) ** 0.5 - overlapped if disk else 0.0
