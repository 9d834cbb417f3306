"""The real HTTP server, chat service, template and parser, over an engine that says given text.

    with scripted(QWEN_XML, context_tokens=512) as server:
        server.engine.say("<tool_call>...")
        server.sdk.chat.completions.create(model="scripted", ...)
        assert "..." in server.engine.prompt

It runs in a thread of the test's process. A module's tests can share one, with `server.engine.reset()` between them.
For a daemon that a home's commands find, see scripted_daemon.py.
"""

import asyncio
import socket
import tempfile
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from anyio.from_thread import start_blocking_portal

from edgeserve.chat.renderer import Renderer
from edgeserve.chat.service import Chat
from edgeserve.daemon.access.doors import Door
from edgeserve.daemon.access.token import issue_token, read_token
from edgeserve.daemon.front import Front
from edgeserve.daemon.hosting.host import Host
from edgeserve.models.library import LocalModel
from edgeserve.placement.records import Wishes
from edgeserve.settings import load_settings
from edgeserve.up import life
from tests.api.daemons import Daemon
from tests.support.scripted_engine import HARMONY, HERMES, QWEN_XML, THINKING, ScriptedEngine

__all__ = ["HARMONY", "HERMES", "QWEN_XML", "THINKING", "scripted"]

MODEL = LocalModel("scripted", "scripted", Path("scripted.gguf"), {})


class _Host(Host):
    def __init__(self, engine, chat):
        super().__init__(Wishes(), None)
        self.default = MODEL
        self._tenant = SimpleNamespace(model=MODEL, plan=engine.facts, chat=chat)

    @asynccontextmanager
    async def use(self, model):
        yield self._tenant


@asynccontextmanager
async def _serving(engine, settings, listener):
    renderer = Renderer(engine.facts.chat_template, engine.facts)
    front = Front(_Host(engine, Chat(engine, renderer, {})), expecting=False)
    await front.start(MODEL, None)
    server = await life._open(front, settings, [Door(listener)])
    try:
        yield
    finally:
        await asyncio.gather(server.stop(), renderer.close())


@contextmanager
def scripted(template=HERMES, context_tokens=2**16, **settings):
    """`template` is the name of one of llama.cpp's, or a source. Other keywords are options of `up`."""
    engine = ScriptedEngine(template, context_tokens)
    with (
        tempfile.TemporaryDirectory() as home,
        pytest.MonkeyPatch.context() as patch,
        socket.create_server(("127.0.0.1", 0)) as listener,
        start_blocking_portal() as portal,
    ):
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        patch.setenv("EDGESERVE_HOME", home)
        issue_token()
        owner = {"Authorization": f"Bearer {read_token()}"}
        with portal.wrap_async_context_manager(_serving(engine, load_settings(**settings), listener)):
            patch.undo()
            server = Daemon(None, None, url)
            server.engine, server.owner = engine, owner
            yield server
