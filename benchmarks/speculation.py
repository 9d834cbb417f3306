"""Decoding with and without drafts, in turns: python -m benchmarks.speculation [--width N] [KIND ...]

The code to edit is from Python's standard library. Both servers must give the same text.
"""

import argparse
import colorsys
import difflib
import filecmp
import fnmatch
import heapq
import inspect
import queue
import sched
import shutil
import statistics
import textwrap
import time
from collections.abc import Sequence
from contextlib import ExitStack
from operator import sub
from typing import Any, NamedTuple

from benchmarks import servers, watch
from benchmarks.wide import granite, memory_for
from edgeserve.daemon.access.client import get_json, stream_chat
from edgeserve.engine.threads import default_threads


def _edit(change: str, code: Any) -> str:
    source = textwrap.dedent(inspect.getsource(code))
    return f"```python\n{source}```\n{change} Reply with the whole changed code, and nothing else."


PROMPTS = {
    "edits": [
        _edit("Rename the variable `result` to `smallest`.", heapq.nsmallest),
        _edit("Add type annotations to the signature.", queue.Queue.put),
        _edit("Rename the variable `margin` to `common`.", textwrap.dedent),
        _edit("Make `shallow` False by default.", filecmp.cmp),
        _edit("Rename the variable `q` to `events`.", sched.scheduler.run),
        _edit("Raise a TypeError at the start if `word` is None.", difflib.get_close_matches),
    ],
    "snippets": [
        _edit("Rename the variable `result` to `matching`.", fnmatch.filter),
        _edit("Add type annotations to the function.", colorsys.hsv_to_rgb),
        _edit("Rename the parameter `data` to `values`.", statistics.median_low),
        _edit("Raise a TypeError at the start if `text` is None.", textwrap.indent),
        _edit("Remove the comments.", shutil.copymode),
        _edit("Add a docstring.", colorsys.rgb_to_hls),
    ],
    "prose": [
        "Write a short story about a lighthouse keeper who finds a message in a bottle.",
        "Explain to a child why the seasons change.",
        "Write a letter to a friend about a week of walking in the mountains.",
        "What were the causes of the industrial revolution? Answer in an essay.",
        "Describe a busy market in the morning, for a travel magazine.",
        "Argue for and against living in a large city.",
    ],
}
TEMPERATURES = (0, 0.7)


class Ask(NamedTuple):
    kind: str
    prompt: str
    temperature: float
    tokens: int


class Timed(NamedTuple):
    text: str
    tokens: int
    seconds: float
    drafted: int
    accepted: int


class Pair(NamedTuple):
    kind: str
    on: Timed
    off: Timed


def _ask(server: servers.Server, ask: Ask) -> Timed:
    """From the first token to the last."""
    body = {"messages": [{"role": "user", "content": ask.prompt}], "temperature": ask.temperature, "seed": 1}
    pieces, arrivals, before = [], [], _drafts(server)
    for chunk in stream_chat(server.url, body | {"max_tokens": ask.tokens, "stream_options": {"include_usage": True}}):
        for choice in chunk["choices"]:
            if (piece := choice["delta"].get("content")) or choice["finish_reason"]:
                pieces.append(piece or "")
                arrivals.append(time.perf_counter())
    drafts = map(sub, _drafts(server), before)
    return Timed("".join(pieces), chunk["usage"]["completion_tokens"] - 1, arrivals[-1] - arrivals[0], *drafts)


def _drafts(server: servers.Server) -> tuple[int, int]:
    drafts = get_json(f"{server.url}/edgeserve/status")["drafts"]
    return drafts["drafted"], drafts["accepted"]


def _speed(answers: Sequence[Timed]) -> float:
    return sum(answer.tokens for answer in answers) / sum(answer.seconds for answer in answers)


def _round(
    setup: servers.Setup, flags: dict[str, list[object]], modes: Sequence[str], asks: Sequence[Ask]
) -> list[Pair]:
    """On a fresh pair of servers, which are started in that order and take turns at going first."""
    with ExitStack() as stack:
        running = {
            mode: stack.enter_context(servers.ours(setup, [*flags[mode], "--speculate", mode])) for mode in modes
        }
        for server in running.values():
            watch.wait_until_filled(server)
        pairs = []
        for number, ask in enumerate(asks):
            answers = {mode: _ask(running[mode], ask) for mode in modes[:: -1 if number % 2 else 1]}
            pairs.append(Pair(ask.kind, answers["auto"], answers["off"]))
        return pairs


def _report(kind: str, pairs: Sequence[Pair]) -> None:
    on, off = [pair.on for pair in pairs], [pair.off for pair in pairs]
    ratios = [_speed([pair.on]) / _speed([pair.off]) for pair in pairs]
    print(
        f"{kind}: {_speed(on):.1f} tok/s against {_speed(off):.1f}, {_speed(on) / _speed(off):.2f}x; by answer, a "
        f"median of {statistics.median(ratios):.2f}x ({', '.join(f'{ratio:.2f}' for ratio in ratios)}); "
        f"{sum(a.accepted for a in on)} of {sum(a.drafted for a in on)} drafted tokens accepted, among "
        f"{sum(a.tokens for a in on)}; {sum(p.on.text == p.off.text for p in pairs)} of {len(pairs)} texts are the same"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", default=list(PROMPTS), help=", ".join(PROMPTS))
    parser.add_argument("--width", type=int, default=1, help="how many times as wide Granite's experts are")
    parser.add_argument("--count", type=int, default=6, choices=range(1, 7), help="how many prompts of each kind")
    parser.add_argument("--tokens", type=int, default=400, help="the most in an answer")
    parser.add_argument("--share", type=float, help="of the experts that RAM is to hold")
    parser.add_argument("--draft-model", action="store_true", help="draft with Granite at its own width, too")
    options = parser.parse_args()
    if set(options.kinds) - set(PROMPTS):
        parser.error(f"the kinds are: {', '.join(PROMPTS)}")
    setup = servers.Setup(granite(options.width), default_threads(), context=0)
    # Pages that one server saves after an answer would slow the other's.
    shared: list[object] = ["--cache", "off"]
    if options.share:
        shared += ["--memory", f"{memory_for(setup.model, options.share)}B", "--context", "2k"]
    flags = {"off": shared, "auto": shared + ["--draft-model", granite()] * options.draft_model}
    pairs = []
    # A process is a little faster or slower for as long as it lives, so each half of the prompts has its own servers.
    for half, modes in enumerate([("off", "auto"), ("auto", "off")][: options.count]):
        asks = [
            Ask(kind, PROMPTS[kind][number], TEMPERATURES[number // 2 % 2], options.tokens)
            for kind in options.kinds
            for number in range(half, options.count, 2)
        ]
        pairs += _round(setup, flags, modes, asks)
    for kind in options.kinds:
        _report(kind, [pair for pair in pairs if pair.kind == kind])


if __name__ == "__main__":
    main()
