"""The speed model's part for GPUs: how long one takes for its share, and for the experts that it lacks. Pure."""

from dataclasses import dataclass

from edgeserve.engine.gpu_records import GpuShare
from edgeserve.placement.nodes import ComputeRate, Gpu
from edgeserve.placement.shape.records import Shape

# With a share c of the experts cached, (1 - c) to this power of a token's experts are absent.
MISS_EXPONENT = 2.2
# Neither is measured. What a layer costs a GPU in small operations, and what each turn of the CPU in between costs.
GPU_LAYER_SECONDS, CPU_TURN_SECONDS = 50e-6, 40e-6
# A layer has only a few misses, so the bus and the cores seldom end together. This much of the shorter time shows.
UNEVENNESS = 0.3
# llama.cpp gives each size of expert a part of the cache, and each part has a few slots that stay empty.
SIZES_OF_EXPERT = 2


def absent_share(cached_bytes: float, all_bytes: float) -> float:
    return max(0, 1 - cached_bytes / all_bytes) ** MISS_EXPONENT if all_bytes else 0.0


def empty_slot_bytes(shape: Shape) -> int:
    return SIZES_OF_EXPERT * (shape.experts_used + 1) * max(shape.layer_expert_bytes) // shape.experts


def fed_sizes(shape: Shape, share: GpuShare) -> list[int]:
    """Of the experts of each of its layers that keeps them in RAM."""
    whole = set(share.expert_layers)
    return [size for layer in share.layers if layer not in whole and (size := shape.by_layer[layer].expert_bytes)]


def cached_bytes(shape: Shape, share: GpuShare) -> int:
    if not share.cache_bytes:
        return 0
    return min(sum(fed_sizes(shape, share)), max(0, share.cache_bytes - empty_slot_bytes(shape)))


@dataclass(frozen=True)
class GpuWork:
    """One GPU's. The rates are corrected ones."""

    shape: Shape
    gpu: Gpu
    share: GpuShare
    upload_bytes_per_s: float
    fed_layers: int
    fed_bytes: int
    cached_bytes: int

    @classmethod
    def of(cls, shape: Shape, gpu: Gpu, share: GpuShare, upload_correction: float) -> "GpuWork":
        fed, upload = fed_sizes(shape, share), gpu.upload_bytes_per_s / upload_correction
        return cls(shape, gpu, share, upload, len(fed), sum(fed), cached_bytes(shape, share))

    @property
    def layer_share(self) -> float:
        return len(self.share.layers) / self.shape.layers

    def own_seconds(self) -> float:
        """For a decoded token: the trunk, the whole layers of experts, and stopping to see which others are needed."""
        read_bytes = self.share.trunk_bytes + self._used(self.share.expert_bytes)
        stops = self.fed_layers * 2 * self.gpu.round_trip_s
        return len(self.share.layers) * GPU_LAYER_SECONDS + read_bytes / self.gpu.rate.weight_bytes_per_s + stops

    def fed_seconds(self, cpu_bytes_per_s: float, cpu_share: float) -> float:
        """For a decoded token: the other experts."""
        used = self._used(self.fed_bytes)
        missed = used * absent_share(self.cached_bytes, self.fed_bytes)
        on_cpu = missed * cpu_share if self.cached_bytes else used
        gpu = (missed - on_cpu) / self.upload_bytes_per_s + (used - on_cpu) / self.gpu.rate.weight_bytes_per_s
        cpu = on_cpu / cpu_bytes_per_s
        turns = self.fed_layers * CPU_TURN_SECONDS if cpu_share or not self.cached_bytes else 0
        return max(gpu, cpu) + UNEVENNESS * min(gpu, cpu) + turns

    def _used(self, expert_bytes: int) -> float:
        return expert_bytes * self.shape.experts_used / max(1, self.shape.experts)


def touched_share(shape: Shape, tokens: float) -> float:
    """Of the experts, by a batch."""
    return 1 - (1 - shape.experts_used / shape.experts) ** tokens if shape.experts else 0.0


def cpu_batch_seconds(cpu: ComputeRate, products: float, read_bytes: float) -> float:
    """A small batch is bound by reading the weights."""
    return max(products / cpu.products_per_s, read_bytes / cpu.weight_bytes_per_s)
