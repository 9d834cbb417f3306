"""`chat`: talk to the running server."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any

import typer

from edgeserve.cli.terminal import printable
from edgeserve.errors import UserError
from edgeserve.up.signals import Terminated

Ask = Callable[[dict[str, Any]], Iterator[dict[str, Any]]]


def chat(
    question: Annotated[
        list[str] | None, typer.Argument(help="Ask this and exit. Text that is piped in is added after it.")
    ] = None,
) -> None:
    """Talk to the running model, or ask it one question."""
    from edgeserve.daemon.access.client import running_daemon, stream_chat

    running = running_daemon()
    ask = partial(stream_chat, running.url, key=running.api_key())
    if sys.stdin.isatty() and not question:
        _converse(ask)
        return
    try:
        piped = "" if sys.stdin.isatty() else sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeError:
        raise UserError("The piped input is not UTF-8 text: convert it first.") from None
    text = "\n\n".join(part for part in (" ".join(question or []), piped.replace("\r\n", "\n").rstrip()) if part)
    if not text.strip():
        raise UserError("There is nothing to ask: give a question as arguments, or pipe one in.")
    _answer(ask, [{"role": "user", "content": text}])


def _converse(ask: Ask) -> None:
    # Importing it gives input() line editing and history. Windows has both built in.
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401

    print("/clear starts afresh. Ctrl-C stops an answer. /exit or Ctrl-D leaves.")
    messages: list[dict[str, str]] = []
    while True:
        try:
            line = input("> ").strip()
        except EOFError:
            print()
            return
        if line == "/exit":
            return
        if line == "/clear":
            messages = []
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, _answer(ask, asked)]
            except UserError as error:
                print(printable(str(error)), file=sys.stderr)
            except KeyboardInterrupt as interrupt:
                if isinstance(interrupt, Terminated):
                    raise


def _awaited(chunks: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """From the first with anything to show. Until then the model may have to load, and to read a long prompt."""
    from edgeserve import progress

    with progress.step("Waiting for the model"):
        for chunk in chunks:
            [choice] = chunk["choices"]
            if choice["finish_reason"] or any(map(choice["delta"].get, ("content", "reasoning_content"))):
                break
        else:
            return
    yield chunk
    yield from chunks


def _answer(ask: Ask, messages: list[dict[str, str]]) -> dict[str, str]:
    """Prints the assistant's message as it comes. Its reasoning goes to stderr, so that a pipe gets only the answer."""
    content: list[str] = []
    reasoning: list[str] = []
    reason = None
    try:
        for chunk in _awaited(ask({"messages": messages})):
            [choice] = chunk["choices"]
            if thought := choice["delta"].get("reasoning_content"):
                reasoning.append(thought)
                typer.secho(printable(thought), dim=True, nl=False, err=True)
            if text := choice["delta"].get("content"):
                if reasoning and not content:
                    print("\n", file=sys.stderr)
                content.append(text)
                print(printable(text), end="", flush=True)
            reason = choice["finish_reason"] or reason
    finally:
        if content or reasoning:
            print(file=sys.stdout if content else sys.stderr, flush=True)
    if reason == "length":
        print("The answer is cut short because the context is full: serve with a larger --context.", file=sys.stderr)
    return {"role": "assistant", "content": "".join(content), "reasoning_content": "".join(reasoning)}
