"""The daemon's handle on a model's engine. Requests outlast any change of it: a crash, a lost peer, a new plan."""

import asyncio
import contextlib
import itertools
import logging
from array import array
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from typing import Self

from edgeserve.engine.messages import (
    Admitted,
    Cancel,
    ClearPages,
    Command,
    Failed,
    Generate,
    LocalCommand,
    Reply,
    Report,
    Tokenise,
)
from edgeserve.engine.records import Cached, EngineOptions, Finish, MemoryLimit, Output, Prompt, Sampling, Token
from edgeserve.engine.reports import Activity, EngineStatus
from edgeserve.engine.supervision.calls import Call, EngineGone
from edgeserve.engine.supervision.calls import EngineFailure as EngineFailure
from edgeserve.engine.supervision.process import EngineProcess, Interrupted, Runner
from edgeserve.kv.peers.protocol import Sources
from experts.store.files import ModelFiles, StoreFault

SHUTTING_DOWN = "The server is shutting down."
_LOAD_ATTEMPTS = 3
_SECONDS_FOR_REPORT = 2
_log = logging.getLogger(__name__)

# Gives the next runner. It is told why the last one was left, unless that has simply died.
Starter = Callable[[str | None], Awaitable[Runner]]
Burst = list[Cached | Token | Finish]


def file_fault(files: ModelFiles) -> str | None:
    try:
        files.check()
    except StoreFault as fault:
        return str(fault)
    return None


