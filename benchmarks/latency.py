"""How long each command and endpoint takes, small and large.

    python -m benchmarks.latency GGUF [--embedding-model GGUF] [--runs N]

Small is a fresh home and one short message. Large is a home with 300 more models and 20,000 saved pages, and 2,000
messages with 128 tools. Those are more than the context holds, so an answer's time is all but the model's computing.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from edgeserve.cli.bench.text import prompt
from edgeserve.home import home as own_home
from edgeserve.kv.pages import NAME_BYTES
from tests.api.daemons import Daemon, Home
from tests.support.pools import on_loopback
from tests.support.tiny_models import build

MODELS, PAGES, MESSAGES, TOOLS, WORDS = 300, 20_000, 2_000, 128, 30
COMMANDS = ["--help", "status", "memory", "key", "cache", "models", "peers", "invite", "doctor", "chat Say only OK."]
PATHS = ["/health", "/v1/models", "/edgeserve/status", "/metrics", "/openapi.json"]
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "line": {"type": "integer"}}}
# A name, the work, and whether it can be repeated.
Case = tuple[str, Callable[[], object], bool]


def _crowd(home: Path, tiny: Path) -> None:
    for number in range(MODELS):
        (folder := home / f"models/downloads/maker{number % 30}/model{number}").mkdir(parents=True)
        os.link(tiny, folder / "model-Q4_K_M.gguf")
    (home / "cache").mkdir()
    for _ in range(PAGES):
        (home / f"cache/{os.urandom(NAME_BYTES).hex()}.page").write_bytes(bytes(64))


def _bodies(is_large: bool) -> dict[str, dict[str, Any]]:
    texts = [prompt(WORDS, seed) for seed in range(MESSAGES + 1)] if is_large else ["Hi"]
    messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]
    names = [f"tool_{number}" for number in range(TOOLS * is_large)]
    functions = [{"name": name, "parameters": SCHEMA} for name in names]
    chat = {"messages": messages, "tools": [{"type": "function", "function": each} for each in functions]}
    responses = {"input": messages, "tools": [{"type": "function", **each} for each in functions]}
    anthropic = {"messages": messages, "tools": [{"name": name, "input_schema": SCHEMA} for name in names]}
    return {
        "/v1/chat/completions": chat,
        "/v1/completions": {"prompt": " ".join(texts)},
        "/v1/responses": responses,
        "/v1/responses/input_tokens": responses,
        "/v1/messages": anthropic,
        "/v1/messages/count_tokens": anthropic,
    }


def _run(home: Home, *arguments: object) -> str:
    result = home.run(*arguments)
    # `doctor` also fails for what it finds.
    assert not result.returncode or (arguments == ("doctor",) and result.stdout), result.stderr
    return result.stdout


def _post(daemon: Daemon, path: str, body: dict[str, Any]) -> None:
    response = daemon.http.post(path, json=body | {"model": "", "max_tokens": 1, "max_output_tokens": 1})
    assert response.is_success or "context_length_exceeded" in response.text or "too long" in response.text


def _cases(home: Home, other: Home, model: Path, embedding: Path | None, is_large: bool) -> Iterator[Case]:
    options = ["--embedding-model", embedding] if embedding else []
    yield "up --detach", partial(_run, home, "up", model, "--detach", *options), False
    daemon = Daemon(home, None, home.url())
    for path in PATHS:
        yield f"GET {path}", lambda path=path: daemon.http.get(path).raise_for_status(), True  # type: ignore[misc]
    for path, body in _bodies(is_large).items():
        yield f"POST {path}", partial(_post, daemon, path, body), True
    if embedding:
        texts = [prompt(WORDS, seed) for seed in range(128 if is_large else 1)]
        yield "POST /v1/embeddings", partial(_post, daemon, "/v1/embeddings", {"input": texts}), True
    for command in COMMANDS:
        yield command.split()[0], partial(_run, home, *command.split()), True
    for command in ("pull", "plan"):
        yield command, partial(_run, home, command, model), True
    _run(other, "up", "--detach")
    invitation = json.loads(_run(home, "invite", "--json"))
    yield "join", partial(_run, other, "join", invitation["code"], "--address", invitation["addresses"][0]), False
    yield "forget", partial(_run, home, "forget", "birch"), False
    _run(other, "down")
    yield "rm", partial(_run, home, "rm", "maker/spare"), False
    yield "cache clear", partial(_run, home, "cache", "clear"), False
    yield "down", partial(_run, home, "down"), False


def _milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)


def _measure(model: Path, embedding: Path | None, runs: int, is_large: bool) -> dict[str, str]:
    """The first time, and the median of those after it."""
    cells = {}
    with tempfile.TemporaryDirectory() as folder, Home(Path(folder, "ash")) as ash, Home(Path(folder, "b")) as birch:
        (spare := ash.path / "models/downloads/maker/spare").mkdir(parents=True)
        tiny = build("qwen3moe", spare / "model-Q4_K_M.gguf")
        if is_large:
            _crowd(ash.path, tiny)
        ash.env["EDGESERVE_THREADS"] = "auto"
        homes = on_loopback(ash, "ash"), on_loopback(birch, "birch")
        for name, work, repeats in _cases(*homes, model, embedding, is_large):
            first, *later = (_milliseconds(work) for _ in range(1 + runs * repeats))
            cells[name] = f"{first:,.0f}" + (f", {statistics.median(later):,.0f}" if later else "")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--embedding-model", type=Path)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    os.environ.setdefault("EDGESERVE_KERNEL_CACHE", str(own_home() / "kernels"))
    small, large = (_measure(options.model, options.embedding_model, options.runs, size) for size in (False, True))
    print("| ms: first, later | Small | Large |\n|---|---|---|")
    for name in small:
        print(f"| `{name}` | {small[name]} | {large[name]} |")


if __name__ == "__main__":
    main()
