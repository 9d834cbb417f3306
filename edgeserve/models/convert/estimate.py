"""The header that a conversion would give, with estimated sizes, from config.json alone."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import gguf

from edgeserve.gguf_header import Header, Tensor
from edgeserve.models.convert.config import parse_config, write_config
from edgeserve.models.convert.weights import planned_shapes

# The mean bits of a weight in each of llama.cpp's mixes, measured on a model of 24 layers.
BITS = {
    **{"Q2_K": 2.9, "Q3_K_S": 3.44, "Q3_K_M": 3.81, "Q3_K_L": 4.12, "IQ4_XS": 4.3, "IQ4_NL": 4.54, "Q4_0": 4.5},
    **{"Q4_1": 5.0, "Q4_K_S": 4.54, "Q4_K_M": 4.84, "MXFP4_MOE": 4.25, "Q5_0": 5.5, "Q5_1": 6.0, "Q5_K_S": 5.5},
    **{"Q5_K_M": 5.68, "Q6_K": 6.56, "Q8_0": 8.5, "F16": 16.0, "BF16": 16.0},
}
K_BLOCK = 256


def checkpoint_header(content: Mapping[str, Any], quant: str) -> Header:
    config = parse_config(content)
    writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[config.family.architecture])
    write_config(writer, config)
    metadata = {key: field.value for key, field in writer.kv_data[0].items()}
    tensors = tuple(Tensor(name, shape[::-1], 4 * math.prod(shape)) for name, shape in planned_shapes(config))
    return quantised(Header(metadata, tensors, 0), quant)


def quantised(header: Header, quant: str) -> Header:
    """No tensor grows."""
    names = {tensor.name for tensor in header.tensors}
    output = "output.weight" if "output.weight" in names else "token_embd.weight"
    sizes = (math.ceil(math.prod(t.shape) * _bits(t, quant, t.name == output) / 8) for t in header.tensors)
    tensors = tuple(
        t._replace(size_bytes=min(t.size_bytes, size)) for t, size in zip(header.tensors, sizes, strict=True)
    )
    return replace(header, tensors=tensors, whole_bytes=sum(tensor.size_bytes for tensor in tensors))


def _bits(tensor: Tensor, quant: str, is_output: bool) -> float:
    if len(tensor.shape) < 2 or not tensor.name.endswith(".weight") or "ffn_gate_inp" in tensor.name:
        return 32
    if quant == "MXFP4_MOE" and "_exps" not in tensor.name:
        return BITS["Q8_0"]
    bits = max(BITS[quant], BITS["Q6_K"]) if is_output else BITS[quant]
    if (is_output or "_K" in quant) and tensor.shape[0] % K_BLOCK:
        # Rows that K-quants cannot divide take a plain type, about a bit wider.
        return max(bits + 1, BITS["Q4_0"]) if bits < BITS["Q6_K"] else max(bits, BITS["Q8_0"])
    return bits
