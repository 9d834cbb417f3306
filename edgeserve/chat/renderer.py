"""Runs a chat template in a child process.

A template is a program from a stranger. Jinja's sandbox keeps it from reaching Python, but only a process can be
stopped when it loops or swells. A long render then holds up no stream, either.
"""

import asyncio
import time
from asyncio.subprocess import DEVNULL, PIPE, Process
from contextlib import suppress
from datetime import date
from typing import Any

import psutil

from edgeserve.chat.records import ChatRequest, Refusal
from edgeserve.chat.rendered import Rendered
from edgeserve.engine.child import COMMAND
from edgeserve.engine.messages import encode, receive
from edgeserve.engine.records import ModelFacts

# Of a core, and as many times as long by the clock: on a busy machine a sound template is slow too.
MAX_SECONDS, PATIENCE = 5.0, 6
MAX_MEMORY_BYTES = 512 * 2**20
CHECK_EVERY_SECONDS = 0.02


class Renderer:
    def __init__(self, source: str | None, facts: ModelFacts) -> None:
        self._source = source
        self._facts = facts
        self._child: Process | None = None
        self._turn = asyncio.Lock()
        self._closed = False

    @property
    def pid(self) -> int | None:
        return self._child.pid if self._child else None

    async def render(self, request: ChatRequest | None, day: date = date.max) -> Rendered:
        """With no request, only checks that the template compiles."""
        if not self._source and (request is None or request.prompt is None):
            raise Refusal(
                "This model has no chat template: give it one with `edgeserve up --template FILE`.", "template_error"
            )
        async with self._turn:
            try:
                reply = await self._ask(encode((request, day)))
            except BaseException:
                # The child may be anywhere in its job, and its reply must not reach the next request.
                await self.stop()
                raise
        if isinstance(reply, Rendered):
            return reply
        raise _failed(reply) if isinstance(reply, str) else reply

    async def stop(self) -> None:
        child, self._child = self._child, None
        if child:
            with suppress(ProcessLookupError):
                child.kill()
            await child.communicate()

    async def close(self) -> None:
        """Unlike after `stop`, no later render starts another child."""
        self._closed = True
        if self._child and self._turn.locked():
            with suppress(ProcessLookupError):
                self._child.kill()
        # A render that is under way ends first: two tasks cannot read one pipe.
        async with self._turn:
            await self.stop()

    async def _ask(self, job: bytes) -> Rendered | Refusal | str:
        if self._closed:
            raise Refusal("The model was unloaded: send the request again.", "model_not_loaded")
        if self._child is None or self._child.returncode is not None:
            # In a session of its own, so that Ctrl-C reaches only the daemon.
            self._child = await asyncio.create_subprocess_exec(
                *COMMAND, "edgeserve.chat.composer", stdin=PIPE, stdout=PIPE, stderr=DEVNULL, start_new_session=True
            )
            job = encode((self._source, self._facts, PATIENCE * MAX_SECONDS)) + job
        child = self._child
        assert child.stdin and child.stdout
        child.stdin.write(job)
        reply = asyncio.ensure_future(receive(child.stdout))
        try:
            await _watch(child.pid, reply)
            return reply.result()
        except (EOFError, psutil.NoSuchProcess):
            raise _failed("its process ended") from None
        finally:
            reply.cancel()
            await asyncio.gather(reply, return_exceptions=True)


async def _watch(pid: int, reply: asyncio.Future[Any]) -> None:
    if (await asyncio.wait([reply], timeout=CHECK_EVERY_SECONDS))[0]:
        return
    child, deadline = psutil.Process(pid), time.monotonic() + PATIENCE * MAX_SECONDS
    used_before = sum(child.cpu_times()[:2])
    while not (await asyncio.wait([reply], timeout=CHECK_EVERY_SECONDS))[0]:
        if sum(child.cpu_times()[:2]) > used_before + MAX_SECONDS or time.monotonic() > deadline:
            raise _failed(f"it ran for more than {MAX_SECONDS:g} s")
        if child.memory_info().rss > MAX_MEMORY_BYTES:
            raise _failed(f"it took more than {MAX_MEMORY_BYTES // 2**20} MiB of memory")


def _failed(cause: str) -> Refusal:
    return Refusal(
        f"The chat template failed ({cause}): change the messages, tools or schema, or use another template with "
        "`edgeserve up --template FILE`.",
        "template_error",
    )
