"""Sparse attention on real llama.cpp. Keeping KV on disk must change no bit of what it computes."""

import ctypes
import errno
import mmap
import os

import numpy as np
import pytest

from edgeserve.engine import calibration
from edgeserve.kv import vault
from experts.store.blocks import CAN_SPILL, Pager
from experts.store.files import StoreFault
from tests.engine.cores import distance, opened
from tests.engine.test_beams import found, search
from tests.engine.test_speculation import drafting
from tests.support.tiny_models import build

SPARSE = {"sparse": True, "context_tokens": 4096, "parallel": 2}
SPILLING = SPARSE | {"spills_kv": True}
needs_spilling = pytest.mark.skipif(not CAN_SPILL, reason="KV goes to disk only on Linux")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")

    def of(family):
        path = folder / f"{family}.gguf"
        shape = {"layers": 4, "expert_width": 32, "vocabulary_size": 320, "context": 4096}
        return path if path.exists() else build(family, path, "Q8_0", **shape)

    return of


@pytest.fixture(autouse=True)
def choosy(monkeypatch):
    """Random weights attend evenly, so that all of a short text would be read. And the pager has only its least."""
    monkeypatch.setattr("experts.kernels.jobs.DECODE_GAIN", 200)
    monkeypatch.setattr("experts.kernels.jobs.PROMPT_GAIN", 0.16)
    resize = Pager.resize
    monkeypatch.setattr(Pager, "resize", lambda pager, _: resize(pager, pager.least_bytes))


def story(bench):
    """Two streams, and then a turn that comes back from pages into a new context."""
    first, second = bench.turn(1, 3100), bench.turn(2, 500)
    requests = [bench.send(first, 20), bench.send(second, 30)]
    bench.work()
    bench.core._renew()
    requests.append(bench.ask([*first, *bench.turn(3, 300)], 5))
    assert bench.cached(requests[-1]) >= 2048
    return np.concatenate([bench.logits[request] for request in requests])


def resident_share(pager):
    pages = []
    for layer in pager.layers:
        for rows in layer.rows:
            size = len(layer.used) * len(rows.block(0))
            pages.append(np.empty(size // mmap.PAGESIZE, np.uint8))
            arguments = rows.address & -mmap.PAGESIZE, size, pages[-1].ctypes.data
            assert ctypes.CDLL(None).mincore(*map(ctypes.c_size_t, arguments)) == 0
    return (np.concatenate(pages) & 1).mean()


@needs_spilling
@pytest.mark.parametrize(
    ("family", "kv_type", "layers"), [("granitemoe", "f16", 4), ("granitemoe", "q8_0", 4), ("gpt-oss", "f16", 2)]
)
def test_kv_on_disk_gives_the_same_logits_from_less_memory(model, family, kv_type, layers):
    with opened(model(family), kv_type=kv_type, **SPARSE) as bench:
        assert bench.core.facts.sparse_layers == layers
        expected = story(bench)
    vault.clear()
    with opened(model(family), kv_type=kv_type, **SPILLING) as bench:
        assert np.array_equal(story(bench), expected)
        pager = bench.core.context.kernels.pager
        assert pager.read_bytes and bench.core.activity().pages.spilled_bytes
        assert resident_share(pager) < 1 / layers + 0.2


def test_it_is_exact_on_a_short_text_and_near_on_a_long_one_and_keeps_its_pages_apart(model):
    logits = []
    for options in (SPARSE, SPARSE | {"sparse": False}):
        with opened(model("granitemoe"), **options) as bench:
            requests = [bench.ask(bench.turn(length, length), 2) for length in (1900, 3500)]
            assert max(map(bench.cached, requests)) <= 1
            logits.append([bench.logits[request] for request in requests])
    (short, long), (exact_short, exact_long) = logits
    assert np.array_equal(short, exact_short)
    assert 0 < distance(long, exact_long) < 0.2


@needs_spilling
def test_beams_and_the_codec_work_with_it(model, monkeypatch):
    monkeypatch.setattr(calibration, "MOST_WRITTEN_TOKENS", 600)
    beams = []
    for options in (SPARSE, SPILLING):
        with opened(model("granitemoe"), kv_codec=True, cache_bytes=0, **options) as bench:
            request = search(bench, bench.turn(1, 2600), 6, 2)
            bench.work()
            beams.append(found(bench, request))
    assert beams[0] == beams[1] and len(beams[0]) == 2


def test_drafts_change_no_token(model):
    with opened(model("granitemoe"), cache_bytes=0, **SPARSE) as bench:
        request = bench.ask(prompt := bench.turn(1, 2600), 70)
    with drafting(model("granitemoe"), [prompt + bench.answer(request)], cache_bytes=0, **SPARSE) as drafted:
        assert np.array_equal(drafted.logits[drafted.ask(prompt, 70)], bench.logits[request])
        assert drafted.core.speculator.report().accepted


@needs_spilling
def test_the_disk_holds_no_plain_kv_and_no_file_with_a_name(model):
    with opened(model("granitemoe"), cache_bytes=0, **SPILLING) as bench:
        bench.ask(bench.turn(1, 1500))
        pager = bench.core.context.kernels.pager
        on_disk, layer = os.pread(pager._spill._file.fileno(), 10**8, 0), pager.layers[0]
        assert layer.spilled[3] and not list(vault.folder().iterdir())
        pager.bring(layer, np.array([3]))
        assert all(any(row := bytes(rows.block(3)[:64])) and row not in on_disk for rows in layer.rows)


@needs_spilling
def test_a_full_disk_is_named(model, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with opened(model("granitemoe"), cache_bytes=0, **SPILLING) as bench, monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", refuse)
        with pytest.raises(StoreFault, match=r"No space left on device.*make room"):
            bench.ask(bench.turn(1, 1500))
