"""Lossy pages, on real llama.cpp. Random weights spread their KV evenly, so these models get more bits."""

import json
import shutil

import numpy as np
import pytest

from edgeserve.cli.verify import verify
from edgeserve.engine import calibration
from edgeserve.engine.llama import Run, sequences
from edgeserve.engine.records import PromptCost
from edgeserve.engine.residency import borrowing
from edgeserve.errors import UserError
from edgeserve.kv import vault
from edgeserve.kv.codec import packing
from edgeserve.kv.codec.tensors import tensors_in
from edgeserve.kv.pages import Page
from edgeserve.kv.peers import client
from edgeserve.kv.shelf import Shelf
from edgeserve.models.verify import lossy
from tests.engine.cores import distance, opened
from tests.pool.pages.lenders import lending
from tests.support.tiny_models import build

BITS, LOSS = 5, 0.15
SMALL = {"experts_used": 2, "expert_width": 256}
PLAIN = {"own_kernels": False, "prompt_cost": PromptCost(1.0)}


@pytest.fixture(autouse=True)
def short_calibration(monkeypatch):
    monkeypatch.setattr(calibration, "MOST_WRITTEN_TOKENS", 600)
    monkeypatch.setattr(calibration, "PASSAGE_TOKENS", 768)
    monkeypatch.setattr(calibration, "BITS_PER_VALUE", BITS)


@pytest.fixture
def model(tmp_path):
    return build("granitemoe", tmp_path / "model.gguf", **SMALL)


def prompt_of(bench):
    return bench.turn(0, 300) + bench.turn(1, 200) + bench.turn(2, 5)


def stored_bytes():
    return sum(file.size for file in vault.stored_files())


@pytest.mark.parametrize(
    ("family", "kv_type"),
    [("granitemoe", "q8_0"), ("gpt-oss", "f16"), ("granitehybrid", "f16")],
)
def test_lossy_pages_are_small_and_close_and_never_mix_with_exact_ones(family, kv_type, tmp_path, monkeypatch):
    path, options = build(family, tmp_path / "model.gguf", **SMALL), PLAIN | {"kv_type": kv_type}
    with opened(path, kv_codec=True, **options) as bench:
        bench.ask(prompt := prompt_of(bench))
    packed, following = stored_bytes(), prompt[:500] + bench.turn(3, 9)
    with opened(path, **options) as bench:
        assert bench.cached(bench.ask(prompt)) == 0 and not bench.core.facts.kv_codec
        exact = bench.logits[bench.ask(following)]
        bench.core.residents.evict_all(save=True)
        bench.ask(only_exact := bench.turn(4, 300))
    assert packed < (stored_bytes() - packed) / (3 if kv_type == "f16" else 2)
    monkeypatch.delattr(calibration, "_Calibration")
    with opened(path, kv_codec=True, **options) as bench:
        assert bench.cached(request := bench.ask(following)) == 500 and bench.core.facts.kv_codec
        assert 0 < distance(bench.logits[request], exact) < LOSS
        assert bench.cached(bench.ask(only_exact)) <= 1
    assert all(path.read_bytes().startswith(b"EKV") for path in vault.folder().iterdir())


def test_a_page_comes_back_within_its_rounding_or_not_at_all(model):
    with opened(model, kv_codec=True, **PLAIN) as bench:
        context, coder = bench.core.context, bench.core.coder
        context.decode([Run(0, 0, bench.turn(0, 100), 0)])
        state = context.sequences.get_page(0, Page(0, 100, b""), bool)
    coder._threads = 2
    packed = coder.pack_page(state.copy())
    once = coder.unpack(packed)
    twice = coder.unpack(coder.pack_page(once.copy()))
    for rope, before, *afters in zip(coder._own.ropes, *map(tensors_in, (state, once, twice)), strict=True):
        assert bool(rope.frequencies.size) == before.has_keys
        assert np.array_equal(before.data[0], afters[0].data[0])
        first, second = (np.linalg.norm(before.read() - after.read()) for after in afters)
        assert 0 < first < 0.1 * np.linalg.norm(before.read()) and second < 1.05 * first
    for place in np.linspace(0, len(packed) - 1, 30, dtype=int):
        (damaged := packed.copy())[place] ^= 1
        assert coder.unpack(damaged) is None and coder.unpack(packed[:place]) is None
    assert coder.unpack(state) is None
    assert coder.unpack(packing.pack_page(state.copy(), coder._own, b"another codebook")) is None
    tensors_in(state)[1].data[5] = 255
    for pack in (coder.pack_page, coder.pack_checkpoint):
        assert np.array_equal(coder.unpack(pack(state.copy())), state)


