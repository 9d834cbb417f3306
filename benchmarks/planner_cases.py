"""Made-up models and pools for the planner, and the best split of each by trying them all."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations

from edgeserve.engine.records import Reading
from edgeserve.placement.costs.facts import Facts
from edgeserve.placement.costs.members import Members
from edgeserve.placement.costs.splits import Costs, Spans
from edgeserve.placement.nodes import ComputeRate, Device, Disk, DiskRate, Link, Node
from edgeserve.placement.records import Wishes
from edgeserve.placement.shape.context import summed
from edgeserve.placement.shape.records import Attention, Layer, Shape
from edgeserve.placement.split import Span

MB, GB = 10**6, 10**9
# Bytes a second, and the round trip: Wi-Fi and 100 Mbit/s with delay, and then 1, 2.5 and 10 Gbit/s.
LINKS = (40e6, 8e-3), (12e6, 20e-3), (117e6, 0.6e-3), (117e6, 1e-3), (290e6, 0.4e-3), (1.1e9, 0.2e-3)


def shape_from(layers: Sequence[Layer], width: int, experts: int = 256) -> Shape:
    sizes, head_bytes = tuple(layer.expert_bytes for layer in layers if layer.expert_bytes), 80_000 * width
    return Shape(
        architecture="made-up",
        layers=len(layers),
        trained_context=131072,
        vocabulary=130_000,
        trunk_bytes=sum(layer.trunk_bytes for layer in layers) + 2 * head_bytes,
        embedding_bytes=head_bytes,
        table_bytes=0,
        layer_expert_bytes=sizes,
        least_cache_bytes=max(sizes, default=0) * 101 // 100,
        whole_cache_bytes=sum(sizes) * 101 // 100,
        experts=experts if sizes else 0,
        experts_used=8 if sizes else 0,
        products=sum(layer.products for layer in layers),
        attention=summed(cache for layer in layers for cache in layer.attention),
        state_bytes=sum(layer.state_bytes for layer in layers),
        work_bytes_per_token=90 * width,
        stream_bytes=4 * width,
        by_layer=tuple(layers),
    )


def huge_model() -> Shape:
    """700 billion weights at four to five bits, cut like DeepSeek V3: 3 dense layers, then 61 of two sizes."""
    attention = (Attention(576, 139_000),)
    dense = Layer(350 * MB, 0, 580 * MB, 0, attention, 0)
    sparse = (Layer(140 * MB, (6340 if n % 3 else 7310) * MB, 585 * MB, 352 * MB, attention, 0) for n in range(61))
    return shape_from([dense] * 3 + list(sparse), 7168)


def small_model(draw: random.Random, layers: int) -> Shape:
    """Its layers differ more than those of real models do: in size, in attention, and in having experts at all."""

    def layer() -> Layer:
        trunk = draw.randint(20, 200) * MB
        routed = draw.randint(600, 1800) * MB if draw.random() < 0.85 else 0
        attention = draw.choice([(Attention(2048, 16384),), (Attention(2048, 16384, 512),), ()])
        return Layer(trunk, routed, 2 * trunk + routed // 4, routed // 4, attention, 0 if attention else 2 * MB)

    return shape_from([layer() for _ in range(layers)], 2048, experts=64)


def mixed_pool(draw: random.Random, memories: Sequence[int]) -> list[Node]:
    """A link is as slow as the worse of its two ends. This node has the model, and so do about half of the others."""
    nodes, ports = [], [draw.choice(LINKS) for _ in memories]
    for index, memory in enumerate(memories):
        cores, reads, disk = draw.choice([2, 4, 8, 16]), draw.uniform(15e9, 120e9), draw.uniform(0.4e9, 6e9)
        rates = tuple(ComputeRate(n, min(reads, 12e9 * n), 2e11 * n) for n in (1, cores // 2, cores))
        cpu = Device("cpu", memory, reads, rates)
        has_model = not index or draw.random() < 0.5
        nodes.append(Node(f"n{index}", cpu, Disk((DiskRate(Reading(), disk),)), has_model=has_model))
    for one, other in combinations(range(len(nodes)), 2):
        link = Link(nodes[other].name, min(ports[one][0], ports[other][0]), max(ports[one][1], ports[other][1]))
        nodes[one] = replace(nodes[one], links=(*nodes[one].links, link))
    return nodes


def small_case(seed: int, layers: int, nodes: int) -> tuple[Shape, list[Node]]:
    draw = random.Random(seed)
    shape = small_model(draw, layers)
    size = shape.trunk_bytes + shape.expert_bytes
    return shape, mixed_pool(draw, [int(GB + size * draw.uniform(0.1, 0.7)) for _ in range(nodes)])


def best_score(shape: Shape, nodes: Sequence[Node], wishes: Wishes, context: int) -> float:
    """Over every node as the host, and every way to give each of the others one range or none."""
    facts = Facts(shape, Members(nodes), wishes, context)
    hosts = [Costs(facts, node) for node in nodes]
    scores = (costs.score(spans) for costs in hosts for spans in _every_split(shape.layers, set(costs.links)))
    return min(scores, default=math.inf)


def _every_split(layers: int, idle: set[str], start: int = 0) -> Iterator[Spans]:
    if start == layers:
        yield ()
        return
    yield from _every_split(layers, idle, start + 1)
    for node in idle:
        for stop in range(start + 1, layers + 1):
            for rest in _every_split(layers, idle - {node}, stop):
                yield from ((Span(node, start, stop, experts_only), *rest) for experts_only in (False, True))
