"""Measures what the hardware allows: how fast its cores read memory, and how fast they multiply."""

import json
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import reduce
from pathlib import Path

import gguf
import numba
import numpy as np

from edgeserve.placement.profile.rounds import round_seconds
from experts.kernels.simd.isa import ByteDot
from experts.kernels.simd.ops import LANES, VECTOR, filled, keep_order, load, prefetch, store
from experts.kernels.simd.tracing import traced
from experts.kernels.simd.values import I32, Value
from experts.pages import untouched

_BYTES_PER_THREAD = 512 << 20
_CHAINS, _STEPS, _ROUNDS = 12 if LANES == 16 else 8, 8, 1_000_000
# A limit is the best of all rounds. On shared cores, a few rounds may all be slowed by a third or more.
_SECONDS = 2


@dataclass(frozen=True)
class Hardware:
    bytes_per_s: float
    byte_products_per_s: float


def _loop(advance: Callable[[list[Value], Value], list[Value]], rounds: int, stride: int) -> Callable[[int], None]:
    begin = traced(lambda: [filled(0, I32)] * _CHAINS)
    step, end = traced(advance), traced(lambda at, sums: store(at, reduce(Value.__add__, sums)))

    @numba.njit(nogil=True)
    def loop(address: int) -> None:
        sums = begin()
        for index in range(rounds):
            sums = step(sums, address + index * stride)
        end(address, sums)

    return loop


def _read(sums: list[Value], at: Value) -> list[Value]:
    for line in range(0, _CHAINS * VECTOR, 64):
        prefetch(at + line + 8192)
    return [total ^ load(at + VECTOR * i, I32) for i, total in enumerate(sums)]


def _multiply(sums: list[Value], at: Value) -> list[Value]:
    """Nothing but products of 4-bit weights with bytes, from the L1 cache."""
    dots = [ByteDot(total, 15) for total in sums]
    for step in range(_STEPS):
        keep_order()
        vectors = [load(at + VECTOR * (8 * step + i), I32) for i in range(2 + _CHAINS // 2)]
        for index, dot in enumerate(dots):
            dot.add(vectors[index % 2], vectors[2 + index // 2])
    return [dot.total() for dot in dots]


def hardware(threads: int) -> Hardware:
    memory = np.frombuffer(untouched(threads * _BYTES_PER_THREAD), np.uint8)
    memory[:] = 5
    addresses = [memory.ctypes.data + thread * _BYTES_PER_THREAD for thread in range(threads)]
    stride, products = _CHAINS * VECTOR, threads * _ROUNDS * _STEPS * _CHAINS * VECTOR
    reading = min(round_seconds(_loop(_read, _BYTES_PER_THREAD // stride, stride), addresses, _SECONDS))
    multiplying = min(round_seconds(_loop(_multiply, _ROUNDS, 0), addresses, _SECONDS))
    return Hardware(memory.nbytes / reading, products / multiplying)


class Workload:
    """The least that any engine must read and multiply for a model, with an f16 cache."""

    def __init__(self, path: Path) -> None:
        reader = gguf.GGUFReader(path)
        family = reader.fields["general.architecture"].contents()
        keys = {name.removeprefix(f"{family}."): field for name, field in reader.fields.items()}
        tensors = {tensor.name: tensor for tensor in reader.tensors}
        self._expert_share = keys["expert_used_count"].contents() / keys["expert_count"].contents()
        self._layers = keys["block_count"].contents()
        # The one windowed family measured here, gpt-oss, has the window in every second layer.
        self._window = keys["attention.sliding_window"].contents() if "attention.sliding_window" in keys else None
        self._query_size, self._key_size = (int(tensors[f"blk.0.attn_{name}.weight"].shape[1]) for name in "qk")
        self._head_bytes = int(tensors.get("output.weight", tensors["token_embd.weight"]).n_bytes)
        self._blocks = [tensor for name, tensor in tensors.items() if name.startswith("blk.")]

    def _keys_seen(self, depth: float) -> float:
        return self._layers * ((depth + min(depth, self._window)) / 2 if self._window else depth)

    def prompt_limit(self, machine: Hardware, tokens: int) -> float:
        """Tokens a second, with weights multiplied in 8 bits, and attention in 16 at half that rate."""
        trunk = sum(tensor.n_elements for tensor in self._blocks if "_exps" not in tensor.name)
        experts = sum(tensor.n_elements for tensor in self._blocks) - trunk
        # The last layer's experts are needed for the last token only.
        products = trunk + experts * self._expert_share * (1 - 1 / self._layers)
        return machine.byte_products_per_s / (products + 2 * 2 * self._query_size * self._keys_seen(tokens / 2))

    def decode_limit(self, machine: Hardware, depth: int, clients: int) -> float:
        """Tokens a second for all clients, if each chose its experts at random."""
        touched = 1 - (1 - self._expert_share) ** clients
        weights = self._head_bytes + sum(t.n_bytes * (touched if "_exps" in t.name else 1) for t in self._blocks)
        return clients * machine.bytes_per_s / (weights + clients * 4 * self._key_size * self._keys_seen(depth))


if __name__ == "__main__":
    print(json.dumps(asdict(hardware(int(sys.argv[1])))))
