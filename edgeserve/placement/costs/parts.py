"""The parts into which a split cuts a model, each as a shape of its own."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from edgeserve.placement.shape.records import Attention, Layer, Shape
from edgeserve.placement.split import Span

_GONE = Layer(0, 0, 0, 0, (), 0)


def remainder(shape: Shape, spans: Sequence[Span]) -> Shape:
    """What stays with the engine."""
    if not spans:
        return shape
    whole = [layer for span in spans if not span.experts_only for layer in shape.by_layer[span.start : span.stop]]
    routed = [layer for span in spans if span.experts_only for layer in shape.by_layer[span.start : span.stop]]
    by_layer = list(shape.by_layer)
    for span in spans:
        for index in span.layers:
            by_layer[index] = _without_experts(by_layer[index]) if span.experts_only else _GONE
    sizes = [layer.expert_bytes for layer in by_layer]
    left_bytes = sum(sizes)
    return replace(
        shape,
        layers=shape.layers - len(whole),
        trunk_bytes=shape.trunk_bytes - sum(layer.trunk_bytes for layer in whole),
        layer_expert_bytes=tuple(filter(None, sizes)),
        whole_cache_bytes=shape.whole_cache_bytes * left_bytes // shape.expert_bytes if left_bytes else 0,
        products=shape.products - sum(one.products for one in whole) - sum(one.expert_products for one in routed),
        attention=tuple(_without(group, whole) for group in shape.attention),
        state_bytes=shape.state_bytes - sum(layer.state_bytes for layer in whole),
        by_layer=tuple(by_layer),
    )


def lone_layer(shape: Shape, layer: Layer, experts_only: bool) -> Shape:
    """What a worker gets of one layer."""
    if experts_only:
        layer = replace(layer, trunk_bytes=0, products=layer.expert_products, attention=(), state_bytes=0)
    return replace(
        shape,
        layers=1,
        trunk_bytes=layer.trunk_bytes,
        embedding_bytes=0,
        table_bytes=0,
        layer_expert_bytes=(layer.expert_bytes,) if layer.expert_bytes else (),
        products=layer.products,
        attention=layer.attention,
        state_bytes=layer.state_bytes,
        by_layer=(layer,),
    )


@lru_cache
def _without_experts(layer: Layer) -> Layer:
    return replace(layer, expert_bytes=0, products=layer.products - layer.expert_products, expert_products=0)


def _without(group: Attention, layers: Sequence[Layer]) -> Attention:
    """Even an emptied group keeps its mask, which the engine makes for the workers."""
    gone = [cache for layer in layers for cache in layer.attention if cache.window == group.window]
    values, products = sum(cache.kv_values for cache in gone), sum(cache.products for cache in gone)
    return replace(group, kv_values=group.kv_values - values, products=group.products - products)
