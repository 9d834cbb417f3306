"""Shapes and machines to plan for."""

from dataclasses import replace

from hypothesis import strategies as st

from edgeserve.engine.records import Reading
from edgeserve.placement.nodes import ComputeRate, Device, Disk, DiskRate, Link, Node
from edgeserve.placement.records import Wishes
from edgeserve.placement.shape.records import Attention, Layer, Shape

MB, GB = 10**6, 10**9

# About Qwen3-30B-A3B at four bits, trained for 128K.
LARGE = Shape(
    architecture="qwen3moe",
    layers=48,
    trained_context=131072,
    vocabulary=151936,
    trunk_bytes=975 * MB,
    embedding_bytes=175 * MB,
    table_bytes=0,
    layer_expert_bytes=(365 * MB,) * 48,
    least_cache_bytes=380 * MB,
    whole_cache_bytes=48 * 370 * MB,
    experts=128,
    experts_used=8,
    products=2_700 * MB,
    attention=(Attention(48 * 1024, 48 * 8192),),
    state_bytes=0,
    work_bytes_per_token=180_000,
    stream_bytes=8192,
    by_layer=(Layer(11 * MB, 365 * MB, 56_250_000, 38 * MB, (Attention(1024, 8192),), 0),) * 48,
)
RATES = (ComputeRate(1, 10e9, 2e11), ComputeRate(4, 30e9, 8e11))
DISK = (DiskRate(Reading(1 << 20, 4), 3e9),)
# 1 Gbit/s, and 100 Mbit/s with delay.
FAST, SLOW = (117e6, 0.5e-3), (11.7e6, 10e-3)


def node(memory_bytes, rates=RATES, disk=DISK, own_kernels=True):
    return Node("here", Device("cpu", memory_bytes, 40e9, tuple(rates), own_kernels), Disk(tuple(disk)))


def pool(here, *peers, link=FAST):
    """The peers are named n1, n2 and so on."""
    named = [replace(peer, name=f"n{number}") for number, peer in enumerate(peers, 1)]
    return [replace(here, links=tuple(Link(peer.name, *link) for peer in named)), *named]


@st.composite
def shapes(draw):
    layers, experts = draw(st.integers(1, 60)), draw(st.sampled_from([0, 8, 32, 256]))
    sizes = tuple(draw(st.lists(st.integers(MB, GB), min_size=1, max_size=layers))) if experts else ()
    group = st.builds(
        Attention,
        st.integers(0, 100_000),
        st.integers(0, 10**6),
        st.none() | st.integers(16, 8192),
        st.sampled_from([2, 20]),
        st.booleans(),
    )
    return Shape(
        architecture="any",
        layers=layers,
        trained_context=draw(st.sampled_from([100, 2048, 40000, 131072])),
        vocabulary=draw(st.integers(256, 260_000)),
        trunk_bytes=draw(st.integers(MB, 4 * GB)),
        embedding_bytes=draw(st.integers(0, MB // 2)),
        table_bytes=draw(st.integers(0, GB)),
        layer_expert_bytes=sizes,
        least_cache_bytes=max(sizes, default=0) * 33 // 32,
        whole_cache_bytes=sum(sizes) * 33 // 32,
        experts=experts,
        experts_used=draw(st.integers(1, 8)) if experts else 0,
        products=draw(st.integers(MB, 10 * GB)),
        attention=tuple(draw(st.lists(group, max_size=2))),
        state_bytes=draw(st.integers(0, 50 * MB)),
        work_bytes_per_token=draw(st.integers(1000, 500_000)),
        stream_bytes=8192,
        by_layer=(),
    )


memories = st.integers(0, 64).flatmap(lambda gigabytes: st.integers(gigabytes * GB, (gigabytes + 1) * GB))
nodes = st.builds(node, memories, own_kernels=st.booleans())
wishes = st.builds(
    Wishes,
    st.none() | st.integers(16, 100),
    st.sampled_from(["f16", "q8_0"]),
    st.integers(1, 8),
    st.none() | st.integers(1, 16),
)
