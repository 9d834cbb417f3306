"""What someone sees who starts edgeserve: progress, a request to paste, completion, and Ctrl-C."""

import json
import os
import pty
import shutil
import socket
import subprocess
import sys
import termios

import pytest

from edgeserve import progress
from edgeserve.cli.completion import SCRIPTS, complete
from edgeserve.cli.main import app
from tests.api.daemons import PATIENCE_SECONDS, Home, eventually
from tests.models.mock_hub import serving
from tests.models.samples import write_gguf
from tests.support.tiny_models import build

KEY = "a-key-'$(that)\"\\is-odd"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(tmp_path, monkeypatch) as running:
        yield running


@pytest.fixture
def quick_progress(monkeypatch):
    monkeypatch.delenv("EDGESERVE_PROGRESS")
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_FRAMES", 0.01)
    monkeypatch.setattr(progress, "SECONDS_TO_FIRST_LINE", 0)
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.skipif(not shutil.which("curl"), reason="the request is one for curl")
def test_the_request_works_when_pasted_and_shows_no_key(tmp_path):
    model = build("qwen3moe", tmp_path / 'it\'s a \\ "$(model)" ñ!.gguf', context=1024)
    with Home(tmp_path / "my 'home'") as home, socket.create_server(("127.0.0.1", 0)) as silent_proxy:
        home.env |= {"EDGESERVE_API_KEY": KEY, "http_proxy": f"http://127.0.0.1:{silent_proxy.getsockname()[1]}"}
        started = home.run("up", model, "--tls", "--host", "::1" if has_ipv6() else "localhost", "--detach")
        serving_line, *plan, _, request = started.stdout.splitlines()
        assert " at https://" in serving_line
        assert [line.split()[0] for line in plan] == ["Context", "Experts", "Speed"]
        assert KEY[:6] not in started.stdout + started.stderr + (home.path / "daemon.log").read_text()
        for shell in filter(shutil.which, ("bash", "zsh", "fish")):
            answer = subprocess.check_output([shell, "-c", request], env=home.env, timeout=PATIENCE_SECONDS)
            assert json.loads(answer)["model"] == model.stem


def test_a_download_that_stalls_shows_how_far_it_is_through_a_detached_daemon(hub, tmp_path):
    hub.publish("org/repo", "m-Q4_K_M.gguf")
    hub.faults = ["stall"]
    with Home(tmp_path / "node") as home:
        del home.env["EDGESERVE_PROGRESS"]
        process = home.start("up", "org/repo", "--detach")
        assert process.stderr.readline() == "Downloading 1.1 MB from org/repo.\n"
        assert process.stderr.readline().startswith("Downloading from org/repo: ")


def test_a_step_names_the_kernel_that_a_descendant_compiles(quick_progress, capsys):
    waits = [sys.executable, "-c", "input()", "experts.kernels.compiler", "/cache/products_Q4_K.o"]
    with subprocess.Popen(waits, stdin=subprocess.PIPE) as compiler:
        with progress.step("Loading \x1b[2J", may_compile=True):
            shown = eventually(lambda: capsys.readouterr().err)
        compiler.communicate(b"\n")
    assert shown.startswith("Loading ?[2J: ") and "compiling the kernel products_Q4_K" in shown


def test_at_a_terminal_the_newest_step_takes_one_line_and_leaves_none(quick_progress, monkeypatch):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 50))
    with os.fdopen(terminal, "w") as stderr, os.fdopen(screen, "rb", buffering=0) as display:
        monkeypatch.setattr(sys, "stderr", stderr)
        shown = b""
        with progress.step("Loading"), progress.step("Copying " + "x" * 80, 2000, lambda: 1000):
            while b"2.0 kB" not in shown:
                shown += display.read(4096)
        print("end", file=stderr, flush=True)
        while b"end" not in shown:
            shown += display.read(4096)
    *frames, blank, last = shown.decode().removesuffix("\r\n").split("\r")
    assert "[#####     ] Copying xxxxxxx...: 1.0 kB of 2.0 kB" in frames
    assert max(map(len, frames)) < 50 and (blank.strip(), last) == ("", "end")


def test_what_was_there_before_does_not_count_as_speed():
    resumed = progress.Step("Downloading", 10**10, earlier_bytes=10**9, began_at=0)
    assert progress.describe(resumed, 2 * 10**9, 100) == "Downloading: 2.0 GB of 10.0 GB, 10.0 MB/s, 13 min 20 s left"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("edgeserve pu", ["pull"]),
        ("edgeserve up --kv-t", ["--kv-type"]),
        ("edgeserve up --kv-type ", ["f16", "q8_0"]),
        ("edgeserve up --kv-type=q", ["--kv-type=q8_0"]),
        ("edgeserve up --tls --port 1 granite-1", ["granite-1b"]),
        ("edgeserve up granite-1b ", []),
        ("edgeserve up --template ", []),
        ("edgeserve launch c", ["codex", "claude"]),
        ("edgeserve rm ", ["org/repo:Q4_K_M"]),
        ("edgeserve nonsense ", []),
    ],
)
def test_completion(hub, edgeserve_home, line, words):
    write_gguf(edgeserve_home / "models/downloads/org/repo/m-Q4_K_M.gguf")
    write_gguf(edgeserve_home / "models/downloads/org/other/$(run me).gguf")
    assert complete(app, line) == words


def test_bash_completes_after_the_colon_of_a_name(hub, edgeserve_home):
    write_gguf(edgeserve_home / "models/downloads/org/repo/m-Q4_K_M.gguf")
    program = f'edgeserve() {{ "{sys.executable}" -m edgeserve; }}'
    tab = 'COMP_LINE="edgeserve up org/repo:Q --tls" COMP_POINT=23 _edgeserve edgeserve Q; echo "${COMPREPLY[@]}"'
    assert subprocess.check_output(["bash", "-c", "\n".join([SCRIPTS["bash"], program, tab])]) == b"Q4_K_M\n"


@pytest.mark.parametrize("during", ["typer", "edgeserve.daemon.access.claim"])
def test_ctrl_c_during_an_import_prints_nothing(during):
    script = f"""
import signal, sys
sys.addaudithook(lambda event, names: event == "import" and names[0] == {during!r} and signal.raise_signal(2))
sys.argv[1:] = ["down"]
from edgeserve.__main__ import main
main()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout, result.stderr.strip()) == ("", "") and result.returncode in (-2, 130)
