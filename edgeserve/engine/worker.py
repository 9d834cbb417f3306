"""The engine process: commands arrive on stdin, and replies leave on stdout."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import IO

from edgeserve.engine import messages
from edgeserve.engine.batcher import Batcher, Replies
from edgeserve.engine.child import leave, private_stdout
from edgeserve.engine.hot_set import HotSet
from edgeserve.engine.kernels import open_launcher
from edgeserve.engine.llama import Context, Model, Run
from edgeserve.engine.messages import Cancel, Failed, Generate, Report, Tokenise
from edgeserve.engine.records import EngineOptions, MemoryLimit
from edgeserve.errors import UserError
from experts.store.files import StoreFault


class Worker:
    _model: Model
    _context: Context
    _batcher: Batcher

    def __init__(self, commands: IO[bytes], replies: IO[bytes]) -> None:
        self._commands, self._replies = commands, replies
        self._sending = threading.Lock()
        self._orders: SimpleQueue[tuple[int, Generate | Cancel | MemoryLimit]] = SimpleQueue()

    def run(self) -> None:
        options: EngineOptions = messages.read(self._commands)
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            self._load(options)
            self._serve()
        except (UserError, StoreFault) as error:
            self._send([(0, Failed(str(error)))])

    def _serve(self) -> None:
        while True:
            while self._batcher.idle or not self._orders.empty():
                while self._orders.empty() and self._context.tidy():
                    pass
                request_id, order = self._orders.get()
                if isinstance(order, Generate):
                    self._batcher.add(request_id, order)
                elif isinstance(order, Cancel):
                    self._batcher.remove(request_id)
            self._batcher.step()
            if self._hot_set:
                self._hot_set.save() if self._batcher.idle else self._hot_set.save_if_due()

    def _load(self, options: EngineOptions) -> None:
        self._model = Model(options.model_path, unread=options.own_kernels and bool(open_launcher(1)))
        context = self._context = Context(self._model, options, max_outputs=options.parallel)
        self._hot_set = context.kernels and HotSet(options.model_path, context.kernels.supply)
        # One token loads every kernel that this model needs, and shows that it runs at all.
        context.decode([Run(0, 0, [0], 1)])
        context.forget(0)
        self._batcher = Batcher(self._model, context, self._send)
        # Else each full collection would walk all that has been imported, in the middle of a batch.
        gc.freeze()
        self._send([(0, self._model.facts(context.tokens, context.threads))])

    def _listen(self) -> None:
        # A long prompt is tokenised beside the running streams, since llama.cpp does it without the GIL.
        tokeniser = ThreadPoolExecutor(1)
        try:
            while True:
                request_id, command = messages.read(self._commands)
                if isinstance(command, Tokenise):
                    tokeniser.submit(self._tokenise, request_id, command)
                elif isinstance(command, Report):
                    self._send([(request_id, self._batcher.activity())])
                else:
                    if isinstance(command, MemoryLimit):
                        # At once, for the batch that is running. The order wakes an engine that is idle.
                        self._context.limit_memory(command)
                    self._orders.put((request_id, command))
        finally:
            leave(0)

    def _tokenise(self, request_id: int, command: Tokenise) -> None:
        try:
            self._send([(request_id, self._model.tokenise(command.prompt))])
        except Exception as error:
            self._send([(request_id, Failed(f"The prompt could not be tokenised ({type(error).__name__})."))])

    def _send(self, replies: Replies) -> None:
        with self._sending:
            self._replies.write(messages.encode(replies))
            self._replies.flush()


def main() -> None:
    # If a program takes memory faster than the cache gives it up, Linux should end us and not it. Streams resume.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("500")
    try:
        Worker(sys.stdin.buffer, private_stdout()).run()
    except Exception:
        sys.excepthook(*sys.exc_info())
    leave(1)


if __name__ == "__main__":
    main()
