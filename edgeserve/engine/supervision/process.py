"""One life of the engine's child process, as the daemon sees it."""

import asyncio
import contextlib
import logging
from asyncio.subprocess import PIPE
from collections.abc import Callable, Sequence
from typing import Protocol, Self

from edgeserve.engine import messages
from edgeserve.engine.child import COMMAND, environment
from edgeserve.engine.messages import Admitted, Cancel, ClearPages, Command, Failed, Generate, Reply, Tokenise, TuneGpus
from edgeserve.engine.records import Cached, EngineOptions, ModelFacts, Token
from edgeserve.engine.supervision import vitals
from edgeserve.errors import UserError
from edgeserve.home import home

_SECONDS_TO_LEAVE = 2
SUSPENDED, HUNG = "was suspended", "hung"


class Interrupted(Exception):
    """A runner has ended through no fault of any request. The message is a sentence for the user."""


class Runner(Protocol):
    """One life of an engine, wherever that is."""

    facts: ModelFacts

    @property
    def pid(self) -> int | None:
        """Of its process on this node."""

    def send(self, request_id: int, command: Command) -> None: ...

    async def receive(self) -> Sequence[tuple[int, Reply | Exception]]:
        """Any exception that it raises ends this life."""

    async def stop(self) -> None: ...


class EngineProcess:
    """One that stops working while it owes an answer is killed, and so ends like one that has died."""

    module = "edgeserve.engine.main"
    facts: ModelFacts

    def __init__(self, child: asyncio.subprocess.Process, workers_are_still: Callable[[], bool]) -> None:
        assert child.stdin and child.stdout
        self._child, self._commands, self._replies = child, child.stdin, child.stdout
        self.pid = child.pid
        # Why it was killed: SUSPENDED or HUNG.
        self.stall: str | None = None
        self._owed: set[int] = set()
        self._owes = asyncio.Event()
        self._watching = asyncio.create_task(self._watch(workers_are_still))

    @classmethod
    async def start(cls, options: EngineOptions, workers_are_still: Callable[[], bool] = lambda: True) -> Self:
        """Returns once the model is loaded."""
        home().mkdir(parents=True, exist_ok=True)
        log_path = home() / "engine.log"
        with log_path.open("ab") as log:
            child = await asyncio.create_subprocess_exec(
                *(*COMMAND, cls.module),
                stdin=PIPE,
                stdout=PIPE,
                stderr=log,
                env=environment(pooled=bool(getattr(options, "remotes", ()))),
                start_new_session=True,
            )
        process = cls(child, workers_are_still)
        try:
            process._expect(0)
            process._commands.write(messages.encode(options))
            [(_, reply)] = await process.receive()
            if isinstance(reply, Failed):
                raise UserError(reply.reason)
        except BaseException as error:
            await process.stop()
            if isinstance(error, EOFError):
                raise UserError(
                    f"The engine {process.stall} while loading {options.model_path}."
                    if process.stall
                    else f"The engine died while loading {options.model_path}: the file may be damaged or unsupported, "
                    f"or memory may have run out; see {log_path}."
                ) from None
            raise
        assert isinstance(reply, ModelFacts)
        process.facts = reply
        return process

    def send(self, request_id: int, command: Command) -> None:
        if isinstance(command, Generate | Tokenise | ClearPages | TuneGpus):
            self._expect(request_id)
        elif isinstance(command, Cancel):
            self._owed.discard(request_id)
        if not self._commands.is_closing():
            self._commands.write(messages.encode((request_id, command)))

    async def receive(self) -> list[tuple[int, Reply]]:
        """Raises EOFError when the process has died."""
        replies: list[tuple[int, Reply]] = await messages.receive(self._replies)
        self._owed -= {request_id for request_id, reply in replies if not isinstance(reply, Admitted | Cached | Token)}
        return replies

    async def stop(self) -> None:
        self._watching.cancel()
        self._commands.close()
        try:
            # Not wait_for, which in Python 3.11 swallows a cancellation that comes as the read ends.
            async with asyncio.timeout(_SECONDS_TO_LEAVE):
                await self._replies.read()
        except TimeoutError:
            self.kill()
        await self._child.wait()

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._child.kill()

    def _expect(self, request_id: int) -> None:
        self._owed.add(request_id)
        self._owes.set()

    async def _watch(self, workers_are_still: Callable[[], bool]) -> None:
        own = vitals.Vitals(self.pid)
        while not self.stall:
            await self._owes.wait()
            await asyncio.sleep(vitals.SECONDS_BETWEEN_LOOKS)
            if self._owed:
                own.look()
                self.stall = SUSPENDED if own.is_suspended else HUNG if own.is_still and workers_are_still() else None
            else:
                self._owes.clear()
        logging.warning("The engine %s, so it is ended.", self.stall)
        self.kill()