def test_a_damaged_codebook_is_made_anew_and_its_pages_are_a_miss(model, monkeypatch):
    with opened(model, kv_codec=True, **PLAIN) as bench:
        cold = bench.logits[bench.ask(prompt := prompt_of(bench))]
    own, path = bench.core.coder._own, Shelf().path(bench.core.coder._digest)
    path.write_bytes(path.read_bytes()[:-4] + b"????")
    monkeypatch.setattr(calibration, "BITS_PER_VALUE", BITS + 1)
    with opened(model, kv_codec=True, **PLAIN) as bench:
        assert bench.core.coder._own.step < own.step
        assert bench.cached(request := bench.ask(prompt)) == 0
        assert distance(bench.logits[request], cold) < 0.03


def test_pages_outlast_a_lack_of_memory_to_unpack_them(model, monkeypatch):
    with opened(model, kv_codec=True, **PLAIN) as bench:
        bench.ask(prompt := prompt_of(bench))
    with opened(model, kv_codec=True, **PLAIN) as bench:
        with monkeypatch.context() as patch:
            # Enough to read every page, but less than a whole one takes once it is unpacked.
            most = stored_bytes()
            patch.setattr(bench.core.context.footprint, "set_aside", lambda size: size <= most)
            assert bench.cached(bench.ask(prompt)) < 256
        bench.core.residents.evict_all(save=False)
        assert bench.cached(bench.ask(prompt)) >= 500


def test_what_cannot_be_calibrated(model, monkeypatch):
    with pytest.raises(UserError, match="raise --context"), opened(model, kv_codec=True, context_tokens=512, **PLAIN):
        pass
    monkeypatch.setattr(sequences, "_SAVED_WHOLE", {"granitemoe"})
    with opened(model, kv_codec=True, **PLAIN) as bench:
        assert not bench.core.facts.kv_codec


def test_a_peers_pages_bring_their_codebook_and_stay_as_they_came(model, tmp_path, monkeypatch):
    monkeypatch.setattr(borrowing, "_MOST_SECONDS_TO_WAIT", 30)
    monkeypatch.setattr(client, "SECONDS_OF_SILENCE", 30)
    copy = shutil.copyfile(model, tmp_path / "copy.gguf")
    monkeypatch.setenv("EDGESERVE_HOME", str(tmp_path / "asker"))
    with opened(copy, kv_codec=True, **PLAIN) as asker, opened(copy, cache_bytes=0, **PLAIN) as exact:
        monkeypatch.setenv("EDGESERVE_HOME", str(tmp_path / "holder"))
        # So that the two codebooks differ, as they do on different CPUs.
        monkeypatch.setattr(calibration, "RANDOM_TOKENS", 400)
        with opened(model, kv_codec=True, **PLAIN) as holder, lending(tmp_path) as lender:
            holder.ask(prompt := prompt_of(holder))
            lender.offer(holder)
            assert exact.cached(lender.ask(exact, prompt)) == 0

            with monkeypatch.context() as patch:
                patch.setattr(lender.holder._shelf, "read", lambda _: asker.core.coder._own.to_bytes())
                assert asker.cached(lender.ask(asker, prompt)) == 0
            asker.core.clear_pages()

            assert asker.cached(fetched := lender.ask(asker, prompt)) == 500
            assert 0 < distance(asker.logits[fetched], holder.logits[1]) < LOSS
            assert len(list(tmp_path.glob("asker/codebooks/*.codebook"))) == 2
            asker.core.residents.evict_all(save=True)
            following = prompt[:500] + holder.turn(3, 9)
            holder.core.residents.evict_all(save=True)
            assert distance(asker.logits[asker.ask(following)], holder.logits[holder.ask(following)]) < 1e-3


def test_verify_measures_the_codec(model, monkeypatch, capsys):
    monkeypatch.setattr(lossy.isolated, "call", lambda function, *arguments: function(*arguments))
    monkeypatch.setenv("EDGESERVE_THREADS", "1")
    verify(str(model), tokens="64", as_json=True, lossy=True, context="768", only="codec")
    cost = json.loads(capsys.readouterr().out)["options"]["--kv-codec on"]
    assert 2.5 < cost["times_smaller"] < 4 and 0 < cost["mean_kl"] < 0.1
    assert not list(vault.stored_files())
