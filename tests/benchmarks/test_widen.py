import gguf
import pytest

from benchmarks import widen as widening
from benchmarks.widen import widen
from tests.support.test_tiny_models import logits_of
from tests.support.tiny_models import build


def expert_bytes(path):
    return sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors if "_exps" in tensor.name)


@pytest.mark.parametrize(
    ("family", "quant"), [("granitemoe", "Q4_K_M"), ("qwen3moe", "Q8_0"), ("qwen2moe", "Q5_K_M"), ("olmoe", "Q4_0")]
)
def test_a_wide_model_has_more_bytes_and_the_same_logits(family, quant, tmp_path):
    narrow = build(family, tmp_path / "narrow.gguf", quant)
    wide = widen(narrow, tmp_path / "wide.gguf", 5)
    assert expert_bytes(wide) == 5 * expert_bytes(narrow)
    assert (logits_of(wide) - logits_of(narrow)).std() < 0.03 * logits_of(narrow).std()


def test_what_would_not_cancel_is_refused(tmp_path):
    with pytest.raises(ValueError, match="odd"):
        widen(build("granitemoe", tmp_path / "granite.gguf"), tmp_path / "wide.gguf", 2)
    with pytest.raises(ValueError, match="_exps"):
        widen(build("gpt-oss", tmp_path / "gpt-oss.gguf", "MXFP4_MOE"), tmp_path / "wide.gguf", 3)


def test_an_interruption_leaves_no_file(tmp_path, monkeypatch):
    def interrupt(tensor):
        raise KeyboardInterrupt

    narrow = build("granitemoe", tmp_path / "narrow.gguf")
    monkeypatch.setattr(widening, "_negated", interrupt)
    with pytest.raises(KeyboardInterrupt):
        widen(narrow, tmp_path / "wide.gguf", 3)
    assert list(tmp_path.iterdir()) == [narrow]
