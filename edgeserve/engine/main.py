"""The engine process: commands arrive on stdin, and replies leave on stdout."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import IO

from edgeserve import collector
from edgeserve.engine import messages
from edgeserve.engine.batching.batcher import Replies
from edgeserve.engine.child import leave, private_stdout, volunteer_for_killing
from edgeserve.engine.core import Core
from edgeserve.engine.messages import (
    Cancel,
    Cleared,
    ClearPages,
    Command,
    EndLoan,
    Failed,
    FindPages,
    Generate,
    KeepSources,
    ReadPage,
    Report,
    Tokenise,
    TuneGpus,
)
from edgeserve.engine.records import EngineOptions, MemoryLimit
from edgeserve.errors import UserError
from experts.store.files import StoreFault

_SECONDS_TO_SAVE = 1.5
# Between two batches, so that a burst of long prompts does not hold up the streams.
_SECONDS_FOR_ORDERS = 0.05


class CommandLoop:
    _core: Core

    def __init__(self, commands: IO[bytes], replies: IO[bytes]) -> None:
        self._commands, self._replies = commands, replies
        self._sending = threading.Lock()
        # None is the order to leave.
        self._orders: SimpleQueue[tuple[int, Command | None]] = SimpleQueue()

    def run(self) -> None:
        options: EngineOptions = messages.read(self._commands)
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            self._core = Core(options, self._send)
            collector.settle()
            self._send([(0, self._core.facts)])
            while self._obey():
                self._core.step()
            self._core.save_all()
        except (UserError, StoreFault) as error:
            self._send([(0, Failed(str(error)))])

    def _obey(self) -> bool:
        """Takes orders until there is a batch to compute. False when it is time to leave."""
        core, until = self._core, time.monotonic() + _SECONDS_FOR_ORDERS
        while core.batcher.idle or (not self._orders.empty() and time.monotonic() < until):
            with suppress(Empty):
                request_id, order = self._orders.get(timeout=core.tidy() if self._orders.empty() else 0)
                until = time.monotonic() + _SECONDS_FOR_ORDERS if core.batcher.idle else until
                if order is None:
                    return False
                self._carry_out(request_id, order)
        return True

    def _carry_out(self, request_id: int, order: Command) -> None:
        core = self._core
        if isinstance(order, Generate):
            core.add(request_id, order)
        elif isinstance(order, Cancel):
            core.batcher.remove(request_id)
        elif isinstance(order, ClearPages):
            core.clear_pages()
            self._send([(request_id, Cleared())])
        elif isinstance(order, ReadPage):
            self._send([(request_id, core.lending.begin(order))])
        elif isinstance(order, TuneGpus):
            self._send([(request_id, core.tune_gpus(order.plan))])
        elif isinstance(order, EndLoan):
            core.lending.end(order.loan)
        elif isinstance(order, KeepSources):
            core.residents.borrowing.keep_only(order.nodes)

    def _listen(self) -> None:
        # A long prompt is tokenised beside the running streams, since llama.cpp does it without the GIL.
        tokeniser = ThreadPoolExecutor(1)
        try:
            while True:
                request_id, command = messages.read(self._commands)
                if isinstance(command, Tokenise):
                    tokeniser.submit(self._tokenise, request_id, command)
                elif isinstance(command, Report):
                    self._send([(request_id, self._core.activity())])
                elif isinstance(command, FindPages):
                    self._send([(request_id, self._core.lending.find(command))])
                elif isinstance(command, ReadPage) and command.offset:
                    self._send([(request_id, self._core.lending.read(command))])
                else:
                    if isinstance(command, MemoryLimit):
                        # At once, for the batch that is running. The order wakes an engine that is idle.
                        self._core.context.footprint.limit(command)
                    self._orders.put((request_id, command))
        finally:
            self._orders.put((0, None))
            # The main thread ends the process sooner, unless it is deep in a long batch.
            time.sleep(_SECONDS_TO_SAVE if hasattr(self, "_core") else 0)
            leave(0)

    def _tokenise(self, request_id: int, command: Tokenise) -> None:
        try:
            self._send([(request_id, self._core.model.tokenise(command.prompt))])
        except Exception as error:
            self._send([(request_id, Failed(f"The prompt could not be tokenised ({type(error).__name__})."))])

    def _send(self, replies: Replies) -> None:
        # If the daemon has gone, the listener is about to find out.
        with self._sending, suppress(BrokenPipeError):
            self._replies.write(messages.encode(replies))
            self._replies.flush()


def main() -> None:
    volunteer_for_killing()
    try:
        CommandLoop(sys.stdin.buffer, private_stdout()).run()
    except Exception:
        sys.excepthook(*sys.exc_info())
    leave(1)


if __name__ == "__main__":
    main()
