"""Real processes that work in various ways, or only seem to."""

import asyncio
import os
import subprocess
import sys
import time

import psutil
import pytest

from edgeserve.engine.records import EngineOptions
from edgeserve.engine.supervision import vitals
from edgeserve.engine.supervision.process import EngineProcess
from edgeserve.engine.supervision.vitals import Record, Signs, Vitals
from edgeserve.errors import UserError

WAIT = "sys.stdin.read()"
PROGRAMS = {
    "deadlocked": "lock = threading.Lock(); lock.acquire(); lock.acquire()",
    "suspended": WAIT,
    "computing": "while True: pass",
    "reading slowly": "while True: time.sleep(0.05)",
    "waiting for a compiler": f"subprocess.run([sys.executable, '-Sc', 'import sys; {WAIT}'])",
}


def test_only_a_process_that_does_nothing_is_still(monkeypatch):
    monkeypatch.setattr(vitals, "LOOKS_STILL", 20)
    start = "import subprocess, sys, threading, time; print(flush=True)\n"
    children = {
        name: psutil.Popen([sys.executable, "-Sc", start + code], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        for name, code in PROGRAMS.items()
    }
    try:
        assert all(child.stdout.readline() for child in children.values())
        children["suspended"].suspend()
        watched, still, suspended = {name: Vitals(child.pid) for name, child in children.items()}, set(), set()
        for look in range(500):
            if look > 30 and still >= {"deadlocked", "suspended"}:
                break
            time.sleep(0.04)
            for name, signs in watched.items():
                signs.look()
                still |= {name} if signs.is_still else set()
                suspended |= {name} if signs.is_suspended else set()
        assert (still, suspended) == ({"deadlocked", "suspended"}, {"suspended"})
    finally:
        for child in children.values():
            child.kill()
            child.communicate()


def test_work_on_another_thread_counts_but_not_its_answers_for_the_status():
    def after(cpu_seconds_a_look):
        record = Record()
        for look in range(1 + vitals.LOOKS_STILL):
            record = record.after(Signs(False, 7, look * cpu_seconds_a_look))
        return record.still_looks

    assert after(0.001) == vitals.LOOKS_STILL and after(0.04) < 10


def test_a_process_that_runs_between_its_stops_is_not_suspended():
    record = Record().after(Signs(True, 1, 0))
    assert record.after(Signs(True, 1, 0)).stopped_looks and not record.after(Signs(True, 2, 0)).stopped_looks


def test_a_load_that_hangs_fails_but_not_while_its_workers_work(tmp_path, monkeypatch):
    monkeypatch.setattr(vitals, "SECONDS_BETWEEN_LOOKS", 0.02)
    monkeypatch.setattr(vitals, "LOOKS_STILL", 25)
    # Opening it waits for a writer.
    os.mkfifo(path := tmp_path / "model.gguf")
    answers = [True, *[False] * 10]
    with pytest.raises(UserError, match="hung while loading"):
        asyncio.run(EngineProcess.start(EngineOptions(path, own_kernels=False), answers.pop))
    assert not answers
