"""One long answer under sliding attention: python -m benchmarks.sliding [--window N] [--tokens N] [--threads N]

It compares the answer's last stretch with the one at the window's end. A machine's speed drifts in the minutes between
them, so the answer's beginning is then sent as a prompt, to time the window's end again. The whole answer, sent as a
prompt, gives the speed of exact attention.
"""

import argparse
import time
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from benchmarks import servers, watch
from benchmarks.wide import granite
from edgeserve.daemon.access.client import stream_chat
from edgeserve.engine.sliding import USUAL_WINDOW
from edgeserve.engine.threads import default_threads

QUESTION = {"role": "user", "content": "Write a long history of navigation at sea, century by century."}
# The longest step in which tokens are dropped, so every stretch reads as many cells.
STRETCH_TOKENS = 256


class Mark(NamedTuple):
    tokens: int
    seconds: float
    resident_bytes: int
    # Since the mark before.
    text: str


def _marks(server: servers.Server, messages: list[dict[str, str]], tokens: int) -> Iterator[Mark]:
    """At the first token, after each stretch, and at the last. Log probabilities tell how many tokens a chunk has."""
    body: dict[str, Any] = {"messages": messages, "max_tokens": tokens, "seed": 1, "ignore_eos": True, "logprobs": True}
    count, due, text = 0, 1, ""
    for chunk in stream_chat(server.url, body):
        for choice in chunk["choices"]:
            text += choice["delta"].get("content") or ""
            count += len((choice.get("logprobs") or {}).get("content") or ())
            if choice["finish_reason"] or due <= count < tokens:
                yield Mark(count, time.perf_counter(), server.resident_bytes(), text)
                due, text = (count // STRETCH_TOKENS + 1) * STRETCH_TOKENS, ""


def _speed(name: str, start: Mark, end: Mark) -> float:
    speed = (end.tokens - start.tokens) / (end.seconds - start.seconds)
    print(f"{name}: {speed:.1f} tok/s, {end.resident_bytes / 1e6:.0f} MB", flush=True)
    return speed


def _exact_speed(server: servers.Server, marks: list[Mark]) -> float:
    """After that text. A prompt is never cut."""
    answer = {"role": "assistant", "content": "".join(mark.text for mark in marks)}
    start, end = _marks(server, [QUESTION, answer, {"role": "user", "content": "Go on."}], STRETCH_TOKENS)
    return _speed(f"exact, after {marks[-1].tokens}", start, end)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--window", type=int, default=USUAL_WINDOW)
    parser.add_argument("--tokens", type=int, default=16000)
    parser.add_argument("--threads", type=int, default=default_threads())
    options = parser.parse_args()
    full, stretches = (-(-count // STRETCH_TOKENS) for count in (options.window, options.tokens))
    if stretches <= full:
        parser.error(f"--tokens must pass the window by {STRETCH_TOKENS}")
    flags = ["--attention", "sliding", "--window", options.window, "--cache", "off"]
    with servers.ours(servers.Setup(granite(), options.threads, context=0), flags) as server:
        watch.wait_until_filled(server)
        speeds, marks = [], list[Mark]()
        for start, end in pairwise(_marks(server, [QUESTION], stretches * STRETCH_TOKENS)):
            speeds.append(_speed(f"up to {end.tokens}", start, end))
            marks = [*(marks or [start]), end]
        again, exact = _exact_speed(server, marks[: full + 1]), _exact_speed(server, marks[:-1])
    last, memory = speeds[-1], marks[-1].resident_bytes / marks[full + 1].resident_bytes
    print(
        f"The last stretch has {last / speeds[full]:.2f}x the speed and {memory:.2f}x the memory of the window's end,"
    )
    print(f"{last / again:.2f}x the speed of the window's end when timed again, and {last / exact:.2f}x that of exact.")


if __name__ == "__main__":
    main()
