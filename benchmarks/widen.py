"""Makes a large model that routes and answers like a small one.

Each expert gets an odd number of copies of its hidden units, with alternating signs in the down projection. All but one
cancel, to rounding, yet an engine has to read and multiply every byte.
"""

import os
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np

_Type = gguf.GGMLQuantizationType
# Where the f16 factors lie in a block. With their signs turned, so are those of all its weights.
_FACTOR_OFFSETS = {_Type.Q4_0: [0], _Type.Q8_0: [0], _Type.Q4_K: [0, 2], _Type.Q5_K: [0, 2], _Type.Q6_K: [208]}
_HIDDEN_AXES = {"ffn_gate_exps.weight": 1, "ffn_up_exps.weight": 1, "ffn_down_exps.weight": 2}


def widen(source: Path, target: Path, factor: int) -> Path:
    """Writes `target`, whole or not at all, and returns it. One tensor at a time is in memory."""
    if factor < 1 or factor % 2 == 0:
        raise ValueError(f"Copies cancel in pairs, so the factor must be odd and positive, not {factor}.")
    reader, partial = gguf.GGUFReader(source), target.with_name(f"{target.name}.{os.getpid()}.part")
    if unfit := [tensor.name for tensor in reader.tensors if _is_in_the_way(tensor)]:
        raise ValueError(f"{source.name} cannot be widened because of {unfit[0]}: use a model like Granite, in Q4_K_M.")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        _write(reader, partial, factor)
        return partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _hidden_axis(tensor: gguf.ReaderTensor) -> int | None:
    return _HIDDEN_AXES.get(tensor.name.split(".", 2)[-1])


def _is_in_the_way(tensor: gguf.ReaderTensor) -> bool:
    if _hidden_axis(tensor) is not None:
        return tensor.tensor_type not in _FACTOR_OFFSETS
    # A dense block may take its width from the same key as the experts.
    return "_exps" in tensor.name or tensor.name.endswith(".ffn_down.weight")


def _write(reader: gguf.GGUFReader, path: Path, factor: int) -> None:
    family = reader.fields["general.architecture"].contents()
    widths = (f"{family}.feed_forward_length", f"{family}.expert_feed_forward_length")
    with closing(gguf.GGUFWriter(path, family)) as writer:
        for key, field in reader.fields.items():
            if key != "general.architecture" and not key.startswith("GGUF."):
                writer.add_key_value(
                    key, field.contents() * factor if key in widths else field.contents(), *field.types
                )
        for tensor in reader.tensors:
            sizes = [size * factor if i == _hidden_axis(tensor) else size for i, size in enumerate(tensor.data.shape)]
            size_bytes = int(np.prod(sizes)) * tensor.data.itemsize
            writer.add_tensor_info(tensor.name, sizes, tensor.data.dtype, size_bytes, tensor.tensor_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in reader.tensors:
            writer.write_tensor_data(_copies(tensor, factor))
    # Pages that still wait for the disk cannot be dropped from the page cache, and would slow down a benchmark's reads.
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _copies(tensor: gguf.ReaderTensor, factor: int) -> np.ndarray:
    axis = _hidden_axis(tensor)
    if axis is None:
        return tensor.data
    other = _negated(tensor) if "ffn_down" in tensor.name else tensor.data
    return np.concatenate([tensor.data, *[other, tensor.data] * (factor // 2)], axis)


def _negated(tensor: gguf.ReaderTensor) -> np.ndarray:
    _, block_bytes = gguf.GGML_QUANT_SIZES[tensor.tensor_type]
    blocks = np.array(tensor.data).reshape(-1, block_bytes)
    for offset in _FACTOR_OFFSETS[tensor.tensor_type]:
        blocks[:, offset + 1] ^= 0x80
    return blocks.reshape(tensor.data.shape)
