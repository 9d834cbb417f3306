"""`up`, `down` and `status`, and the daemon's life, on a tiny model with random weights."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys

import httpx
import openai
import psutil
import pytest

from tests.api.daemons import PATIENCE_SECONDS, Home, eventually, serving, user
from tests.support.tiny_models import build

# So long that a stream is still running whenever a test comes to end it.
ROOMY = ("--context", "128k")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return build("qwen3moe", tmp_path_factory.mktemp("tiny") / "tiny.gguf", context=2**17)


@pytest.fixture
def home(tmp_path):
    with Home(tmp_path / "node") as home:
        yield home


@pytest.fixture
def silent_hub(home):
    """A hub that takes connections and never answers, so that a download stays in progress."""
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.settimeout(PATIENCE_SECONDS)
        home.env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
        yield hub


def refusal(result):
    assert (result.returncode, result.stdout) == (1, "")
    [sentence] = result.stderr.splitlines()
    return sentence


def assert_ended_quietly(home, process):
    errors = process.communicate(timeout=PATIENCE_SECONDS)[1]
    assert (process.returncode, errors, home.processes()) == (0, "", [])


def test_help_imports_nothing_slow():
    script = "import sys; import edgeserve.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"rich", "pydantic", "numpy", "httpx", "asyncio", "fastapi"} & set(loaded)


def test_detach_status_down_and_the_last_model(home, tiny):
    started = home.run("up", tiny, "--detach", "--context", "1k")
    report = json.loads(home.run("status", "--json").stdout)
    assert started.returncode == 0 and started.stdout.startswith(f"Serving tiny at {report['url']}/v1\n")
    assert "1,024 tokens" in started.stdout and started.stdout.splitlines()[-1].startswith("  curl ")
    assert (report["model"]["path"], report["context_tokens"]) == (str(tiny), 1024)
    assert f"already running at {report['url']}" in refusal(home.run("up"))
    assert home.run("down").stdout == "Stopped.\n"
    assert not home.processes()
    assert "not running" in refusal(home.run("status"))
    assert home.up().status()["model"]["name"] == "tiny"


@pytest.mark.parametrize("way", ["SIGINT", "SIGHUP", "down"])
def test_stopping_with_a_stream_open(home, tiny, way):
    """`down` sends SIGTERM."""
    daemon = home.up(tiny, *ROOMY)
    stream = daemon.endless_stream()
    with socket.create_connection(("127.0.0.1", httpx.URL(daemon.url).port)) as stalled:
        stalled.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        if way == "down":
            home.run("down")
        else:
            os.killpg(daemon.process.pid, getattr(signal, way))
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert_ended_quietly(home, daemon.process)


def test_ctrl_c_while_loading(home, tiny):
    process = home.start("up", tiny)
    eventually(psutil.Process(process.pid).children)
    os.killpg(process.pid, signal.SIGINT)
    assert_ended_quietly(home, process)


def test_a_download_is_reported_and_can_be_stopped(home, silent_hub):
    process = home.start("up", "someone/some-model")
    with silent_hub.accept()[0], httpx.Client(base_url=eventually(home.url), trust_env=False) as http:
        assert http.get("/health").status_code == 503
        assert "downloaded" in http.post("/v1/chat/completions", json={"messages": user("Hi")}).text
        home.run("down")
        assert_ended_quietly(home, process)


def test_ctrl_c_while_waiting_for_a_detached_daemon_stops_it(home, silent_hub):
    process = home.start("up", "someone/some-model", "--detach")
    with silent_hub.accept()[0]:
        os.killpg(process.pid, signal.SIGINT)
        assert process.communicate(timeout=PATIENCE_SECONDS) == ("", "")
        assert not home.processes()


def test_a_killed_daemon_leaves_no_child_and_its_pid_is_not_trusted(home, tiny):
    daemon = home.up(tiny, "--context", "1k")
    daemon.process.kill()
    daemon.process.communicate()
    eventually(lambda: not home.processes())
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        (home.path / "daemon.json").write_text(json.dumps({"pid": bystander.pid, "url": daemon.url}))
        assert "not running" in home.run("down").stdout
        bystander.communicate(b"\n")
    assert bystander.returncode == 0


def test_without_a_model_and_on_a_taken_port(home, tmp_path):
    daemon = home.up()
    assert daemon.http.get("/health").status_code == 200
    assert daemon.sdk.models.list().data == []
    refused = daemon.post()
    assert refused.status_code == 503
    assert "edgeserve up MODEL" in refused.json()["error"]["message"]
    with Home(tmp_path / "other") as other, socket.create_server(("127.0.0.1", 0)) as stranger:
        assert "already running" in refusal(other.run("up", "absent.gguf", "--port", httpx.URL(daemon.url).port))
        assert "another program" in refusal(other.run("up", "absent.gguf", "--port", stranger.getsockname()[1]))
    daemon.process.terminate()
    assert "edgeserve up MODEL" in daemon.process.communicate()[1]


@pytest.mark.parametrize("mode", ["--detach", "--no-detach"])
def test_a_bad_file_gives_one_sentence(home, tmp_path, mode):
    (tmp_path / "notes.gguf").write_text("not a model")
    assert "notes.gguf" in refusal(home.run("up", tmp_path / "notes.gguf", mode))
    assert not home.processes()


@pytest.mark.parametrize("answer", [b"\n", b"Yes\n"])
def test_a_first_run_at_a_terminal_downloads_only_on_a_yes(home, silent_hub, tmp_path, answer):
    home.env |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HOME": str(tmp_path)}
    keyboard, terminal = pty.openpty()
    process = home.start("up", stdin=terminal, stderr=terminal)
    shown = b""
    while b"[y/N]" not in shown:
        shown += os.read(keyboard, 1000)
    assert b" GB" in shown
    os.write(keyboard, answer)
    if answer.strip():
        silent_hub.accept()[0].close()
    else:
        assert "without a model" in process.stdout.readline()
    process.terminate()
    process.wait()
    os.close(keyboard)
    os.close(terminal)


@pytest.fixture(scope="module")
def daemon(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    source = "\ufeff{% if messages[0].content == 'bad' %}\r\n{{ messages.__class__.__mro__ }}{% endif %}\r\n123"
    (folder / "own.jinja").write_bytes(source.encode())
    with serving(folder / "node", tiny, "--template", folder / "own.jinja", *ROOMY) as running:
        yield running


def test_a_template_of_ones_own_and_one_that_fails(daemon):
    assert daemon.post(messages=user("bad")).json()["error"]["code"] == "template_error"
    assert daemon.post().json()["usage"]["prompt_tokens"] == 3


def test_a_client_that_leaves_cancels_its_generation(daemon):
    def running():
        return daemon.status()["engine"]["running"]

    daemon.endless_stream().close()
    eventually(lambda: running() == 0)
    body = json.dumps({"messages": user("Hi"), "ignore_eos": True}).encode()
    with socket.create_connection(("127.0.0.1", httpx.URL(daemon.url).port)) as client:
        head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
        client.sendall(head % len(body) + body)
        eventually(running)
    eventually(lambda: running() == 0)
