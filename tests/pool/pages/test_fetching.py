"""One engine takes another's pages, on real llama.cpp and over the pool's port."""

import asyncio
import itertools
import shutil
import threading
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from edgeserve.engine.llama import sequences
from edgeserve.engine.records import PromptCost
from edgeserve.engine.residency import borrowing
from edgeserve.kv import vault
from edgeserve.kv.pages import NAME_BYTES
from edgeserve.kv.peers import client
from edgeserve.kv.peers.protocol import FETCH, FIND, Credentials
from edgeserve.kv.routes import Layout
from edgeserve.kv.state import has_cells_of
from edgeserve.pool.trust.identity import new_identity
from tests.engine.cores import distance, opened
from tests.pool.pages.lenders import lending
from tests.support.tiny_models import FAMILIES, build

ROUNDING = 0.03
# Qwen3.5 stands in for the families that can be saved only whole.
KINDS = ["granitemoe", "gpt-oss", "granitehybrid", "qwen35moe"]
PAGES_END = 1100


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {family: build(family, folder / f"{family}.gguf", "Q8_0", context=2048) for family in KINDS}


@pytest.fixture(scope="module")
def lender(tmp_path_factory):
    with lending(tmp_path_factory.mktemp("pools")) as lender:
        yield lender


@pytest.fixture
def nodes(models, lender, tmp_path, monkeypatch):
    """A holder that has answered a prompt, and an asker with its own home and its own copy of the file."""
    monkeypatch.setattr(sequences, "_SAVED_WHOLE", {"qwen35moe"})
    # A busy test machine is no slow peer.
    monkeypatch.setattr(borrowing, "_MOST_SECONDS_TO_WAIT", 30)
    monkeypatch.setattr(client, "SECONDS_OF_SILENCE", 30)

    @contextmanager
    def both(family="granitemoe", held_in="ssd", **options):
        monkeypatch.setenv("EDGESERVE_HOME", str(tmp_path / "asker"))
        copy = tmp_path / "copy.gguf"
        shutil.copyfile(models[family], copy)
        with opened(copy, own_kernels=False, prompt_cost=PromptCost(1.0), **options) as asker:
            monkeypatch.setenv("EDGESERVE_HOME", str(tmp_path / "holder"))
            with opened(models[family], own_kernels=False, cache_bytes=10**9 * (held_in == "ssd")) as holder:
                prompt = holder.turn(0, 600) + holder.turn(1, PAGES_END - 600) + holder.turn(2, 5)
                holder.ask(prompt)
                if held_in != "engine":
                    holder.rest()
                    holder.core.residents.evict_all(save=True)
                lender.offer(holder, disk=held_in == "ssd", engine=held_in != "ssd")
                yield holder, asker, prompt
                assert not asker.core.tiers._reserved_bytes

    return both


def is_right(holder, asker, request):
    return distance(asker.logits[request], holder.logits[1]) < ROUNDING


@pytest.mark.parametrize(("family", "held_in"), [*itertools.product(KINDS, ["ssd", "engine"]), ("granitemoe", "ram")])
def test_a_peers_pages_give_the_logits_of_its_own_cache(nodes, lender, family, held_in):
    with nodes(family, held_in) as (holder, asker, prompt):
        following = prompt[:PAGES_END] + holder.turn(3, 9)
        fetched = lender.ask(asker, following, 4)
        holder.core.residents.evict_all(save=True)
        own = holder.ask(following, 4)
        assert asker.cached(fetched) == PAGES_END and asker.computed == 9 + 3
        assert asker.answer(fetched) == holder.answer(own)
        assert distance(asker.logits[fetched], holder.logits[own]) < ROUNDING / 10
        assert not holder.core.tiers._reserved_bytes
        # They are its own now.
        lender.parts = 0
        asker.core.residents.evict_all(save=True)
        assert asker.cached(lender.ask(asker, following)) >= PAGES_END and not lender.parts


def test_other_owners_formats_and_models_get_nothing(nodes, lender, monkeypatch):
    with nodes(held_in="engine") as (_, asker, prompt):
        assert asker.cached(lender.ask(asker, prompt, owner=b"another")) == 0 and lender.hints
        asker.core.clear_pages()
        with monkeypatch.context() as patch:
            patch.setattr(lender, "sources", replace(lender.sources, model_digest="6" * 64))
            assert asker.cached(lender.ask(asker, prompt)) == 0
    with nodes(kv_type="q8_0") as (_, asker, prompt):
        assert asker.cached(lender.ask(asker, prompt)) == 0 and not lender.parts


