"""The real Codex, Claude Code and OpenCode, which must be on the PATH, against the daemon. Linux only.

    python -m benchmarks.clients [tool|compact|overflow|cache ...] [codex|claude|opencode ...]

All runs in a network namespace that has only loopback. Each client gets a fresh HOME and an environment of its own.
"""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from benchmarks import clients_script as script
from benchmarks import servers
from benchmarks.wide import granite
from edgeserve.cli.launch.clients import CLIENTS, Target
from edgeserve.daemon.access.client import get_json
from edgeserve.home import home
from installers.bootstrap import engine_source

CONTEXT_TOKENS, BALLAST_TOKENS, SECONDS_FOR_TURN = 2**16, 2000, 900
# The arguments for a first turn and for a later one.
TURNS = {
    "codex": ("exec --skip-git-repo-check", "exec --skip-git-repo-check resume --last"),
    "claude": ("--print", "--continue --print"),
    "opencode": ("run", "run --continue"),
}
# Each names another provider, which `launch` must neither use nor change.
OWN_CONFIGURATION = {
    ".codex/config.toml": 'model = "theirs"\nmodel_provider = "theirs"\n'
    '[model_providers.theirs]\nname = "theirs"\nbase_url = "http://127.0.0.1:9"\n',
    ".claude/settings.json": '{"model": "theirs", "env": {"ANTHROPIC_BASE_URL": "http://127.0.0.1:9"}}',
    ".config/opencode/opencode.json": '{"$schema": "https://opencode.ai/config.json", "model": "theirs/theirs"}',
}


@dataclass(frozen=True)
class Desk:
    """A user with one client, a project and a running daemon."""

    client: str
    folder: Path
    url: str

    def turn(self, text: str, later: bool = False, believed_context: int | None = None) -> str:
        """What the client prints. With a believed context it is set up as `launch` would, but for that size."""
        environment = {"PATH": os.environ["PATH"], "LANG": "C.UTF-8", "EDGESERVE_HOME": str(self.folder / "edgeserve")}
        environment |= {"HOME": str(self.folder / "user"), "TMPDIR": str(self.folder / "tmp")}
        command = [str(servers.EDGESERVE), "launch", self.client, "--"]
        if believed_context:
            model = get_json(f"{self.url}/v1/models")["data"][0]["id"]
            start = CLIENTS[self.client].start(Target(self.url, "key", model, believed_context), environment)
            command, environment = [self.client, *start.arguments], dict(start.environment)
        return subprocess.run(
            [*command, *TURNS[self.client][later].split(), text],
            cwd=self.folder / "project",
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=SECONDS_FOR_TURN,
        ).stdout

    def require(self, met: object, otherwise: str) -> None:
        if not met:
            sys.exit(f"{self.client} FAILED: {otherwise[-3000:]}")

    def tokens_before_summary(self) -> int:
        """Of the scripted model's longest prompt, to within a few hundred."""
        prompts = map(json.loads, (self.folder / "prompts").read_text().splitlines())
        longest = max((prompt for prompt in prompts if not script.asks_for_summary(prompt)), key=len)
        body = {"messages": [{"role": "user", "content": longest}]}
        return int(
            httpx.post(f"{self.url}/v1/messages/count_tokens", json=body, trust_env=False).json()["input_tokens"]
        )


@contextmanager
def _desk(client: str, model: Path, scripted: bool) -> Iterator[Desk]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "tmp").mkdir()
        files = {f"user/{path}": text for path, text in OWN_CONFIGURATION.items()}
        files["project/ballast.txt"] = (" abc" * 19 + "\n") * (BALLAST_TOKENS // 20)
        for path, text in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)
        program = [sys.executable, "-m", "tests.support.scripted_daemon"] if scripted else [str(servers.EDGESERVE)]
        environment = {
            "EDGESERVE_HOME": str(folder / "edgeserve"),
            "EDGESERVE_KERNEL_CACHE": os.environ.get("EDGESERVE_KERNEL_CACHE", str(home() / "kernels")),
            "SCRIPTED_SCRIPT": f"{script.__name__}:reply",
            "SCRIPTED_LOG": str(folder / "prompts"),
        }
        with servers.running([*program, "up", model, "--context", CONTEXT_TOKENS], environment) as server:
            yield (desk := Desk(client, folder, server.url))
        for path, text in files.items():
            desk.require((folder / path).read_text() == text, f"{path} was changed")


def tool(desk: Desk) -> str:
    word = f"zebra{secrets.randbelow(10**9)}"
    (desk.folder / "project/word.txt").write_text(word)
    printed = desk.turn(script.READ)
    desk.require(f"The word is {word.upper()}." in printed, printed)
    return "ran the shell tool, and printed the answer that the model gave to its result"


def compact(desk: Desk) -> str:
    printed = desk.turn(script.FILL)
    desk.require(script.AFTER_SUMMARY in printed, printed)
    tokens = desk.tokens_before_summary()
    desk.require(tokens + BALLAST_TOKENS < CONTEXT_TOKENS, f"it compacted only at {tokens} tokens")
    return f"compacted in time, at {tokens} tokens of {CONTEXT_TOKENS}"


def overflow(desk: Desk) -> str:
    printed = desk.turn(script.FILL, believed_context=3 * CONTEXT_TOKENS)
    compacted = script.AFTER_SUMMARY in printed
    desk.require(compacted or "ran out of room in the model's context window" in printed, printed)
    tokens = desk.tokens_before_summary()
    desk.require(tokens + 2 * BALLAST_TOKENS > CONTEXT_TOKENS, f"it never overflowed, with {tokens} tokens")
    return f"was refused after {tokens} tokens, and {'compacted' if compacted else 'said that it was full'}"


def cache(desk: Desk) -> str:
    """Only the second turn's first request counts: any that follow a tool call would flatter it."""

    def counts() -> tuple[int, int]:
        pages = get_json(f"{desk.url}/edgeserve/status")["pages"]
        return pages["prompt_tokens"], pages["cached_tokens"]

    began = time.perf_counter()
    desk.turn("What is the capital of France? Answer in one word, without tools.")
    between, before = time.perf_counter(), counts()
    with ThreadPoolExecutor() as threads:
        turn = threads.submit(desk.turn, "And of Italy? Answer in one word, without tools.", later=True)
        while not turn.done() and counts() == before:
            time.sleep(0.1)
        tokens, cached = (new - old for new, old in zip(counts(), before, strict=True))
    result = f"{cached} of the second turn's {tokens} tokens were cached"
    desk.require(tokens and cached >= 0.9 * tokens, f"{turn.result()}\n{result}")
    seconds = f"{between - began:.0f} s and {time.perf_counter() - between:.0f} s"
    return f"{result} ({cached / tokens:.1%}); the turns took {seconds}"


CASES: dict[str, Callable[[Desk], str]] = {"tool": tool, "compact": compact, "overflow": overflow, "cache": cache}


def main(words: Sequence[str]) -> None:
    if set(words) - {*CASES, *CLIENTS}:
        sys.exit(__doc__)
    cases, clients = ([name for name in known if name in words] or list(known) for known in (CASES, CLIENTS))
    if missing := [CLIENTS[client].npm_package for client in clients if not shutil.which(client)]:
        sys.exit(f"Install the clients first: npm install -g {' '.join(missing)}")
    # The model and the scripted one's template are fetched while there is still a network.
    model = granite()
    engine_source()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        inside = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, "-m", "benchmarks.clients"]
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", *inside, *words])
    for client in clients:
        for case in cases:
            with _desk(client, model, scripted=case != "cache") as desk:
                print(f"{client}, {case}: {CASES[case](desk)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
