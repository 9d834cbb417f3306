"""Which of a checkpoint's tensors make each GGUF tensor, and how."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.utility import LocalTensor

from edgeserve.errors import UserError
from edgeserve.models.convert.checkpoint import Unsupported
from edgeserve.models.convert.config import Config

TYPES = {"BF16": Type.BF16, "F16": Type.F16, "F32": Type.F32}

# The names that checkpoints use, over the families and the versions of transformers.
BLOCKS = ("mlp", "block_sparse_moe")
ROUTERS = ("gate.weight", "router.weight", "router.layer.weight")
ONE_EXPERT = {"gate": ("gate_proj", "w1"), "up": ("up_proj", "w3"), "down": ("down_proj", "w2")}
ALL_GATES_AND_UPS = ("experts.gate_up_proj", "input_linear.weight")
ALL_DOWNS = ("experts.down_proj", "output_linear.weight")

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Weight:
    """A GGUF tensor, not yet read. Numbers are moved as bytes, so none is rounded."""

    name: str
    shape: Shape
    # One tensor, or one for each expert.
    sources: Sequence[LocalTensor]
    # Which half of each expert's rows, where the source has gate and up in one tensor.
    half: int | None = None
    # Set where each head's two halves of rows have to be interleaved.
    heads: int | None = None

    @property
    def type(self) -> Type:
        # llama.cpp quantises neither norms nor routers, and computes with them in float32.
        exact = len(self.shape) == 1 or self.name.endswith("ffn_gate_inp.weight")
        return Type.F32 if exact else TYPES[self.sources[0].dtype]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * gguf.GGML_QUANT_SIZES[self.type][1]

    def read(self) -> np.ndarray:
        if self.half is not None:
            return np.ascontiguousarray(self.sources[0].mmap_bytes().reshape(self.shape[0], 2, -1)[:, self.half])
        if self.heads:
            halves = self.sources[0].mmap_bytes().reshape(self.heads, 2, self.shape[0] // self.heads // 2, -1)
            return np.ascontiguousarray(halves.swapaxes(1, 2))
        data = np.empty((len(self.sources), self.sources[0].data_range.size), np.uint8)
        for row, source in zip(data, self.sources, strict=True):
            row[:] = source.mmap_bytes()
        stored = TYPES[self.sources[0].dtype]
        return data if stored == self.type else gguf.dequantize(data, stored)


class _Stock:
    """The checkpoint's tensors, and which of them are still unclaimed."""

    def __init__(self, tensors: Mapping[str, LocalTensor]) -> None:
        self._tensors = tensors
        self.unclaimed = set(tensors)

    def has(self, *names: str) -> bool:
        return any(name in self._tensors for name in names)

    def take(self, shape: Shape, *names: str) -> LocalTensor:
        name = next((name for name in names if name in self._tensors), None)
        if name is None:
            raise UserError(f"The checkpoint lacks the tensor {names[0]}: download it again, with all of its shards.")
        tensor = self._tensors[name]
        if tensor.dtype not in TYPES:
            raise Unsupported(f"{name} is stored as {tensor.dtype}, not as one of {', '.join(TYPES)}")
        if tensor.shape != shape:
            raise UserError(
                f"The tensor {name} has the shape {tensor.shape}, but config.json implies {shape}: "
                "use the config.json that came with these weights."
            )
        self.unclaimed.discard(name)
        return tensor


def plan_weights(config: Config, tensors: Mapping[str, LocalTensor]) -> list[Weight]:
    """Checks every name, shape and type, so that a fault shows before anything is written."""
    stock = _Stock(tensors)
    names = gguf.get_tensor_name_map(config.family.architecture, config.num_hidden_layers)
    weights = [
        Weight(f"{names.get_name(name)}.weight", shape, [stock.take(shape, f"{name}.weight")], heads=heads)
        for name, shape, heads in _trunk(config)
    ]
    table = (config.vocab_size, config.hidden_size)
    if not config.tie_word_embeddings or stock.has("lm_head.weight"):
        weights.append(Weight("output.weight", table, [stock.take(table, "lm_head.weight")]))
    elif not config.family.can_tie_output:
        weights.append(Weight("output.weight", table, [stock.take(table, "model.embed_tokens.weight")]))
    for layer in range(config.num_hidden_layers):
        weights += _expert_block(config, stock, layer)

    # Old checkpoints keep RoPE's frequencies, which follow from the config.
    if extra := sorted(name for name in stock.unclaimed if not name.endswith("rotary_emb.inv_freq")):
        raise Unsupported(f"{config.family.title} has no place for its tensor {extra[0]!r:.120}")
    return weights