class Engine:
    def __init__(self, runner: Runner, starter: Starter, limit: MemoryLimit) -> None:
        self.facts = runner.facts
        self.page_sources: Callable[[], Sources | None] = lambda: None
        self._fault: str | None = None
        self._runner: Runner | None = runner
        self._starter, self._limit = starter, limit
        self._calls: dict[int, Call] = {}
        self._ids = itertools.count(1)
        self._restarts = 0
        self._wanted = asyncio.Event()
        self._stay: asyncio.Timeout | None = None
        self._why_left: str | None = None
        self._supervising = asyncio.create_task(self._supervise())
        self._supervising.add_done_callback(self._end_on_own_fault)

    @classmethod
    async def start(cls, options: EngineOptions) -> Self:
        """One that always runs with these options."""

        async def again(_: str | None) -> Runner:
            return await EngineProcess.start(replace(options, memory=engine._limit))

        engine = cls(await EngineProcess.start(options), again, options.memory)
        return engine

    async def stop(self) -> None:
        self._supervising.cancel()
        await asyncio.wait([self._supervising])
        self._fail_all(SHUTTING_DOWN)
        if runner := self._runner:
            self._runner = None
            await runner.stop()

    def move(self, reason: str) -> None:
        """Leaves the runner for the starter's next. Open requests go on there."""
        if self._stay and not self._stay.expired():
            self._why_left = reason
            self._stay.reschedule(0)

    @property
    def is_running(self) -> bool:
        return self._runner is not None

    @property
    def pid(self) -> int | None:
        return self._runner.pid if self._runner else None

    @property
    def fault(self) -> str | None:
        """Why it is of no more use, once the model's file has changed or could not be read."""
        return self._fault or file_fault(self.facts.files)

    async def clear_pages(self) -> None:
        """All but those of running requests."""
        with self._call(ClearPages()) as call:
            await call.reply()

    def limit_memory(self, limit: MemoryLimit) -> None:
        """Takes effect within a layer of the batch that is running."""
        self._limit = limit
        if self._runner:
            self._runner.send(0, limit)

    async def ask_here(self, command: LocalCommand) -> Reply:
        if not self.pid:
            raise EngineFailure("The engine is not running on this node.")
        with self._call(command) as call:
            return await call.reply()

    def tell_here(self, command: LocalCommand) -> None:
        if self._runner and self.pid:
            self._runner.send(0, command)

    async def tokenise(self, prompt: Prompt) -> list[int]:
        with self._call(Tokenise(prompt)) as call:
            tokens = await call.reply()
        assert isinstance(tokens, list)
        return tokens

    async def generate(
        self,
        tokens: Sequence[int],
        sampling: Sampling,
        max_tokens: int,
        owner: bytes = b"",
        output: Output | None = None,
    ) -> AsyncGenerator[Cached | Token | Finish, None]:
        """Closing the generator cancels the request."""
        order = Generate(array("i", tokens), sampling, max_tokens, owner, output=output or Output())
        async with contextlib.aclosing(self.bursts(order)) as bursts:
            async for burst in bursts:
                for event in burst:
                    yield event

    async def bursts(self, order: Generate) -> AsyncGenerator[Burst, None]:
        """As `generate`, but with the events that have arrived together in one list."""
        with self._call(order) as call:
            burst: Burst = []
            try:
                while isinstance(event := await call.reply(), Cached | Token):
                    burst.append(event)
                    if not call.has_reply:
                        yield burst
                        burst = []
            except Exception:
                yield burst
                raise
        assert isinstance(event, Finish)
        yield [*burst, event]

    async def activity(self) -> Activity:
        activity: Reply = Activity(waiting=sum(isinstance(call.command, Generate) for call in self._calls.values()))
        if self._runner:
            with contextlib.suppress(TimeoutError, EngineFailure), self._call(Report()) as call:
                async with asyncio.timeout(_SECONDS_FOR_REPORT):
                    activity = await call.reply()
        assert isinstance(activity, Activity)
        return activity

    async def status(self) -> EngineStatus:
        activity = await self.activity()
        return EngineStatus(**vars(activity), pid=self.pid, restarts=self._restarts)

    @contextlib.contextmanager
    def _call(self, command: Command) -> Iterator[Call]:
        if self._supervising.done():
            raise EngineGone(self._fault or SHUTTING_DOWN)
        request_id = next(self._ids)
        call = self._calls[request_id] = Call(command)
        self._wanted.set()
        self._send(request_id, call)
        try:
            yield call
        finally:
            if self._calls.pop(request_id, None) and self._runner:
                self._runner.send(request_id, Cancel())

    def _send(self, request_id: int, call: Call) -> None:
        if self._runner:
            call.admitted = False
            if isinstance(rest := call.remainder(self.facts), Finish | Failed):
                self._deliver(request_id, rest)
            elif isinstance(rest, Generate) and self.pid:
                self._runner.send(request_id, replace(rest, sources=self.page_sources()))
            else:
                self._runner.send(request_id, rest)

    async def _supervise(self) -> None:
        while not self._fault:
            if runner := self._runner:
                await self._follow(runner)
                self._runner, self._fault = None, self.fault
                for request_id, call in list(self._calls.items()):
                    if isinstance(call.command, Report | LocalCommand):
                        self._deliver(request_id, Failed("The engine has ended."))
                if not (self._fault or self._why_left):
                    self._restarts += 1
                    self._blame()
                    _log.warning("The engine died; restarting it.")
                await runner.stop()
            if not self._fault:
                await self._restart()
        self._fail_all(self._fault)

    def _end_on_own_fault(self, supervising: asyncio.Task[None]) -> None:
        """Nothing would answer the open requests any more, and the model would stay loaded."""
        if not supervising.cancelled() and (error := supervising.exception()):
            _log.error("", exc_info=error)
            self._fault = "The server has had a fault, which is in its log: send the request again."
            self._fail_all(self._fault)

    async def _follow(self, runner: Runner) -> None:
        """Until it ends or is left. A reply that cannot be read counts as a death: no request may be left waiting."""
        with contextlib.suppress(Exception):
            try:
                async with asyncio.timeout(None) as self._stay:
                    while True:
                        for request_id, reply in await runner.receive():
                            self._deliver(request_id, reply)
            except Interrupted as interruption:
                self._why_left = str(interruption)
            finally:
                self._stay = None

    def _deliver(self, request_id: int, reply: Reply | Exception) -> None:
        if not request_id and isinstance(reply, Failed):
            self._fault = reply.reason
        if not (call := self._calls.get(request_id)):
            return
        if isinstance(reply, Admitted):
            call.admitted = True
        elif not call.take(reply):
            del self._calls[request_id]

    def _blame(self) -> None:
        tokenising = [key for key, call in self._calls.items() if isinstance(call.command, Tokenise)][:1]
        running = [key for key, call in self._calls.items() if call.admitted]
        # A text that was being tokenised during the last death too clears the others.
        for request_id in tokenising + running * (not tokenising or not self._calls[tokenising[0]].crashes):
            if self._calls[request_id].suspect():
                self._deliver(request_id, Failed("The engine died twice on this request; see engine.log."))

    async def _restart(self) -> None:
        for attempts_left in reversed(range(_LOAD_ATTEMPTS)):
            reason, self._why_left = self._why_left, None
            try:
                self._runner = runner = await self._starter(reason)
                break
            except Exception as error:
                if not attempts_left:
                    # The next request tries again: by then the file, the memory or a peer may be back.
                    self._fail_all(f"The engine could not be restarted. {error}")
                    self._wanted.clear()
                    await self._wanted.wait()
                    return
        # A stream must not go on with another model than it began with.
        self._fault = self.fault
        if not self._fault:
            self.facts = runner.facts
            self.limit_memory(self._limit)
            for request_id, call in list(self._calls.items()):
                self._send(request_id, call)

    def _fail_all(self, reason: str) -> None:
        for request_id in list(self._calls):
            self._deliver(request_id, EngineGone(reason))
