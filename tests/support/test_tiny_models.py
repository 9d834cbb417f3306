"""A comparison of kernels on these models means something only if experts and attention move their logits."""

import numpy as np
import pytest
from gguf import GGUFReader

from edgeserve.engine.llama import Context, Model
from edgeserve.engine.records import EngineOptions
from tests.support import tiny_models
from tests.support.tiny_models import FAMILIES, build

TEXT = "The quick brown fox jumps over the lazy dog: ñ鹤🦉"


def logits_of(path):
    with Model(path) as model, Context(model, EngineOptions(path, 256, 1, own_kernels=False)) as context:
        tokens = model.tokenise([TEXT])
        assert b"".join(map(model.piece, tokens)).decode() == TEXT
        return context.logits(tokens)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_loads_and_depends_on_its_experts_and_attention(family, tmp_path):
    path = build(family, tmp_path / "model.gguf", "MXFP4_MOE" if family == "gpt-oss" else "Q8_0")
    whole, logits = path.read_bytes(), logits_of(path)
    assert np.isfinite(logits).all()
    tensors = [(tensor.name, tensor.data_offset, tensor.n_bytes) for tensor in GGUFReader(path).tensors]
    for ending in ("ffn_down.weight" if family == "llama" else "ffn_down_exps.weight", "attn_output.weight"):
        silenced = bytearray(whole)
        for name, start, size in tensors:
            if name.endswith(ending):
                silenced[start : start + size] = bytes(size)
        path.write_bytes(silenced)
        assert (logits_of(path) - logits).std() > 0.15 * logits.std(), ending


def test_shapes_can_be_chosen_and_the_seed_decides_the_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(tiny_models, "_MOST_KEPT_BYTES", 0)
    shape = {"layers": 1, "width": 512, "head_size": 128, "experts": 9, "expert_width": 256, "vocabulary_size": 2000}
    paths = [build("qwen3moe", tmp_path / f"{i}.gguf", "Q8_0", seed=i // 2, **shape) for i in range(3)]
    assert paths[0].read_bytes() == paths[1].read_bytes() != paths[2].read_bytes()
    assert logits_of(paths[0]).shape[1] == 2000
