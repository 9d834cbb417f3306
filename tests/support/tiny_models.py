"""Small seeded random GGUF models, which together have each form of expert block that llama.cpp builds."""

import hashlib
import math
import os
import shutil
import string
import tempfile
import zlib
from contextlib import closing
from dataclasses import replace
from importlib.metadata import version
from itertools import count, islice, product
from pathlib import Path

import gguf
import numpy as np
from platformdirs import user_cache_path

from tests.support.tiny_families import FAMILIES

__all__ = ["FAMILIES", "build"]

CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Attention and routing that have clear favourites, and experts that weigh as much as the rest.
GAINS = {"attn_q.weight": 1.5, "ffn_gate_inp.weight": 2, "down_exps.weight": 2}
# Quantising takes a second or more, so models are kept between runs, for as long as what makes them stays the same.
_MOST_KEPT_BYTES = 10**8
_KEPT = user_cache_path("edgeserve") / "tests/tiny"
_SOURCES = [Path(__file__).with_name(name).read_bytes() for name in ("tiny_models.py", "tiny_families.py")]


def build(family, path, quant="Q4_K_M", *, seed=0, **shape):
    """Writes the model and returns its path. Keywords are fields of Shape; the makers of gpt-oss use MXFP4_MOE."""
    shape = replace(FAMILIES[family].shape, **shape)
    # Tests add families of their own, so the name is not enough.
    layout = FAMILIES[family].keys(shape), tensor_sizes(FAMILIES[family], shape)
    recipe = family, layout, quant, seed, shape, _SOURCES, version("llama-cpp-python")
    kept = _KEPT / hashlib.sha256(repr(recipe).encode()).hexdigest()[:32]
    if kept.exists():
        return Path(shutil.copy(kept, path))
    path = _write(FAMILIES[family], Path(path), quant, seed, shape)
    if path.stat().st_size <= _MOST_KEPT_BYTES:
        _KEPT.mkdir(parents=True, exist_ok=True)
        Path(shutil.copy(path, kept.with_suffix(f".{os.getpid()}"))).replace(kept)
    return path


def _write(family, path, quant, seed, shape):
    # Late: the GPU check lays its models out with this module while llama.cpp is still being compiled.
    from edgeserve.engine.llama import quantise

    tensors = tensor_sizes(family, shape)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        with closing(gguf.GGUFWriter(Path(scratch, "f16.gguf"), family.architecture)) as writer:
            add_metadata(writer, family, shape)
            for name, sizes in tensors.items():
                dtype = _dtype(name, sizes)
                writer.add_tensor_info(name, sizes, dtype, math.prod(sizes) * dtype.itemsize)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, sizes in tensors.items():
                values = _random(name, sizes, seed)
                values *= math.prod(gain for end, gain in (GAINS | family.gains).items() if name.endswith(end))
                writer.write_tensor_data(values.astype(_dtype(name, sizes)))
        quantise(writer.path, path, quant)
    return path


def tensor_sizes(family, shape):
    """In NumPy's order: row length last."""
    table = (shape.width, shape.vocabulary_size)
    tensors = {"token_embd": table, "output": table, "output_norm": (shape.width,), **family.global_tensors(shape)}
    for layer in range(shape.layers):
        tensors |= {f"blk.{layer}.{name}": sizes for name, sizes in family.layer(shape, layer).items()}
    return {_full_name(name): sizes[::-1] for name, sizes in tensors.items()}


def add_metadata(writer, family, shape):
    shared = {"expert_shared_feed_forward_length": shape.expert_width}
    keys = _shape_keys(shape) | (shared if any("shexp" in name for name in tensor_sizes(family, shape)) else {})
    for key, value in (keys | family.keys(shape)).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{family.architecture}.{key}", value, kind)
    _write_vocabulary(writer, shape.vocabulary_size)


def _full_name(name):
    return name.removesuffix(".") if name.endswith((".", ".bias", ".scale")) else f"{name}.weight"


def _dtype(name, sizes):
    exact = len(sizes) == 1 or not name.endswith(".weight") or any(s in name for s in ("gate_inp", "norm", "conv1d"))
    return np.dtype(np.float32 if exact else np.float16)


def _random(name, sizes, seed):
    """Sized so that each block adds about as much to the residual stream as the embedding does."""
    values = np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(sizes, np.float32)
    if "norm" in name or name.endswith((".scale", "rope_freqs.weight")):
        return 1 + 0.1 * values
    if name.endswith("ssm_a"):
        return -0.2 * np.exp(values)
    if name.endswith(".bias"):
        return 0.2 * values
    if name.endswith(("token_embd.weight", "attn_sinks.weight")):
        return values
    values *= (2 if name == "output.weight" else 1) / math.sqrt(sizes[-1])
    return values


def _shape_keys(shape):
    return {
        "block_count": shape.layers,
        "context_length": shape.context,
        "embedding_length": shape.width,
        "feed_forward_length": shape.expert_width,
        "expert_feed_forward_length": shape.expert_width,
        "expert_count": shape.experts,
        "expert_used_count": shape.experts_used,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }


def _write_vocabulary(writer, size):
    """Every byte, so that any text can be tokenised, and then ever longer runs of letters."""
    spelling = gguf.vocab.bytes_to_unicode()
    letters = spelling[ord(" ")] + string.ascii_lowercase
    runs = ("".join(run) for length in count(2) for run in product(letters, repeat=length))
    merged = list(islice(runs, size - 256 - len(CONTROL_TOKENS)))
    tokens = [*(spelling[byte] for byte in range(256)), *merged, *CONTROL_TOKENS]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if t in CONTROL_TOKENS else gguf.TokenType.NORMAL for t in tokens])
    writer.add_token_merges([f"{run[:-1]} {run[-1]}" for run in merged])
    writer.add_bos_token_id(tokens.index("<|endoftext|>"))
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.add_add_bos_token(False)
    writer.add_chat_template(TEMPLATE)
