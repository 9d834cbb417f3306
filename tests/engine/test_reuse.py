"""What requests take from sequences in the engine and from stored pages, on real llama.cpp."""

import errno
import os
import shutil

import numpy as np
import pytest

from edgeserve.cli.bench.text import prompt as prose
from edgeserve.engine import core as core_module
from edgeserve.engine import footprint as footprints
from edgeserve.engine.llama import Run, sequences
from edgeserve.engine.records import MemoryLimit
from edgeserve.kv import disk, vault
from edgeserve.kv.index import Tier
from edgeserve.kv.routes import Layout
from tests.engine.cores import distance, opened
from tests.support.tiny_models import FAMILIES, build

# Other batches round differently. A wrong or missing page moves the logits by ten times this.
ROUNDING = 0.03
KINDS = {
    "granitemoe": Layout.RANGES,
    "gpt-oss": Layout.CHECKPOINTS,
    "granitehybrid": Layout.CHECKPOINTS,
    "qwen35moe": Layout.SNAPSHOTS,
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {family: build(family, folder / f"{family}.gguf", "Q8_0", context=4096) for family in KINDS}


@pytest.fixture(params=KINDS)
def path(request, models, monkeypatch):
    """Qwen3.5 stands in for the families that can be saved only whole."""
    monkeypatch.setattr(sequences, "_SAVED_WHOLE", {"qwen35moe"})
    return models[request.param]


def conversation(bench, *lengths):
    return [token for seed, length in enumerate(lengths) for token in bench.turn(seed, length)]


def cold(path, prompt):
    with opened(path, cache_bytes=0) as bench:
        return bench.logits[bench.ask(prompt)]


@pytest.mark.parametrize("family", FAMILIES)
def test_after_a_restart_pages_give_the_logits_of_a_sequence_that_never_left(family, tmp_path):
    path = build(family, tmp_path / "model.gguf", "Q8_0")
    with opened(path) as bench:
        prompt = conversation(bench, 300, 40, 5)
        first = [*prompt, *bench.answer(bench.ask(prompt, 3))]
        bench.rest()
        second = first + bench.turn(9, 10)
        stayed = bench.logits[request := bench.ask(second, 4)]
        assert bench.cached(request) == len(first) - 1
        bench.core.residents.evict_all(save=False)
    with opened(path) as bench:
        restored = bench.logits[request := bench.ask(second, 4)]
        assert bench.cached(request) == len(first) - 1
    assert np.array_equal(restored, stayed)


@pytest.mark.parametrize("restart", [False, True])
def test_a_turn_without_the_last_answers_thinking_computes_only_its_tail(path, restart):
    with opened(path) as bench:
        assert bench.core.residents.layout is KINDS[path.stem]
        prompt = conversation(bench, 2500, 500, 5)
        first = bench.ask(prompt, 40)
        again = bench.ask(prompt, 40)
        assert bench.cached(again) >= 3000 and np.array_equal(bench.logits[again], bench.logits[first])
        following = prompt + bench.turn(7, 12) + bench.turn(8, 30)
        if not restart:
            request = bench.ask(following)
    if restart:
        with opened(path) as bench:
            request = bench.ask(following)
    assert bench.cached(request) >= 3000 and distance(bench.logits[request], cold(path, following)) < ROUNDING


@pytest.mark.parametrize("family", ["granite", "gpt-oss", "granitehybrid"])
def test_pages_restored_in_another_order_of_cells_are_within_a_small_kl(family, models, granite):
    path, log_chances = granite if family == "granite" else models[family], []
    for restarted in (False, True):
        with opened(path) as bench:
            text = bench.core.model.tokenise([prose(700, 0)])[:500]
            if not restarted:
                # The second half of the text gets the cells that lie before those of the first.
                bench.ask(bench.turn(0, 300))
                bench.ask(text[:200])
                bench.core.residents.drop(bench.core.residents._by_slot[0])
                bench.ask(text[:400])
                bench.rest()
            request = bench.ask(text)
            assert bench.cached(request) == 400
            log_chances.append(bench.logits[request][0] - np.logaddexp.reduce(bench.logits[request][0]))
            bench.core.residents.evict_all(save=False)
    stayed, restored = log_chances
    assert np.exp(stayed) @ (stayed - restored) < 0.05


def test_an_edit_in_the_middle_keeps_the_system_prompt(path):
    with opened(path) as bench:
        prompt = conversation(bench, 600, 100, 100, 100, 5)
        bench.ask(prompt)
        prompt[650] += 1
        request = bench.ask(prompt)
    assert 600 <= bench.cached(request) <= 650 and distance(bench.logits[request], cold(path, prompt)) < ROUNDING


def test_requests_that_arrive_together_compute_their_common_beginning_once(path):
    with opened(path) as bench:
        prompts = [conversation(bench, 900) + bench.turn(seed, 20) for seed in (5, 6, 7, 8)]
        requests = [bench.send(prompt, 30) for prompt in prompts]
        bench.work()
        assert bench.computed <= 900 + 4 * 50 and bench.core.activity().widest_batch == 4
    assert distance(bench.logits[requests[-1]], cold(path, prompts[-1])) < ROUNDING


def test_requests_that_arrive_together_restore_a_long_common_beginning_once(models):
    with opened(path := models["granitemoe"]) as bench:
        bench.ask(beginning := conversation(bench, 1100, 5))
    with opened(path) as bench:
        for seed in (5, 6, 7, 8):
            bench.send(beginning + bench.turn(seed, 20), 30)
        bench.work()
        assert bench.computed <= 4 * 55 and bench.core.context.sequences.cells.used <= 1105 + 4 * 55


def test_other_owners_share_nothing(path):
    with opened(path) as bench:
        prompt = conversation(bench, 300, 5)
        bench.ask(prompt, owner=b"one")
        bench.rest()
        assert [bench.cached(bench.ask(prompt, owner=owner)) >= 300 for owner in (b"two", b"one")] == [False, True]


def stored(bench, prompt):
    bench.ask(prompt)
    return [vault.folder() / f"{page.name.hex()}.page" for page in bench.core.residents._resting()[0].chain.pages]


def test_only_the_gap_is_computed(models):
    with opened(models["granitemoe"]) as bench:
        files = stored(bench, prompt := conversation(bench, 1024, 5))
    files[1].unlink()
    with opened(models["granitemoe"]) as bench:
        request = bench.ask(prompt)
    assert bench.computed == 256 + 1 and distance(bench.logits[request], cold(models["granitemoe"], prompt)) < ROUNDING


def flip_a_bit(file, _):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("family", ["granitemoe", "granitehybrid"])
@pytest.mark.parametrize("damage", [flip_a_bit, lambda file, _: os.truncate(file, 100), lambda f, o: shutil.copy(o, f)])
def test_a_damaged_cut_or_foreign_page_is_dropped_and_computed_again(models, family, damage):
    with opened(models[family]) as bench:
        files = stored(bench, prompt := conversation(bench, 256, 768, 5))
    damage(files[2], files[1])
    for least_cached, most_cached in ((256, 1029 - 256), (1024, 1028)):
        with opened(models[family]) as bench:
            request = bench.ask(prompt)
        assert least_cached <= bench.cached(request) <= most_cached
        assert distance(bench.logits[request], cold(models[family], prompt)) < ROUNDING


def test_a_full_disk_stops_the_saving_and_ram_still_serves(path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(vault.Vault, "write", full)
    with opened(path, parallel=1) as bench:
        bench.ask(prompt := conversation(bench, 600, 5))
        bench.ask(bench.turn(5, 300))
        bench.rest()
        assert bench.cached(bench.ask(prompt)) >= 600
    assert not list(vault.stored_files())


def test_the_quota_and_the_floor_of_free_space_hold(models, monkeypatch):
    def used_after_work(**options):
        with opened(models["granitemoe"], parallel=1, **options) as bench:
            for seed in range(6):
                bench.ask(bench.turn(seed, 1000))
        return sum(file.size for file in vault.stored_files())

    everything = used_after_work()
    assert everything / 4 < used_after_work(cache_bytes=everything // 2) <= everything // 2
    monkeypatch.setattr(disk, "FREE_SPACE_FLOOR_BYTES", 10**18)
    assert used_after_work() == 0


def test_a_client_that_leaves_keeps_its_finished_prefill(path):
    with opened(path) as bench:
        request = bench.send(prompt := conversation(bench, 3000))
        bench.core.step()
        bench.core.batcher.remove(request)
        assert bench.core.batcher.idle and bench.cached(bench.ask(prompt)) == 1024


def test_requests_that_outgrow_the_cache_are_parked_and_compute_nothing_twice(path):
    with opened(path, context_tokens=512) as bench:
        requests = [bench.send(bench.turn(seed, 20), 400) for seed in range(3)]
        bench.work()
        assert [len(bench.answer(request)) for request in requests] == [400] * 3
        assert bench.core.activity().widest_batch == 3 and bench.computed == 3 * 419


def test_a_short_request_passes_a_long_one(models):
    with opened(models["granitemoe"]) as bench:
        long = bench.send(bench.turn(0, 4000))
        bench.core.step()
        short = bench.send(bench.turn(1, 20))
        for _ in range(2):
            bench.core.step()
        assert bench.answer(short) and not bench.logits[long]


def test_a_resting_sequence_gives_its_memory_back_to_the_experts_and_is_not_lost(granite, monkeypatch):
    monkeypatch.setattr(footprints, "_WORTH_FREEING_BYTES", 2**20)
    with opened(granite, context_tokens=4096) as bench:
        bench.rest()
        footprint, cache = bench.core.context.footprint, bench.core.context.kernels.supply.cache
        footprint.limit(MemoryLimit(target_bytes=footprint.resident_bytes()))
        first = bench.ask(prompt := bench.turn(0, 1200))
        bench.rest()
        squeezed = cache.reserved_bytes
        monkeypatch.setattr(core_module, "SECONDS_TO_KEEP_SEQUENCES", 0)
        bench.rest()
        # 1,200 tokens take 60 MB.
        assert cache.reserved_bytes > squeezed + 35e6
        again = bench.ask(prompt)
        assert bench.cached(again) == 1199 and bench.answer(again) == bench.answer(first)


def test_under_pressure_a_stream_goes_on_while_resting_sequences_give_their_memory_up(tmp_path, monkeypatch):
    monkeypatch.setattr(footprints, "_WORTH_FREEING_BYTES", 2**20)
    monkeypatch.setattr(core_module, "_SECONDS_BETWEEN_CHECKS", 0)
    with opened(build("granitemoe", tmp_path / "model.gguf", heads=8, kv_heads=8, context=8192)) as bench:
        bench.ask(bench.turn(0, 1800))
        stream, footprint = bench.send(bench.turn(1, 10), 6), bench.core.context.footprint
        bench.core.step()
        footprint.limit(MemoryLimit(target_bytes=0))
        bench.work()
        assert footprint.cells_touched < 100 and len(bench.answer(stream)) == 6 and bench.computed <= 1800 + 15


@pytest.mark.parametrize("seed", range(2))
def test_random_admits_cancels_evictions_and_resizes_lose_no_page(path, seed):
    rng, open_requests = np.random.default_rng(seed), {}
    with opened(path, context_tokens=1024, parallel=3) as bench:
        core, texts = bench.core, [bench.turn(0, 100)]
        for action in rng.choice(["admit", "step", "cancel", "evict", "resize"], 60, p=[0.25, 0.5, 0.1, 0.05, 0.1]):
            if action == "admit":
                text = texts[rng.integers(len(texts))][: rng.integers(50, 700)]
                texts.append(text + bench.turn(rng.integers(1000), rng.integers(1, 150)))
                open_requests[bench.send(texts[-1], int(rng.integers(1, 60)))] = texts[-1]
            elif action == "step" and not core.batcher.idle:
                core.step()
            elif action == "cancel" and open_requests:
                core.batcher.remove(request := int(rng.choice(list(open_requests))))
                del open_requests[request]
            elif action == "evict":
                core.residents.evict_all(save=True)
            elif action == "resize":
                core.context.footprint.limit(MemoryLimit(target_bytes=int(rng.choice([0, 10**12]))))
            assert core.context.sequences.cells.used <= 1024
        bench.work()
        assert all(bench.answer(request) for request in open_requests)
        core.save_all()
        assert core.context.sequences.cells.used == 0
        assert core.tiers.index.sizes[Tier.SSD] == {file.name: file.size for file in vault.stored_files()}
        errors = []
        for request, text in open_requests.items():
            again = bench.ask(text)
            chain = core.residents._by_slot[0].chain
            assert bench.cached(again) >= chain.last_cut(len(text) - 1) * (KINDS[path.stem] is Layout.RANGES)
            assert KINDS[path.stem] is Layout.SNAPSHOTS or all(
                page.name in core.tiers.index for page in chain.pages[:-1]
            )
            core.residents.evict_all(save=False)
            expected = core.context.decode([Run(0, 0, text, 1)])
            core.context.sequences.drop(0)
            errors += [distance(bench.logits[r], expected) for r in (request, again)]
        # By the median, since rounding may tip a router to another expert.
        assert np.median(errors) < ROUNDING and max(errors) < 10 * ROUNDING
