"""The daemon's handle on an embedding model's process, which it starts again if it dies."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from edgeserve.engine import messages
from edgeserve.engine.embedding.records import BATCH_INPUTS, BATCH_TOKENS, Embed, Frame, Input, groups
from edgeserve.engine.records import EngineOptions
from edgeserve.engine.supervision.calls import MAX_CRASHES
from edgeserve.engine.supervision.process import EngineProcess
from edgeserve.engine.supervision.supervisor import EngineFailure, file_fault
from edgeserve.errors import UserError

_CHARACTERS_AT_ONCE, _TEXTS_AT_ONCE = 2**15, 256


class _Process(EngineProcess):
    module = "edgeserve.engine.embedding.main"

    async def ask(self, command: Frame | Embed) -> Any:
        """Raises EOFError when the process has died."""
        if self._commands.is_closing():
            raise EOFError
        self._expect(0)
        self._commands.write(messages.encode(command))
        [(_, reply)] = await self.receive()
        return reply


class Embedder:
    """Requests take turns, a batch at a time, so a search does not wait for a whole library to be indexed."""

    def __init__(self, options: EngineOptions, process: _Process) -> None:
        self.facts = process.facts
        self.restarts = 0
        self._options = options
        self._process: _Process | None = process
        self._turn = asyncio.Lock()
        self._exchange: asyncio.Task[Any] | None = None
        self._stopped = False

    @classmethod
    async def start(cls, options: EngineOptions) -> Self:
        return cls(options, await _Process.start(options))

    async def stop(self) -> None:
        self._stopped = True
        if self._exchange:
            self._exchange.cancel()
            await asyncio.wait([self._exchange])
        await self._end_process()

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    @property
    def fault(self) -> str | None:
        """Why it is of no more use, once the model's file has changed."""
        return file_fault(self.facts.files)

    async def tokenise(self, inputs: Sequence[Input]) -> AsyncIterator[Sequence[int]]:
        for group in groups(inputs, _CHARACTERS_AT_ONCE, _TEXTS_AT_ONCE):
            for tokens in await self._call(Frame(group)):
                yield tokens

    async def embed(self, inputs: Sequence[Sequence[int]]) -> AsyncIterator[NDArray[np.float32]]:
        """In order, a row for each input of a batch."""
        for group in groups(inputs, BATCH_TOKENS, BATCH_INPUTS):
            yield await self._call(Embed(group))

    async def _call(self, command: Frame | Embed) -> Any:
        async with self._turn:
            # An exchange outlives a caller that leaves, or the next would get its reply.
            if self._exchange and not self._exchange.done():
                await asyncio.wait([self._exchange])
            if not self._stopped:
                exchange = self._exchange = asyncio.create_task(self._ask(command))
                await asyncio.wait([exchange])
            if self._stopped:
                raise EngineFailure(self.fault or "The server is shutting down.")
        reply = exchange.result()
        if reason := self.fault or (isinstance(reply, messages.Failed) and reply.reason):
            raise EngineFailure(reason)
        return reply

    async def _ask(self, command: Frame | Embed) -> Any:
        for _ in range(MAX_CRASHES):
            try:
                if not self._process:
                    self._process = await _Process.start(self._options)
                    self.restarts += 1
                return await self._process.ask(command)
            except UserError as error:
                return messages.Failed(f"The embedding engine could not be restarted. {error}")
            except EOFError:
                logging.warning("The embedding engine died; restarting it.")
                await self._end_process()
        return messages.Failed("The embedding engine died twice on this request; see engine.log.")

    async def _end_process(self) -> None:
        if self._process:
            await self._process.stop()
            self._process = None
