"""Sparse attention beside exact: python -m benchmarks.sparse [--tokens N] [--model GGUF]

Three servers take turns on one growing prompt, and then on decoding after it. The third has so little memory that only
a quarter of its KV is in RAM.
"""

import argparse
import json
import statistics
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import httpx

from benchmarks import servers, watch
from benchmarks.wide import granite
from edgeserve.daemon.access.client import get_json
from edgeserve.engine.llama import Model
from edgeserve.engine.threads import default_threads
from edgeserve.models.verify.corpus import long_texts
from edgeserve.placement.memory.machine import server_bytes

TURN_TOKENS, ANSWER_TOKENS, ANSWERS = 4096, 40, 5


def _least_memory(model: Path, context: int) -> int:
    """That holds all experts."""
    command = [servers.EDGESERVE, "plan", model, "--context", context, "--attention", "sparse", "--json"]
    plan = json.loads(subprocess.run([*map(str, command)], capture_output=True, check=True).stdout)
    return plan["floor_bytes"] + plan["expert_bytes"]["ram"] + server_bytes(models=1)


def _wait_until_idle(server: servers.Server) -> None:
    """It saves its pages after an answer, which must not fall into another's turn."""

    def used() -> float:
        return sum(sum(child.cpu_times()[:2]) for child in server.process.children(recursive=True))

    before = -1.0
    while (now := used()) > before + 0.02:
        before = now
        time.sleep(0.25)


def _complete(server: servers.Server, prompt: list[int], tokens: int, seed: int = 0) -> tuple[float, float]:
    """Seconds to the first token, and from that to the last."""
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "seed": seed, "stream": True}
    start = time.perf_counter()
    with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=None, trust_env=False) as answer:
        lines = (line for line in answer.raise_for_status().iter_lines() if line.startswith("data: {"))
        choices = (json.loads(line.removeprefix("data: "))["choices"][0] for line in lines)
        times = [time.perf_counter() for choice in choices if choice["text"] or choice["finish_reason"]]
    _wait_until_idle(server)
    return times[0] - start, times[-1] - times[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--model", type=Path)
    options = parser.parse_args()
    path, context = options.model or granite(), options.tokens + 1024
    with Model(path, vocabulary_only=True) as model:
        prompt = model.tokenise(long_texts()[:1])[: options.tokens]
    sparse = ["--attention", "sparse"]
    kinds = {
        "exact": [],
        "sparse": sparse,
        "a quarter in RAM": [*sparse, "--memory", f"{_least_memory(path, context)}B"],
    }
    with ExitStack() as running:
        setup, started = servers.Setup(path, default_threads(), context), {}
        for name, flags in kinds.items():
            started[name] = running.enter_context(servers.ours(setup, ["--context", context, *flags]))
            watch.wait_until_filled(started[name])
            # So that all kernels are compiled.
            _complete(started[name], prompt[-100:], 2)
        prompt_seconds, speeds = dict.fromkeys(kinds, 0.0), {name: list[float]() for name in kinds}
        for end in range(TURN_TOKENS, len(prompt) + TURN_TOKENS, TURN_TOKENS):
            for name, server in started.items():
                prompt_seconds[name] += _complete(server, prompt[:end], 1)[0]
            print(end, {name: round(seconds, 1) for name, seconds in prompt_seconds.items()}, flush=True)
        for seed in range(ANSWERS):
            for name, server in started.items():
                speeds[name].append((ANSWER_TOKENS - 1) / _complete(server, prompt, ANSWER_TOKENS, seed)[1])
        for name, server in started.items():
            ratios = [ours / exact for ours, exact in zip(speeds[name], speeds["exact"], strict=True)]
            status = get_json(f"{server.url}/edgeserve/status")
            print(
                f"{name}: prompt {len(prompt) / prompt_seconds[name]:.0f} tok/s,",
                f"{prompt_seconds['exact'] / prompt_seconds[name]:.2f}x;",
                f"decode {statistics.median(speeds[name]):.1f} tok/s,",
                f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f});",
                f"{server.resident_bytes() / 1e6:.0f} MB resident; on SSD only:",
                f"{status['pages']['spilled_bytes'] / 1e6:.0f} MB of KV,",
                f"{status['store']['ssd_bytes'] / 1e6:.0f} MB of experts",
            )


if __name__ == "__main__":
    main()
