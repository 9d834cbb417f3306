"""Real measurements, of the real kernels and of real files."""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from edgeserve.engine import isolated
from edgeserve.engine.records import Reading
from edgeserve.engine.reports import EngineStatus, Work
from edgeserve.engine.threads import default_threads
from edgeserve.errors import UserError
from edgeserve.placement.costs.predict import SpeedModel
from edgeserve.placement.nodes import Corrections
from edgeserve.placement.planner import make_plan
from edgeserve.placement.profile import disk, figures, learn, local_node, shelf, subjects
from edgeserve.placement.records import Share, Wishes
from edgeserve.placement.shape.reading import read_shape
from experts.kernels import targets
from tests.support.tiny_models import build

AMPLE = 8 << 30
IDLE = EngineStatus(pid=1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = build("qwen3moe", tmp_path_factory.mktemp("model") / "model.gguf")
    local_node(path, AMPLE)
    return path


@pytest.fixture
def profile(model, tmp_path, monkeypatch):
    """A copy of what the suite has measured, beside a copy of its kernels."""
    kernels = tmp_path / "kernels"
    shutil.copytree(os.environ["EDGESERVE_KERNEL_CACHE"], kernels, ignore=shutil.ignore_patterns("profile"))
    kept = [shelf.load(subject.file) for subject in (subjects.cpu_for(model, AMPLE), disk_subject(model))]
    monkeypatch.setenv("EDGESERVE_KERNEL_CACHE", str(kernels))
    for ledger, subject in zip(kept, (subjects.cpu_for(model, AMPLE), subjects.disk_for(model)), strict=True):
        shelf.save(subject.file, replace(ledger, measured_at=time.time(), corrections={}))
    return kernels / "profile"


def disk_subject(model):
    subject = subjects.disk_for(model)
    return subject if subject.file.exists() else replace(subject, file=subject.proper_file)


@pytest.fixture
def measured(monkeypatch):
    """Lists what is measured from here on."""
    kinds, call = [], isolated.call

    def spy(function, *arguments):
        kinds.append("disk" if function is disk.measure else "cpu")
        return call(function, *arguments)

    monkeypatch.setattr(isolated, "call", spy)
    return kinds


def test_it_is_kept_and_the_reader_loads_no_engine(model, profile, measured):
    node = local_node(model, AMPLE)
    assert not measured
    assert node.cpu.memory_bytes == AMPLE
    assert node.cpu.own_kernels == bool(targets.chosen())
    assert node.cpu.rates[-1].threads == default_threads()
    assert make_plan(read_shape(model), [node], Wishes()).short.decode.tokens_per_s > 0
    code = "import sys, edgeserve.placement.profile; sys.exit(len({'llama_cpp', 'llvmlite'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "damage",
    [{"format": 2}, {"latest": {"unknown": 1}}, {"trust_seconds": 1e99}, {"measured_at": 0}, None],
    ids=str,
)
def test_a_damaged_or_old_file_is_measured_again(model, profile, damage, monkeypatch):
    kept, measured = shelf.load(subjects.disk_for(model).file).latest, []
    monkeypatch.setattr(isolated, "call", lambda function, _: measured.append(function) or kept)
    file = subjects.disk_for(model).file
    file.write_text(json.dumps(json.loads(file.read_text()) | damage) if damage else file.read_text()[:50])
    assert local_node(model, AMPLE) == local_node(model, AMPLE)
    assert measured == [disk.measure]


def test_another_instruction_set_is_measured_and_the_first_is_not_lost(model, profile, measured, monkeypatch):
    usual = local_node(model, AMPLE)
    with monkeypatch.context() as patch:
        patch.setenv(targets.VARIABLE, "none")
        assert not local_node(model, AMPLE).cpu.own_kernels
        patch.setenv(targets.VARIABLE, "mmx")
        with pytest.raises(UserError, match="must be one of"):
            local_node(model, AMPLE)
    assert local_node(model, AMPLE) == usual
    assert measured == ["cpu", "cpu"]


def test_a_measurement_in_little_memory_is_not_taken_for_a_proper_one(model, profile, measured):
    local_node(model, 200 << 20)
    assert not measured
    subjects.cpu_for(model, AMPLE).file.unlink()
    local_node(model, 200 << 20), local_node(model, 200 << 20)
    assert measured == ["cpu"]
    assert not subjects.cpu_for(model, AMPLE).file.exists()


def test_small_files_stand_in_only_until_a_large_one_is_on_their_disk(model, profile, measured, edgeserve_home):
    local_node(None, AMPLE)
    assert measured == ["disk"]
    assert not [path for path in edgeserve_home.rglob("*") if path.is_file() and path.stat().st_size]
    large = edgeserve_home / "large.gguf"
    large.write_bytes(model.read_bytes() + os.urandom(1 << 20) * (disk.LEAST_FILE_BYTES >> 20))
    proper = local_node(large, AMPLE).disk
    assert local_node(None, AMPLE).disk == local_node(model, AMPLE).disk == proper
    assert measured == ["disk", "disk"]


def test_it_serves_where_nothing_can_be_saved(model, profile, caplog):
    file = subjects.disk_for(model).file
    file.unlink()
    file.mkdir()
    assert local_node(model, AMPLE).disk.rates
    assert "cannot be kept" in caplog.text
    assert len(list(profile.iterdir())) == 2


def test_a_slow_disk_is_not_asked_for_much(model, monkeypatch):
    asked = []

    def slow(path, reading, seconds):
        asked.append(reading.piece_bytes * reading.depth)
        return 1e6

    monkeypatch.setattr(disk, "_bytes_per_s", slow)
    assert figures.disk_of(disk.measure(model)).rates[0].reading == Reading(256 << 10, 1)
    assert max(asked) < 2e6


@pytest.mark.parametrize("cores", [1, 2, 6, 64, 192])
def test_few_thread_counts_are_tried(cores):
    counts = figures.thread_counts(cores)
    assert counts[-1] == cores and counts[0] >= 1 and len(counts) <= 5


@pytest.mark.parametrize(
    ("truth", "missed_bytes"),
    [(Corrections(decode=2.5, prompt=0.6), 0), (Corrections(decode=0.5), 1000), (Corrections(disk=3), 10**8)],
)
def test_live_timings_correct_the_part_that_is_off(model, profile, truth, missed_bytes):
    shape, node = read_shape(model), local_node(model, AMPLE)
    plan = make_plan(shape, [node], Wishes())
    machine = SpeedModel(shape, replace(node, corrections=truth), plan.threads, plan.reading, plan.kv_type)

    def work(token):
        count = round(100 / token(500, missed_bytes).seconds)
        return Work(count, 500 * count, count * token(500, missed_bytes).seconds, count * missed_bytes)

    after = replace(IDLE, decode=work(machine.decode), prompt=work(machine.prompt))
    learn(model, shape, plan, replace(IDLE, pid=2), after)
    learn(model, shape, plan, after, after)
    learn(model.with_name("gone.gguf"), shape, plan, IDLE, after)
    learn(model, shape, replace(plan, elsewhere=True), IDLE, after)
    learn(model, shape, replace(plan, shares=(Share("peer", 0, 1, False, 1, 1, 1, 1, 1),)), IDLE, after)
    assert local_node(model, AMPLE) == node
    learn(model, shape, plan, IDLE, after)
    assert vars(local_node(model, AMPLE).corrections) == pytest.approx(vars(truth), rel=0.02)
