"""`launch`: start a coding agent against the running server."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from typing import Annotated, NoReturn

import typer

from edgeserve.errors import UserError


def launch(
    client: Annotated[str, typer.Argument(metavar="codex|claude|opencode", show_default=False)],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[-- ARGUMENTS]", help="For the client.")] = None,
    model: Annotated[str, typer.Option(metavar="NAME", help="An installed model, in place of the default one.")] = "",
) -> None:
    """Start Codex, Claude Code or OpenCode on the running model. Its own configuration stays as it is."""
    from edgeserve.cli.launch.clients import CLIENTS, Target
    from edgeserve.daemon.access.client import running_daemon

    if not (chosen := CLIENTS.get(name := client.lower())):
        raise UserError(f"Cannot launch {client!r}: choose one of {', '.join(CLIENTS)}.")
    if not (program := shutil.which(name)):
        raise UserError(f"`{name}` is not on the PATH: install it with `npm install -g {chosen.npm_package}`.")
    daemon = running_daemon()
    # Without any key, a client asks for a login or sends the one that it has.
    key = daemon.api_key() or "edgeserve"
    target = Target(daemon.url, key, *_load(daemon.url, key, model))
    if target.context_tokens < chosen.least_context_tokens:
        print(
            f"{chosen.title} needs more context than {target.context_tokens:,} tokens to work well: "
            f"start edgeserve with `--context {chosen.least_context_tokens // 1024}k` or more.",
            file=sys.stderr,
        )
    start = chosen.start(target, os.environ)
    try:
        _become([program, *start.arguments, *(arguments or [])], start.environment)
    except OSError as error:
        raise UserError(
            f"Cannot run {program} ({error.strerror}): install it again with `npm install -g {chosen.npm_package}`."
        ) from None


def _become(command: list[str], environment: Mapping[str, str]) -> NoReturn:
    if sys.platform == "win32":
        # There, exec returns to the shell while the client still reads the keys. Ctrl-C is for the client alone.
        signal.signal(signal.SIGINT, lambda *_: None)
        sys.exit(subprocess.call(command, env=environment))
    # Python ignores it, and so would every command that the client runs.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execve(command[0], command, environment)


def _load(url: str, key: str, name: str) -> tuple[str, int]:
    """The model's real name and its context, which is planned only when it loads."""
    from urllib.parse import quote

    from edgeserve import progress
    from edgeserve.daemon.access.client import get_json, stream_chat

    address = f"{url}/v1/models/{quote(name, safe='', errors='replace')}"
    if (listing := get_json(address, key))["kind"] != "chat":
        raise UserError(f"{listing['id']} cannot chat: choose another --model from `edgeserve models`.")
    if not listing["loaded"]:
        greeting = {"model": listing["id"], "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        with progress.step(f"Loading {listing['id']}"):
            list(stream_chat(url, greeting, key))
        listing = get_json(address, key)
    return listing["id"], listing["context_length"]