def test_a_question_cannot_be_used_to_fetch_and_bad_ones_are_refused(nodes, lender):
    with nodes(held_in="engine") as (_, asker, prompt):
        assert asker.cached(lender.ask(asker, prompt)) == PAGES_END
        line = client.Line(lender.sources, lender.sources.peers[0], asker.core.residents.borrowing._kv_format)
        with line.post(FETCH, pages=[(hint.hex(), False) for hint in lender.hints]) as response:
            assert response.read() == bytes(8 * len(lender.hints))
        for hints in (["../cache.key"], [7], None):
            with pytest.raises(ConnectionRefusedError), line.post(FIND, hints=hints):
                pass
        stranger = new_identity()
        outside = replace(lender.sources, credentials=Credentials(stranger.key_as_pem(), stranger.certificate))
        assert line.sizes([bytes(20)]) and not replace(line, sources=outside).sizes([bytes(20)])


def test_a_page_that_is_damaged_on_the_holders_disk_is_computed(nodes, lender):
    with nodes() as (holder, asker, prompt):
        largest = max(vault.folder().glob("*.page"), key=lambda path: path.stat().st_size)
        data = bytearray(largest.read_bytes())
        data[-100] ^= 1
        largest.write_bytes(data)
        request = lender.ask(asker, prompt)
        assert asker.cached(request) == PAGES_END - 256 and is_right(holder, asker, request) and not largest.exists()


def test_a_page_with_wrong_positions_never_reaches_the_engine(nodes, lender):
    def shift(part):
        return part[:16] + b"\xff" * 4 + part[20:] if lender.parts == 2 else part

    with nodes() as (holder, asker, prompt):
        lender.tamper = shift
        request = lender.ask(asker, prompt)
        assert asker.cached(request) == PAGES_END - 256 and is_right(holder, asker, request)


@pytest.mark.parametrize(("family", "kept"), [("granitemoe", 256), ("granitehybrid", 0)])
@pytest.mark.parametrize("fault", ["cut", "frozen", "forgotten"])
def test_after_a_peer_is_lost_the_rest_is_computed_and_streams_never_wait(
    nodes, lender, monkeypatch, family, kept, fault
):
    thaw, seals = threading.Event(), []

    def freeze(part):
        # Once the first page's seal has gone out.
        if seals:
            thaw.wait()
        seals.extend([part] * (len(part) == NAME_BYTES))
        return part

    with nodes(family) as (holder, asker, prompt):
        lender.tamper = freeze
        if fault == "frozen":
            monkeypatch.setattr(client, "SECONDS_OF_SILENCE", 0.7)
        request = lender.send(asker, prompt)
        while fault != "frozen" and not (asker.core.batcher.idle or asker.core.context.sequences.cells.used):
            asker.core.step()
        if fault != "frozen":
            stream = asker.send(asker.turn(5, 4), 20)
            while asker.core.batcher.counts() != (1, 0):
                asker.core.step()
            assert len(asker.answer(stream)) == 20 and not asker.logits[request]
        if fault == "cut":
            lender.holding._connections.end(sparing="news")
        elif fault == "forgotten":
            asker.core.residents.borrowing.keep_only([])
        asker.work()
        thaw.set()
        assert asker.cached(request) in {kept, 0 if fault == "frozen" else kept} and is_right(holder, asker, request)


def test_a_silent_peer_is_not_waited_for_and_a_cheap_prompt_asks_nobody(nodes, lender, monkeypatch):
    with nodes(held_in="engine") as (holder, asker, prompt):
        asker.core.batcher._pace._lasting_correction = 1e-4
        assert asker.cached(lender.ask(asker, prompt)) == 0 and not lender.hints
        asker.core.clear_pages()
        asker.core.batcher._pace._lasting_correction, thaw = 1e-3, asyncio.Event()

        async def freeze(_):
            await thaw.wait()

        monkeypatch.setattr(lender.holder, "_locate", freeze)
        request = lender.ask(asker, prompt)
        assert asker.cached(request) == 0 and is_right(holder, asker, request)
        lender.loop.call_soon_threadsafe(thaw.set)


def test_nothing_is_fetched_without_the_memory_for_it(nodes, lender, monkeypatch):
    with nodes() as (holder, asker, prompt):
        monkeypatch.setattr(asker.core.context.footprint, "_most_page_bytes", lambda: 0)
        request = lender.ask(asker, prompt)
        assert asker.cached(request) == 0 and not lender.parts and is_right(holder, asker, request)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_check_of_a_page_knows_every_family(family, tmp_path):
    with opened(build(family, tmp_path / "model.gguf", "Q8_0"), own_kernels=False, cache_bytes=0) as bench:
        bench.ask(bench.turn(0, 30) + bench.turn(1, 30) + bench.turn(2, 2))
        residents = bench.core.residents
        pages = [page for _, page in residents._whole_pages()]
        assert len(pages) == (0 if residents.layout is Layout.SNAPSHOTS else 2)
        for page, other in zip(pages, reversed(pages), strict=True):
            data = residents.copy_page(page.name)
            assert has_cells_of(page, data) and not has_cells_of(other, data)
            assert not has_cells_of(page, data[:100]) and not has_cells_of(page, np.ones_like(data))
