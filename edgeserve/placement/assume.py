"""`--assume`: hardware that this machine does not have, and peers that are not there."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from edgeserve.errors import UserError
from edgeserve.placement.memory.gpus import driver_bytes
from edgeserve.placement.memory.machine import SystemMemory, server_bytes
from edgeserve.placement.nodes import MOST_GPUS, ComputeRate, Gpu, Link, Node
from edgeserve.sizes import byte_count

# Nothing here is measured. They are round figures for a mid-range desktop card in a PCIe 4.0 x8 slot.
GPU_BYTES_PER_S, GPU_PRODUCTS_PER_S, LINK_BYTES_PER_S, LINK_ROUND_TRIP_S = 300e9, 10e12, 12e9, 20e-6
# The share of that bandwidth that decoding reaches.
GPU_EFFICIENCY = 0.7
# What a desktop takes of a GPU's memory, the operating system of RAM, and a GPU's driver of RAM.
DESKTOP_BYTES, SYSTEM_BYTES, DRIVER_RAM_BYTES = 300 * 10**6, 10**9, 500 * 10**6
# Of unified memory, what its GPU may use: about what macOS allows.
WORKING_SET_SHARE = 0.7
# Of a wired network: what Ethernet, TCP and TLS leave of its rate, and the tail of its round trip.
PAYLOAD_SHARE, LAN_ROUND_TRIP_S = 0.94, 0.5e-3
MOST_PEERS = 32


@dataclass(frozen=True)
class AssumedPeer:
    ram_bytes: int
    bytes_per_s: float
    round_trip_s: float


@dataclass(frozen=True)
class Assumed:
    """None is as it really is."""

    gpus: tuple[int, ...] | None = None
    ram: int | None = None
    peers: tuple[AssumedPeer, ...] = ()
    # Whether the RAM is a GPU's memory too.
    unified: bool = False

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value not in (None, ()) and value is not False}


def parse_assumptions(options: Sequence[str]) -> Assumed:
    """From `gpu=8GB,ram=32GB,peer=64GB@1Gbit`."""
    sizes: dict[str, int] = {}
    gpus: list[int] = []
    peers: list[AssumedPeer] = []
    for item in (item for option in options for item in re.split(r"\s*,\s*|\s+(?=\w+\s*=)", option.strip().lower())):
        name, _, value = (part.strip() for part in item.partition("="))
        try:
            if name == "peer":
                peers += _peers(value, MOST_PEERS - len(peers))
            elif name == "gpu" and "unified" not in sizes and len(gpus) < MOST_GPUS:
                gpus.append(0 if value == "0" else byte_count(value))
            elif (name == "ram" or (name == "unified" and not gpus)) and not sizes:
                sizes[name] = 0 if value == "0" else byte_count(value)
            else:
                example = "gpu=8GB,ram=32GB,peer=64GB@1Gbit"
                raise ValueError(
                    f"name ram once and up to {MOST_GPUS} GPUs, or unified, and any peers, as in {example}"
                )
        except ValueError as error:
            raise UserError(f"{item.strip()[:80]!r} is not valid for --assume: {error}.") from None
    return Assumed(tuple(gpus) or None, sizes.get("ram", sizes.get("unified")), tuple(peers), "unified" in sizes)


def _peers(text: str, most: int) -> list[AssumedPeer]:
    number = r"([0-9]{1,6}(?:\.[0-9]{1,6})?)"
    # A rate in bytes is refused, since in lower case 1GB/s cannot be told from 1Gb/s.
    link = rf"@{number}([gm])(?:bits?(?:/s)?|bps|be)(?:\+{number}ms)?"
    match = re.fullmatch(rf"(?:([0-9]{{1,6}})x)?([^@]+)(?:{link})?", "".join(text.split()))
    if not match or (match[3] and float(match[3]) < 0.001):
        raise ValueError("give its RAM and its link, as in peer=64GB@1Gbit or peer=2x16GB@100Mbit+10ms")
    if not 1 <= (count := int(match[1] or 1)) <= most:
        raise ValueError(f"assume 1 to {MOST_PEERS} peers in all")
    bits_per_s = float(match[3] or 1) * (1e6 if match[4] == "m" else 1e9)
    round_trip_s = float(match[5]) / 1000 if match[5] else LAN_ROUND_TRIP_S
    return [AssumedPeer(byte_count(match[2]), bits_per_s / 8 * PAYLOAD_SHARE, round_trip_s)] * count


def with_assumed_peers(nodes: Sequence[Node], peers: Sequence[AssumedPeer]) -> list[Node]:
    """They have the first node's CPU and disk. All hang on one switch, so the worse end of a link decides."""
    here, pool = nodes[0], list(nodes)
    ports = {link.to: link for link in here.links}
    for number, peer in enumerate(peers, 1):
        own = Link(f"assumed-{number}", peer.bytes_per_s, peer.round_trip_s)
        links = tuple(
            Link(node.name, min(own.bytes_per_s, port.bytes_per_s), max(own.round_trip_s, port.round_trip_s))
            for node in pool
            for port in [ports.get(node.name, own)]
        )
        cpu = replace(here.cpu, memory_bytes=assumed_usable_bytes(peer.ram_bytes, None))
        pool.append(Node(own.to, cpu, here.disk, here.corrections, links=links, engine=here.engine, has_model=False))
        ports[own.to] = own
    return pool


def assumed_usable_bytes(ram_bytes: int, memory: int | None) -> int:
    """What an engine may use of a machine that has this much RAM and runs little else, given `--memory`."""
    room = SystemMemory(ram_bytes, ram_bytes - min(SYSTEM_BYTES, ram_bytes // 8)).room_bytes(0)
    return min(room, memory or room) - server_bytes(models=1)


def with_assumed_gpus(node: Node, assumed: Assumed, bound_bytes: int | None = None) -> Node:
    """In place of its own, given `--gpu-memory`."""
    if assumed.unified and assumed.ram:
        sizes = [(assumed.ram, int(assumed.ram * WORKING_SET_SHARE))]
    elif assumed.gpus is not None:
        sizes = [(size, SystemMemory(size, size - DESKTOP_BYTES).room_bytes(0)) for size in assumed.gpus if size]
    else:
        return node
    rate = ComputeRate(1, GPU_BYTES_PER_S * GPU_EFFICIENCY, GPU_PRODUCTS_PER_S)
    typical = Gpu("", 0, GPU_BYTES_PER_S, rate, LINK_BYTES_PER_S, LINK_ROUND_TRIP_S, True, assumed.unified)
    typical = replace(typical, host_bytes=DRIVER_RAM_BYTES, description="assumed")
    gpus = []
    for number, (total, room) in enumerate(sizes):
        memory, driver = room if bound_bytes is None else min(room, bound_bytes), driver_bytes(total, assumed.unified)
        gpus.append(replace(typical, name=f"GPU{number}", memory_bytes=memory, driver_bytes=driver))
    return replace(node, gpus=tuple(gpus))
