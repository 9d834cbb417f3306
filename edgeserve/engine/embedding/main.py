"""An embedding model's process: it answers one command at a time, and leaves when its stdin closes."""

import sys
import threading
from queue import SimpleQueue
from typing import IO

from edgeserve import collector
from edgeserve.engine import messages
from edgeserve.engine.child import leave, private_stdout, volunteer_for_killing
from edgeserve.engine.embedding.records import Embed, Frame
from edgeserve.engine.llama import Model
from edgeserve.engine.llama.embedding import EmbeddingContext
from edgeserve.engine.records import EngineOptions
from edgeserve.errors import UserError


def _listen(commands: SimpleQueue[Frame | Embed]) -> None:
    try:
        while True:
            commands.put(messages.read(sys.stdin.buffer))
    finally:
        leave(0)


def _work(replies: IO[bytes]) -> None:
    def send(reply: object) -> None:
        replies.write(messages.encode([(0, reply)]))
        replies.flush()

    options: EngineOptions = messages.read(sys.stdin.buffer)
    assert options.context_tokens and options.threads
    commands: SimpleQueue[Frame | Embed] = SimpleQueue()
    threading.Thread(target=_listen, args=[commands], daemon=True).start()
    try:
        model = Model(options.model_path)
        context = EmbeddingContext(model, options.context_tokens, options.threads)
    except UserError as error:
        send(messages.Failed(str(error)))
        return
    collector.settle()
    send(model.facts(options.context_tokens, options.threads))
    while command := commands.get():
        send(context.embed(command.inputs) if isinstance(command, Embed) else list(map(context.frame, command.inputs)))


if __name__ == "__main__":
    volunteer_for_killing()
    try:
        _work(private_stdout())
    except Exception:
        sys.excepthook(*sys.exc_info())
    leave(1)
