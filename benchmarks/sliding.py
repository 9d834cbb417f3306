"""One long answer under sliding attention: python -m benchmarks.sliding [--window N] [--tokens N] [--threads N]

It compares the stretch at the window's end with the last one. Exact attention then goes on from the same text.
"""

import argparse
import time
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import psutil

from benchmarks import servers, watch
from benchmarks.wide import granite
from edgeserve.daemon.access.client import get_json, stream_chat
from edgeserve.engine.sliding import USUAL_WINDOW
from edgeserve.engine.threads import default_threads

QUESTION = {"role": "user", "content": "Write a long history of navigation at sea, century by century."}
STRETCH_TOKENS = 500


class Mark(NamedTuple):
    tokens: int
    seconds: float
    # The engine's own, which other programs change far less than the time that passes.
    cpu_seconds: float
    resident_bytes: int


def _marks(server: servers.Server, messages: list[dict[str, str]], tokens: int, text: list[str]) -> Iterator[Mark]:
    """At the first token and after each stretch. Log probabilities tell how many tokens a chunk has."""
    engine = psutil.Process(get_json(f"{server.url}/edgeserve/status")["engine"]["pid"])
    body: dict[str, Any] = {"messages": messages, "max_tokens": tokens, "seed": 1, "ignore_eos": True, "logprobs": True}
    count, due = 0, 1
    for chunk in stream_chat(server.url, body | {"stream_options": {"include_usage": True}}):
        for choice in chunk["choices"]:
            text.append(choice["delta"].get("content") or "")
            if (count := count + len((choice.get("logprobs") or {}).get("content") or ())) >= due:
                due = (count // STRETCH_TOKENS + 1) * STRETCH_TOKENS
                yield Mark(count, time.perf_counter(), sum(engine.cpu_times()[:2]), server.resident_bytes())
    print(f"{count} of {chunk['usage']['completion_tokens']} tokens seen, after {chunk['usage']['prompt_tokens']}")


def _report(name: str, start: Mark, end: Mark) -> tuple[float, float, float]:
    tokens = end.tokens - start.tokens
    speed, cpu_ms = tokens / (end.seconds - start.seconds), 1e3 * (end.cpu_seconds - start.cpu_seconds) / tokens
    print(f"{name}: {speed:.1f} tok/s, {cpu_ms:.1f} ms of CPU a token, {end.resident_bytes / 1e6:.0f} MB", flush=True)
    return speed, cpu_ms, end.resident_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--window", type=int, default=USUAL_WINDOW)
    parser.add_argument("--tokens", type=int, default=16000)
    parser.add_argument("--threads", type=int, default=default_threads())
    options = parser.parse_args()
    flags = ["--attention", "sliding", "--window", options.window, "--speculate", "off"]
    with servers.ours(servers.Setup(granite(), options.threads, context=0), flags) as server:
        watch.wait_until_filled(server)
        text: list[str] = []
        stretches = {
            end.tokens: _report(f"up to {end.tokens}", start, end)
            for start, end in pairwise(_marks(server, [QUESTION], options.tokens, text))
        }
        first = next(figures for tokens, figures in stretches.items() if tokens >= options.window)
        speed, cpu, memory = (last / before for last, before in zip(stretches[max(stretches)], first, strict=True))
        print(
            f"The last against the window's end: {speed:.2f}x the speed, {cpu:.2f}x the CPU, {memory:.2f}x the memory"
        )
        # A prompt is never cut.
        history = [QUESTION, {"role": "assistant", "content": "".join(text)}, {"role": "user", "content": "Go on."}]
        _report("exact", *_marks(server, history, STRETCH_TOKENS, []))


if __name__ == "__main__":
    main()
