"""--memory, at the start and on a running daemon."""

import json
import re
import stat
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.api.daemons import eventually, user

MB = 10**6


def resident_bytes(processes):
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


@contextmanager
def watching(daemon):
    """Gives a list that fills with the summed resident memory of the daemon and its children."""
    family, seen, done = daemon.home.processes(), [], threading.Event()

    def watch():
        while not done.wait(0.02):
            seen.append(resident_bytes(family))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield seen
    finally:
        done.set()
        watcher.join()


def figure_in(result):
    assert (result.returncode, result.stdout) == (1, "")
    return re.search(r"at least ([0-9.]+ .B)", result.stderr)[1]


def test_a_model_that_cannot_fit_is_refused(home, first):
    result = home.run("up", first, "--memory", "200MB")
    [sentence] = result.stderr.splitlines()
    assert (result.returncode, home.processes()) == (1, [])
    assert re.search(r"by [0-9.]+ MB.*--memory", sentence)


def test_context_is_reserved_and_one_token_more_is_refused(home, first, tmp_path):
    (tmp_path / "plain.jinja").write_text("{{ messages[0].content }}")
    daemon = home.up(first, "--template", tmp_path / "plain.jinja")
    report = daemon.status()
    context = report["plan"]["context_tokens"]
    assert report["context_tokens"] == context >= 32768
    error = daemon.post(messages=user("1" * (context + 1))).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert f"{context + 1} tokens" in error["message"]
    assert daemon.status()["experts"]["uses"] == report["experts"]["uses"]


def test_only_the_owner_changes_the_bound(home):
    home.path.mkdir()
    (home.path / "daemon.token").write_text("left over")
    daemon = home.up()
    token = (home.path / "daemon.token").read_text()
    assert stat.S_IMODE((home.path / "daemon.token").stat().st_mode) == 0o600

    def post(authorization, **body):
        return daemon.http.post("/edgeserve/memory", json=body, headers={"Authorization": authorization.encode()})

    for wrong in ("", "Bearer", "Bearer left over", f"Bearer {token[:-1]}", "Bearer ñ", f"Basic {token}"):
        assert post(wrong, bound_bytes=900 * MB).status_code == 401
    assert daemon.status()["memory"]["bound_bytes"] is None
    assert post(f"Bearer {token}", bound_bytes=900 * MB).json()["bound_bytes"] == 900 * MB
    assert post(f"Bearer {token}", bound=MB).status_code == 400
    assert "bound: 900.0 MB" in home.run("memory").stdout
    assert "8GB" in home.run("memory", "lots").stderr
    assert token not in json.dumps(daemon.status())
    daemon.process.terminate()
    assert token not in "".join(daemon.process.communicate())
    assert not (home.path / "daemon.token").exists()


def test_a_bound_below_the_reserved_context_reloads_an_idle_model_and_never_a_busy_one(home, first):
    daemon = home.up(first)
    whole_context = daemon.status()["context_tokens"]
    stream = daemon.endless_stream()
    enough = figure_in(home.run("memory", "380MB"))
    assert daemon.status()["memory"]["bound_bytes"] is None
    assert home.run("memory", enough).returncode == 0
    assert all(next(stream).choices[0].finish_reason is None for _ in range(20))
    assert daemon.status()["context_tokens"] == whole_context
    stream.close()
    eventually(lambda: daemon.status()["engine"]["unused_seconds"])

    assert home.run("memory", figure_in(home.run("memory", "150MB"))).returncode == 0
    assert daemon.status()["context_tokens"] < whole_context
    assert daemon.post().status_code == 200
    home.run("memory", "AUTO")
    assert daemon.status()["context_tokens"] == whole_context
    daemon.stop_quietly()


def test_memory_follows_the_bound_and_the_owner_and_the_answer_stays_the_same(home, granite, tmp_path):
    def leave_free(size_bytes):
        (tmp_path / "next").write_text(str(size_bytes))
        (tmp_path / "next").replace(tmp_path / "room")

    leave_free(4000 * MB)
    home.command = (sys.executable, Path(__file__).with_name("crowded.py"))
    home.env["ROOM_FILE"] = str(tmp_path / "room")
    daemon = home.up(granite, "--memory", "800MB", "--context", "1k")

    def answer():
        return daemon.post(messages=user("Name a city."), temperature=0, max_tokens=8).json()["choices"]

    with watching(daemon) as seen:
        squeezed = answer()
    assert 600 * MB < max(seen) <= 800 * MB
    report = daemon.status()
    assert report["store"]["misses"] > 0 < report["plan"]["expert_bytes"]["ssd"]
    assert re.search(r"on SSD; hit rate .*\n.*predicted, [0-9.]+ measured", home.run("status").stdout)

    home.run("memory", "2GB")
    eventually(lambda: daemon.status()["store"]["ssd_bytes"] == 0)
    assert daemon.status()["plan"]["expert_bytes"]["ssd"] == 0
    assert answer() == squeezed

    stream = daemon.endless_stream()
    leave_free(1100 * MB)
    eventually(lambda: resident_bytes(home.processes()) < 750 * MB)
    assert daemon.status()["plan"]["expert_bytes"]["ssd"] > 0
    assert all(next(stream).choices[0].finish_reason is None for _ in range(10))
    stream.close()
    leave_free(4000 * MB)
    eventually(lambda: daemon.status()["store"]["ssd_bytes"] == 0)

    stream = daemon.endless_stream()
    assert home.run("memory", "750MB").returncode == 0
    with watching(daemon) as seen:
        assert all(next(stream).choices[0].finish_reason is None for _ in range(10))
        eventually(lambda: seen)
    assert max(seen) <= 750 * MB
    assert daemon.status()["engine"]["pid"] == report["engine"]["pid"]