def planned_shapes(config: Config) -> Iterator[tuple[str, Shape]]:
    """The GGUF tensors of a checkpoint that agrees with its config."""
    names = gguf.get_tensor_name_map(config.family.architecture, config.num_hidden_layers)
    yield from ((f"{names.get_name(name)}.weight", shape) for name, shape, _ in _trunk(config))
    if not (config.tie_word_embeddings and config.family.can_tie_output):
        yield "output.weight", (config.vocab_size, config.hidden_size)
    for layer in range(config.num_hidden_layers):
        yield f"blk.{layer}.ffn_gate_inp.weight", (config.num_experts, config.hidden_size)
        for part, matrix in _expert_matrices(config):
            yield f"blk.{layer}.ffn_{part}_exps.weight", (config.num_experts, *matrix)


def _expert_matrices(config: Config) -> list[tuple[str, Shape]]:
    width, inner = config.hidden_size, config.expert_width
    return [("gate", (inner, width)), ("up", (inner, width)), ("down", (width, inner))]


def _trunk(config: Config) -> Iterator[tuple[str, Shape, int | None]]:
    width, family = config.hidden_size, config.family
    yield "model.embed_tokens", (config.vocab_size, width), None
    yield "model.norm", (width,), None
    for layer in range(config.num_hidden_layers):
        prefix = f"model.layers.{layer}"
        yield f"{prefix}.input_layernorm", (width,), None
        yield f"{prefix}.post_attention_layernorm", (width,), None
        yield f"{prefix}.self_attn.v_proj", (config.kv_heads * config.head_size, width), None
        yield f"{prefix}.self_attn.o_proj", (width, config.num_attention_heads * config.head_size), None
        for part, heads in (("q", config.num_attention_heads), ("k", config.kv_heads)):
            rows = heads * config.head_size
            yield f"{prefix}.self_attn.{part}_proj", (rows, width), heads if family.rotates_neighbours else None
            if family.query_key_norm:
                length = config.head_size if family.query_key_norm == "each head" else rows
                yield f"{prefix}.self_attn.{part}_norm", (length,), None


def _expert_block(config: Config, stock: _Stock, layer: int) -> Iterator[Weight]:
    def named(*endings: str) -> list[str]:
        return [f"model.layers.{layer}.{block}.{ending}" for block in BLOCKS for ending in endings]

    experts, width, inner = config.num_experts, config.hidden_size, config.expert_width
    yield Weight(f"blk.{layer}.ffn_gate_inp.weight", (experts, width), [stock.take((experts, width), *named(*ROUTERS))])
    for part, matrix in _expert_matrices(config):
        name, shape = f"blk.{layer}.ffn_{part}_exps.weight", (experts, *matrix)
        if not stock.has(*named(*ALL_GATES_AND_UPS)):
            each = [
                stock.take(matrix, *named(*(f"experts.{expert}.{word}.weight" for word in ONE_EXPERT[part])))
                for expert in range(experts)
            ]
            if len({tensor.dtype for tensor in each}) > 1:
                raise Unsupported(f"the experts of its layer {layer} are stored as different types")
            yield Weight(name, shape, each)
        elif part == "down":
            yield Weight(name, shape, [stock.take(shape, *named(*ALL_DOWNS))])
        else:
            both = stock.take((experts, 2 * inner, width), *named(*ALL_GATES_AND_UPS))
            yield Weight(name, shape, [both], half=int(part == "up"))
