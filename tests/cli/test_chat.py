import os
import pty

import pytest
from typer.testing import CliRunner

from edgeserve.cli.main import app
from edgeserve.cli.terminal import printable
from edgeserve.daemon.access import client
from edgeserve.daemon.access.claim import Running
from tests.api.daemons import PATIENCE_SECONDS, serving
from tests.support.scripted import scripted

# Asked to echo, it fails with the messages that it was given, which shows what the command sent.
TEMPLATE = (
    "{% for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}<|end_of_text|>\n{% endfor %}"
    "{% if 'echo' in messages[-1].content %}{{ raise_exception(messages | map(attribute='content') | join('|')) }}"
    "{% endif %}<|start_of_role|>assistant<|end_of_role|>"
)


@pytest.fixture(scope="module")
def home(granite, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    (folder / "echo.jinja").write_text(TEMPLATE)
    with serving(folder / "home", granite, "--context", "256", "--template", folder / "echo.jinja") as daemon:
        yield daemon.home


def test_one_question(home):
    answer = home.run("chat", "Say", "hello.")
    assert (answer.returncode, bool(answer.stdout.strip()), answer.stdout[-1]) == (0, True, "\n")


def test_piped_text_follows_the_question_and_cannot_command_the_terminal(home):
    result = home.run("chat", "echo", piped="\ufeffone\r\n\x1b[2Jtwo\r\n")
    assert result.returncode == 1
    assert "(echo one \ufffd[2Jtwo)" in result.stderr


def test_nothing_to_ask(home):
    assert "nothing to ask" in home.run("chat").stderr


def test_a_conversation_keeps_its_history_until_cleared(home):
    keyboard, terminal = pty.openpty()
    process = home.start("chat", stdin=terminal)
    os.write(keyboard, b"Say hello.\necho\n/clear\necho\n/exit\n")
    with_history, cleared = process.communicate(timeout=PATIENCE_SECONDS)[1].splitlines()[-2:]
    os.close(keyboard)
    os.close(terminal)
    assert "(Say hello.|" in with_history
    assert "(echo)" in cleared
    assert process.returncode == 0


def test_a_pipe_gets_the_answer_without_its_reasoning(monkeypatch):
    with scripted() as server:
        monkeypatch.setattr(client, "find_daemon", lambda: Running(os.getpid(), server.url, server.url, None))
        server.engine.say("<think>Nine is \x1b3 times 3.</think>Yes.")
        result = CliRunner().invoke(app, ["chat", "Is 9 odd?"])
    assert (result.stdout, result.stderr.strip()) == ("Yes.\n", "Nine is \ufffd3 times 3.")


def test_printable_keeps_text_and_layout_only():
    assert printable("a\x1b]0;x\x07\x9b2J\r\n\t鹤[b]") == "a\ufffd]0;x\ufffd\ufffd2J\n\t鹤[b]"
