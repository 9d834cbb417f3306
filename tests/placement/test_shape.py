import ctypes
import math
import re
from dataclasses import replace

import gguf
import llama_cpp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeserve.engine import llama
from edgeserve.engine.records import EngineOptions
from edgeserve.errors import UserError
from edgeserve.gguf_header import Tensor, read_header
from edgeserve.placement.costs import footprint
from edgeserve.placement.planner import make_plan
from edgeserve.placement.records import Wishes
from edgeserve.placement.shape.reading import read_shape, shape_of
from experts.kernels import targets
from tests.models.samples import write_gguf
from tests.placement.samples import GB, node
from tests.support.tiny_models import FAMILIES, build

MIB = 2**20


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return read_header(build("mixtral", tmp_path_factory.mktemp("shape") / "model.gguf", "Q8_0"))


@pytest.fixture
def allocated():
    """Gives the bytes of each kind of buffer that llama.cpp has said it made since the last call."""
    lines = []
    keep = llama_cpp.llama_log_callback(lambda _, text, __: lines.append(text.decode(errors="replace")))

    def since_last_call():
        sizes = dict.fromkeys(("KV", "RS", "compute", "output"), 0.0)
        for kind, size in re.findall(r"(KV|RS|compute|output) buffer size = +([\d.]+) MiB", "".join(lines)):
            sizes[kind] += float(size) * MIB
        lines.clear()
        return sizes

    llama_cpp.llama_log_set(keep, ctypes.c_void_p())
    yield since_last_call
    llama_cpp.llama_log_set(llama.model._keep_errors, ctypes.c_void_p())


def with_keys(header, keys):
    return replace(header, metadata={**header.metadata, **{f"llama.{name}": value for name, value in keys.items()}})


@pytest.mark.parametrize("family", FAMILIES)
def test_the_estimates_match_what_llama_cpp_allocates(family, tmp_path, allocated):
    path = build(family, tmp_path / "model.gguf", "Q8_0", context=32768)
    shape = read_shape(path)
    # Grok has no flash attention, which a quantised cache needs.
    for wishes in (Wishes(1500, "f16", 1), Wishes(32768, "f16" if family == "grok" else "q8_0", 8)):
        options = EngineOptions(path, wishes.context, 1, wishes.kv_type, wishes.parallel, own_kernels=False)
        with llama.Model(path) as model, llama.Context(model, options, wishes.parallel):
            real = allocated()
        kv, buffers = (
            estimate(shape, wishes, wishes.context) for estimate in (footprint.kv_bytes, footprint.buffer_bytes)
        )
        assert kv == pytest.approx(real["KV"] + real["RS"], abs=0.02 * MIB)
        assert 1 <= buffers / (real["compute"] + real["output"]) < (3 if family == "grok" else 2)


@pytest.mark.skipif(not targets.chosen(), reason="no kernels for this CPU")
def test_the_estimates_cover_our_kernels_and_the_store(tmp_path, allocated):
    path = build("granitemoe", tmp_path / "model.gguf", expert_width=2048)
    shape = read_shape(path)
    with llama.Model(path) as model, llama.Context(model, EngineOptions(path, 1024, 2), 8) as context:
        context.decode([llama.Run(0, 0, [7] * context.batch_tokens, 1)])
        assert context.batch_tokens == Wishes().batch_tokens
        real, cache = allocated()["compute"] + context.kernels.launcher.scratch_bytes, context.kernels.supply.cache
        assert (shape.least_cache_bytes, shape.whole_cache_bytes) == (cache.least_bytes, cache.reserved_bytes)
    assert real <= footprint.buffer_bytes(shape, Wishes(), 1024) < 1.3 * real


def test_granite(granite):
    shape, tensors = read_shape(granite), gguf.GGUFReader(granite).tensors
    assert shape.expert_bytes == sum(tensor.n_bytes for tensor in tensors if "_exps" in tensor.name)
    # Its embedding is also its output matrix, so every token reads it.
    assert (shape.embedding_bytes, shape.trunk_bytes + shape.expert_bytes) == (0, sum(t.n_bytes for t in tensors))
    assert (shape.layers, shape.experts, shape.experts_used, shape.trained_context) == (24, 32, 8, 131072)
    assert shape.products == pytest.approx(0.38e9, rel=0.01)
    assert make_plan(shape, [node(16 * GB)], Wishes()).context_bytes.ram == 65536 * 49152


def test_a_dense_model_is_all_trunk(tmp_path):
    path = build("llama", tmp_path / "model.gguf", "Q8_0")
    shape, sizes = read_shape(path), {tensor.name: tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors}
    assert (shape.embedding_bytes, shape.trunk_bytes) == (sizes["token_embd.weight"], sum(sizes.values()))
    assert shape.expert_bytes == shape.experts == 0


def test_draft_layers_and_look_up_tables_stay_in_the_file(mixtral):
    whole, drafting = shape_of(mixtral), shape_of(with_keys(mixtral, {"nextn_predict_layers": 1}))
    last_layer = sum(tensor.size_bytes for tensor in mixtral.tensors if tensor.name.startswith("blk.1."))
    assert drafting.table_bytes == whole.table_bytes + last_layer
    assert 2 * drafting.attention[0].kv_values == whole.attention[0].kv_values
    table = Tensor("per_layer_token_embd.weight", (256, GB // 256), GB)
    assert shape_of(replace(mixtral, tensors=(*mixtral.tensors, table))) == replace(whole, table_bytes=GB)


def test_an_unknown_familys_window_is_not_counted_on(mixtral):
    assert shape_of(with_keys(mixtral, {"attention.sliding_window": 16})) == shape_of(mixtral)


def test_a_file_that_describes_no_model_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"no usable llama\.block_count"):
        read_shape(write_gguf(tmp_path / "model.gguf")[0])


@given(data=st.data())
def test_any_metadata_gives_a_plan_or_one_sentence(mixtral, data):
    names = [name.removeprefix("llama.") for name in mixtral.metadata if name.startswith("llama.")]
    names += ["nextn_predict_layers", "attention.sliding_window", "attention.sliding_window_pattern"]
    numbers = st.sampled_from([0, 1, 3, -1, 2**32 - 1, 2**64 - 1, True, 0.5, math.nan])
    values = numbers | st.text(max_size=2) | st.lists(numbers, max_size=3).map(tuple)
    header = with_keys(mixtral, data.draw(st.dictionaries(st.sampled_from(names), values, max_size=3)))
    try:
        plan = make_plan(shape_of(header), [node(8 * GB)], Wishes())
    except UserError as error:
        assert "\n" not in str(error)
    else:
        assert 0 < plan.full.decode.tokens_per_s < math.inf
