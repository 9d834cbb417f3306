"""From a model's GGUF header to the sizes that a plan needs."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from edgeserve.gguf_header import Header, Tensor
from edgeserve.models import store
from edgeserve.models.gguf_files import check_whole
from edgeserve.placement.shape.context import attention_of, state_bytes_of, summed
from edgeserve.placement.shape.keys import Keys
from edgeserve.placement.shape.records import Layer, Shape
from experts.store.pools import Pool
from experts.store.reader import room_for

IN_LAYER = re.compile(r"blk\.([0-9]{1,9})\.(.*)")
ROUTED = re.compile(r"ffn_(gate|up|down|gate_up)_exps\.weight")
EMBEDDING, OUTPUT, LOOK_UP_TABLE = "token_embd.weight", "output.weight", "per_layer_token_embd.weight"
# What our kernels' copy of an input takes for each value, when the weights are quantised.
ENCODED_BYTES = 1.5
RESIDUAL_COPIES = 4

Tensors = Mapping[str, Tensor]


@store.explained()
def read_shape(path: Path) -> Shape:
    """`path` may be any shard."""
    return shape_of(check_whole(path).header)


def shape_of(header: Header) -> Shape:
    keys = Keys(header)
    layers: list[dict[str, Tensor]] = [{} for _ in range(keys.layers)]
    outside: dict[str, Tensor] = {}
    for tensor in header.tensors:
        if not (match := IN_LAYER.fullmatch(tensor.name)):
            outside[tensor.name] = tensor
        elif int(match[1]) < keys.layers:
            layers[int(match[1])][match[2]] = tensor
    experts = keys.count("expert_count")
    used = min(experts, keys.count("expert_used_count")) or experts
    routed = [[t for name, t in layer.items() if experts and ROUTED.fullmatch(name)] for layer in layers]
    by_layer = tuple(_layer(keys, index, layers[index], routed[index], used) for index in range(keys.layers))
    layer_expert_bytes = tuple(layer.expert_bytes for layer in by_layer if layer.expert_bytes)
    in_layers = [tensor for layer in layers for tensor in layer.values()]
    loaded = [*in_layers, *(tensor for tensor in outside.values() if tensor.name != LOOK_UP_TABLE)]
    loaded_bytes = sum(tensor.size_bytes for tensor in loaded)
    least_cache_bytes, whole_cache_bytes = _expert_cache_bytes([layer for layer in routed if layer], experts)
    return Shape(
        architecture=keys.architecture,
        layers=keys.layers,
        trained_context=keys.count("context_length"),
        vocabulary=max(outside[EMBEDDING].shape[1:], default=0) if EMBEDDING in outside else 0,
        trunk_bytes=loaded_bytes - sum(layer_expert_bytes),
        # With no output matrix, the embedding serves as one.
        embedding_bytes=outside[EMBEDDING].size_bytes if outside.keys() >= {EMBEDDING, OUTPUT} else 0,
        table_bytes=sum(tensor.size_bytes for tensor in header.tensors) - loaded_bytes,
        layer_expert_bytes=layer_expert_bytes,
        least_cache_bytes=least_cache_bytes,
        whole_cache_bytes=whole_cache_bytes,
        experts=experts if layer_expert_bytes else 0,
        experts_used=used if layer_expert_bytes else 0,
        products=sum(layer.products for layer in by_layer),
        attention=summed(cache for layer in by_layer for cache in layer.attention),
        state_bytes=sum(layer.state_bytes for layer in by_layer),
        work_bytes_per_token=max(_work_bytes(keys, layer, used) for layer in layers),
        stream_bytes=_stream_bytes(keys),
        by_layer=by_layer,
        head=_head(keys, header),
    )


def _head(keys: Keys, header: Header) -> Layer | None:
    matches = [(IN_LAYER.fullmatch(tensor.name), tensor) for tensor in header.tensors]
    after = [(match, tensor) for match, tensor in matches if match and int(match[1]) >= keys.layers]
    first = {match[2] for match, _ in after if int(match[1]) == keys.layers}
    if "nextn.eh_proj.weight" not in first:
        return None
    attention = summed(attention_of(keys, keys.layers, first) * keys.count("nextn_predict_layers"))
    return Layer(sum(tensor.size_bytes for _, tensor in after), 0, 0, 0, attention, 0)


def _layer(keys: Keys, index: int, tensors: Tensors, routed: Sequence[Tensor], used: int) -> Layer:
    expert_bytes, expert_weights = sum(t.size_bytes for t in routed), sum(math.prod(t.shape) for t in routed)
    expert_products = expert_weights * used // keys.count("expert_count") if routed else 0
    return Layer(
        trunk_bytes=sum(tensor.size_bytes for tensor in tensors.values()) - expert_bytes,
        expert_bytes=expert_bytes,
        products=sum(math.prod(tensor.shape) for tensor in tensors.values()) - expert_weights + expert_products,
        expert_products=expert_products,
        attention=attention_of(keys, index, tensors.keys()),
        state_bytes=state_bytes_of(keys, index, tensors.keys()),
        bias_bytes=sum(tensor.size_bytes for name, tensor in tensors.items() if name.endswith("_exps.bias")),
    )


def _stream_bytes(keys: Keys) -> int:
    return 4 * keys.count("embedding_length") * (keys.count("hyper_connection.count") or 1)


def _expert_cache_bytes(layers: Sequence[Sequence[Tensor]], experts: int) -> tuple[int, int]:
    """The least and the most. The store has a pool for each size of expert, and each pool grows by chunks."""
    slots = Counter(sum(room_for(tensor.size_bytes // experts) for tensor in layer) for layer in layers)
    pools = [(Pool(slot_bytes, experts), count) for slot_bytes, count in slots.items()]
    least = max((pool.chunks_for(experts) * pool.chunk_bytes for pool, _ in pools), default=0)
    return least, sum(pool.chunks_for(count * experts) * pool.chunk_bytes for pool, count in pools)


def _work_bytes(keys: Keys, layer: Tensors, used: int) -> int:
    """As if all that the products of one half of the layer make were held at once, in float32."""
    halves, scratch = {True: 0, False: 0}, 0
    for name, tensor in layer.items():
        columns, rows, copies = (*tensor.shape, 1, 1, 1)[:3]
        copies = used if "exps" in name else copies
        # Most products read the residual stream. These read a result of their own.
        inputs = columns * copies if any(word in name for word in ("down", "out", "_b.")) else 0
        if rows > 1:
            halves[name.startswith("ffn_")] += inputs + rows * copies
            value_bytes = ENCODED_BYTES if tensor.size_bytes < 2 * math.prod(tensor.shape) else 4
            scratch = max(scratch, math.ceil(max(inputs, columns) * value_bytes) + rows)
    return 4 * max(halves.values()) + RESIDUAL_COPIES * _stream_bytes(keys) + scratch
