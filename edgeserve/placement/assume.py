"""`--assume`: a node with hardware that this machine does not have."""

import re
from collections.abc import Sequence
from dataclasses import replace

from edgeserve.errors import UserError
from edgeserve.placement.memory import SystemMemory, server_bytes
from edgeserve.placement.records import ComputeRate, Device, Link, Node
from edgeserve.sizes import byte_count

# Nothing here is measured. They are round figures for a mid-range desktop card in a PCIe 4.0 x8 slot.
GPU_BYTES_PER_S, GPU_PRODUCTS_PER_S, LINK_BYTES_PER_S, LINK_ROUND_TRIP_S = 300e9, 10e12, 12e9, 20e-6
# The share of that bandwidth that decoding reaches.
GPU_EFFICIENCY = 0.7
# What the driver and a desktop take of a GPU's memory, and the operating system of RAM.
GPU_RESERVE_BYTES, SYSTEM_BYTES = 800 * 10**6, 10**9
GPU_NAME = "assumed GPU"


def parse_assumptions(options: Sequence[str]) -> dict[str, int]:
    """From `gpu=8GB,ram=32GB` to bytes by name."""
    assumed: dict[str, int] = {}
    for item in (item for option in options for item in re.split(r"\s*,\s*|\s+(?=\w+\s*=)", option.strip().lower())):
        name, _, size = (part.strip() for part in item.partition("="))
        try:
            if name not in ("gpu", "ram") or name in assumed:
                raise ValueError("name gpu, ram or both, once each, as in gpu=8GB,ram=32GB")
            assumed[name] = 0 if size == "0" else byte_count(size)
        except ValueError as error:
            raise UserError(f"{item.strip()[:80]!r} is not valid for --assume: {error}.") from None
    return assumed


def assumed_usable_bytes(ram_bytes: int, memory: int | None) -> int:
    """What an engine may use of a machine that has this much RAM and runs little else, given `--memory`."""
    room = SystemMemory(ram_bytes, ram_bytes - min(SYSTEM_BYTES, ram_bytes // 8)).room_bytes(0)
    return min(room, memory or room) - server_bytes(models=1)


def with_assumed_gpu(node: Node, gpu_bytes: int) -> Node:
    if not gpu_bytes:
        return node
    rate = ComputeRate(1, GPU_BYTES_PER_S * GPU_EFFICIENCY, GPU_PRODUCTS_PER_S)
    gpu = Device(GPU_NAME, max(0, gpu_bytes - GPU_RESERVE_BYTES), GPU_BYTES_PER_S, (rate,))
    return replace(node, gpus=(gpu,), links=(*node.links, Link(GPU_NAME, LINK_BYTES_PER_S, LINK_ROUND_TRIP_S)))
