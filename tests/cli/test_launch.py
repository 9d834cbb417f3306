import json
import shlex
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeserve.cli.launch.clients import CLIENTS, Target
from edgeserve.errors import UserError
from tests.api.daemons import Home, serving
from tests.support.tiny_models import build

KEY = 'a-key-with-"quotes"-and-$igns'
TARGET = Target("http://127.0.0.1:11500", KEY, "tiny", 2**16)


def install_stand_ins(home):
    folder = home.path / "bin"
    folder.mkdir(parents=True)
    for name in CLIENTS:
        command = shlex.join([sys.executable, str(Path(__file__).with_name("stand_in_client.py")), name])
        (folder / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (folder / name).chmod(0o755)
    home.env["PATH"] = str(folder)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("launch")
    model = build("qwen3moe", folder / "tiny.gguf")
    (installed := folder / "home/models/downloads/maker/other").mkdir(parents=True)
    shutil.copy(model, installed / "other-Q4_K_M.gguf")
    with serving(folder / "home", model, "--context", "96", "--api-key", KEY) as daemon:
        install_stand_ins(daemon.home)
        # Nothing listens there, so a client that used it would fail.
        daemon.home.env |= {"http_proxy": "http://127.0.0.1:9", "no_proxy": "", "NO_PROXY": ""}
        yield daemon.home


@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_reaches_the_daemon_with_the_model_its_context_and_the_key(home, client):
    theirs = ["exec", "--model", "-h", "", "two words", "--", "$HOME"]
    result = home.run("launch", client, "--", *theirs, piped="piped in")
    assert result.returncode == 7, result.stderr
    seen = json.loads(result.stdout)
    assert (seen["asked"], seen["answered"], seen["context"], seen["key"]) == ("tiny", "tiny", 96, KEY)
    assert (seen["arguments"][-len(theirs) :], seen["input"]) == (theirs, "piped in")
    assert "a-key" not in " ".join(seen["arguments"]) + result.stderr
    assert "more context than 96 tokens" in result.stderr
    assert not (home.path / "user").exists()


def test_another_model_is_loaded_to_learn_its_context(home):
    result = home.run("launch", "Claude", "--model", "MAKER/other:q4_k_m", "-p", "Hi")
    seen = json.loads(result.stdout)
    assert (seen["asked"], seen["answered"], seen["context"]) == ("maker/other:Q4_K_M", "maker/other:Q4_K_M", 96)
    assert seen["arguments"][-2:] == ["-p", "Hi"]
    assert "'tiny'" in home.run("launch", "claude", "--model", "absent?").stderr


def test_what_is_missing_is_named_with_its_fix(tmp_path):
    def refusal(client):
        result = home.run("launch", client)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
        return result.stderr

    with Home(tmp_path) as home:
        install_stand_ins(home)
        (home.path / "bin/codex").unlink()
        assert "npm install -g @openai/codex" in refusal("codex")
        assert "`edgeserve up`" in refusal("claude")
        assert "codex, claude, opencode" in refusal("emacs")


@pytest.mark.parametrize(
    ("platform", "script", "status"),
    [("win32", "kill -INT $PPID; exit $STATUS", 7), (sys.platform, "kill -PIPE $$", -signal.SIGPIPE)],
)
def test_signals_and_the_exit_status_are_the_clients_own(platform, script, status):
    program = f"from edgeserve.cli.launch.command import _become, sys; sys.platform = {platform!r}; "
    program += f"_become(['/bin/sh', '-c', {script!r}], {{'STATUS': '7'}})"
    assert subprocess.call([sys.executable, "-c", program]) == status


@given(st.text(st.characters(codec="utf-8", exclude_categories=["Cc"])) | st.just("3.1"))
def test_codex_reads_any_model_name_as_that_text(model):
    arguments = CLIENTS["codex"].start(Target(TARGET.url, KEY, model, 2**16), {}).arguments
    assert tomllib.loads("\n".join(arguments[1::2]))["model"] == model


def test_claude_keeps_the_users_choices_but_not_another_provider():
    provider = {"ANTHROPIC_API_KEY": "theirs", "CLAUDE_CODE_OAUTH_TOKEN": "theirs", "CLAUDE_CODE_USE_BEDROCK": "1"}
    choices = {"ENABLE_TOOL_SEARCH": "true", "CLAUDE_CODE_USE_POWERSHELL_TOOL": "1", "EDITOR": "vi"}
    environment = CLIENTS["claude"].start(TARGET, provider | choices).environment
    assert not provider.keys() & environment.keys()
    assert choices.items() <= environment.items()


def test_opencode_keeps_the_users_inline_configuration():
    def configured(text):
        environment = CLIENTS["opencode"].start(TARGET, {"OPENCODE_CONFIG_CONTENT": text}).environment
        return json.loads(environment["OPENCODE_CONFIG_CONTENT"])

    config = configured('{"permission": "ask", "model": "hosted/large"}')
    assert (config["permission"], config["model"]) == ("ask", "edgeserve/tiny")
    for broken in ("{", "[]"):
        with pytest.raises(UserError, match="OPENCODE_CONFIG_CONTENT"):
            configured(broken)


@pytest.mark.parametrize(("before", "after"), [("intranet", "intranet,127.0.0.1"), ("*", "*")])
def test_other_hosts_still_pass_the_proxy_by(before, after):
    environment = CLIENTS["codex"].start(TARGET, {"NO_PROXY": before}).environment
    assert environment["NO_PROXY"] == environment["no_proxy"] == after
