"""Headers without downloads."""

import json
import re

import pytest

from edgeserve.engine.llama import QUANTISATIONS, quantise
from edgeserve.errors import UserError
from edgeserve.gguf_header import read_header
from edgeserve.models import store
from edgeserve.models.convert import estimate
from edgeserve.models.gguf_files import check_whole
from edgeserve.models.library import obtain
from edgeserve.models.outline import outline
from edgeserve.placement.shape.reading import shape_of
from tests.models.samples import contents
from tests.support.tiny_checkpoints import make_checkpoint
from tests.support.tiny_models import build

FILE = "m-Q4_K_M.gguf"


def long_header(writer):
    writer.add_token_merges([f"merge {number:020}" for number in range(20_000)])
    writer.add_head_count_kv([0, 2])


@pytest.mark.parametrize("fault", [None, "whole"])
def test_only_the_headers_of_a_repository_are_read(hub, fault):
    files = hub.publish("org/repo", FILE, shards=3, rows=8192, describe=long_header)
    hub.faults = [fault] * 20
    seen = outline("org/repo")
    ends = [int(re.fullmatch(r"bytes=\d+-(\d+)", wanted)[1]) for _, wanted in hub.transfers]
    assert len(ends) > len(files) and max(ends) < min(map(len, files.values())) / 2
    assert (seen.name, seen.path, contents(store.root())) == ("org/repo:Q4_K_M", None, {})
    assert (len(seen.header.tensors), seen.header.metadata["llama.attention.head_count_kv"]) == (3, (0, 2))
    hub.faults = []
    assert seen.header == check_whole(obtain("org/repo").path).header


def test_a_model_that_is_here_needs_no_hub(hub):
    hub.publish("org/repo", FILE)
    path = obtain("org/repo").path
    hub.repositories.clear()
    assert outline("org/repo").path == path
    assert not any(build.offered for build in outline("org/repo").builds())


@pytest.mark.parametrize(
    ("damage", "fault", "message"),
    [
        (lambda data: data[:60], None, "cut off or damaged"),
        (lambda data: data[:-1], None, "cut off or damaged"),
        (lambda data: b"", None, "cut off or damaged"),
        (lambda data: b"<html>" + data, None, "is not a GGUF file"),
        (bytes, "drop", "Cannot reach"),
        (bytes, 503, "HTTP status 503"),
    ],
)
def test_a_fault_is_explained(hub, damage, fault, message):
    files = hub.publish("org/repo", FILE)
    files[FILE], hub.faults = damage(files[FILE]), [fault]
    with pytest.raises(UserError, match=message):
        outline("org/repo")


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe"])
def test_a_checkpoints_config_foretells_its_conversion(hub, tmp_path, family):
    make_checkpoint(family, tmp_path / "checkpoint")
    files = hub.repositories["org/repo"] = contents(tmp_path / "checkpoint")
    seen = outline("org/repo:q8_0")
    assert (seen.name, seen.estimated, hub.transfers) == ("org/repo:Q8_0", True, [("config.json", None)])
    assert seen.header == estimate.checkpoint_header(json.loads(files["config.json"]), "Q8_0")
    real = read_header(obtain("org/repo:q8_0").path)
    assert sorted(seen.header.tensors) == sorted(real.tensors)
    assert shape_of(seen.header) == shape_of(real)


@pytest.mark.parametrize("width", [256, 96])
def test_the_size_of_each_quantisation_is_foretold(tmp_path, width):
    exact = build("qwen3moe", tmp_path / "exact.gguf", "F16", layers=4, experts=5, width=width, expert_width=width)
    assert set(estimate.BITS) == set(QUANTISATIONS)
    for quant in ("Q2_K", "Q3_K_M", "Q4_0", "Q4_K_M", "MXFP4_MOE", "Q5_K_M", "Q6_K", "BF16"):
        quantise(exact, tmp_path / "small.gguf", quant)
        real = sum(tensor.size_bytes for tensor in read_header(tmp_path / "small.gguf").tensors)
        assert estimate.quantised(read_header(exact), quant).whole_bytes == pytest.approx(real, rel=0.08), quant
