"""What an open `edgeserve top` costs: python -m benchmarks.dashboard [GGUF] [PAIRS]

It runs on a terminal of 160x50 with true colour, whose output is thrown away. So a terminal program's drawing is not
counted. Answers with and without it take turns, and each pair in the other order than the last.
"""

import fcntl
import os
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

import httpx
import psutil

from benchmarks.servers import EDGESERVE, Setup, ours
from benchmarks.wide import granite
from edgeserve.engine.threads import default_threads

ROWS, COLUMNS = 50, 160
# An answer must last 4 s, in which the map is drawn once.
TOKENS, IDLE_SECONDS = 220, 8


@contextmanager
def dashboard(home: str) -> Iterator[psutil.Process]:
    screen, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
    settings = os.environ | {"EDGESERVE_HOME": home, "TERM": "xterm-256color", "COLORTERM": "truecolor"}
    top = subprocess.Popen([EDGESERVE, "top"], stdin=terminal, stdout=terminal, stderr=terminal, env=settings)
    os.close(terminal)
    shown = b""
    while b"layer 0" not in shown:
        shown += os.read(screen, 2**16)
    with subprocess.Popen(["cat"], stdin=screen, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), top:
        try:
            time.sleep(0.3)
            yield psutil.Process(top.pid)
        finally:
            os.write(screen, b"q")
            os.close(screen)


@contextmanager
def share_of_a_core(processes: Sequence[psutil.Process], shares: list[float]) -> Iterator[None]:
    def used() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before, start = used(), time.perf_counter()
    yield
    shares.append((used() - before) / (time.perf_counter() - start))


def decode_speed(client: httpx.Client) -> float:
    body = {"prompt": "Once upon a time", "max_tokens": TOKENS, "ignore_eos": True, "seed": 1, "stream": True}
    with client.stream("POST", "/v1/completions", json=body) as answer:
        times = [time.perf_counter() for _ in answer.raise_for_status().iter_raw()]
    return TOKENS / (times[-1] - times[0])


def main(model: str = "", pairs: str = "8") -> None:
    setup = Setup(Path(model) if model else granite(), default_threads(), 4096)
    speeds: dict[bool, list[float]] = {False: [], True: []}
    busy: dict[bool, list[float]] = {False: [], True: []}
    idle: dict[bool, list[float]] = {False: [], True: []}
    with (
        tempfile.TemporaryDirectory() as home,
        ours(setup, own_home=home) as server,
        httpx.Client(base_url=server.url, trust_env=False, timeout=600) as client,
    ):
        decode_speed(client)
        for pair in range(int(pairs)):
            for is_open in (bool(pair % 2), not pair % 2):
                with dashboard(home) if is_open else nullcontext() as top:
                    # So that both answers follow a rest.
                    time.sleep(0 if top else 0.3)
                    with share_of_a_core([server.process, *filter(None, [top])], busy[is_open]):
                        speeds[is_open].append(decode_speed(client))
            print(f"{speeds[False][-1]:.1f} closed, {speeds[True][-1]:.1f} open", file=sys.stderr)
        family = [server.process, *server.process.children(recursive=True)]
        for is_open in (True, False):
            with (
                dashboard(home) if is_open else nullcontext() as top,
                share_of_a_core([*family, *filter(None, [top])], idle[is_open]),
            ):
                time.sleep(IDLE_SECONDS)
    ratios = [opened / closed for opened, closed in zip(speeds[True], speeds[False], strict=True)]
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    print(f"{'':<44}{'closed':>8}{'open':>8}")
    for name, figures, form in (
        ("decode, tok/s", speeds, ".1f"),
        ("daemon and dashboard, of a core, decoding", busy, ".1%"),
        ("all processes, of a core, idle", idle, ".1%"),
    ):
        print(f"{name:<44}" + "".join(f"{statistics.mean(figures[is_open]):>8{form}}" for is_open in (False, True)))
    print(f"Decoding, open over closed: {statistics.mean(ratios):.3f} ± {error:.3f} (standard error, {pairs} pairs)")


if __name__ == "__main__":
    main(*sys.argv[1:])
