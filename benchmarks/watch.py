"""Watches a server while it works: its stream of tokens, its expert cache and its memory."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from itertools import pairwise
from typing import Any, NamedTuple

import psutil

from benchmarks.servers import Server
from edgeserve.cli.bench.measure import SAMPLING
from edgeserve.daemon.access.client import get_json, stream_chat

now = time.perf_counter


class Stream:
    """When each chunk of text came. A chunk is one token, up to about 30 a second."""

    def __init__(self) -> None:
        self.arrivals: list[float] = []
        self.text = ""

    def speed_over(self, seconds: float) -> float:
        """Waits for that long."""
        start = now()
        time.sleep(seconds)
        arrivals = [arrival for arrival in self.arrivals if arrival >= start]
        return (len(arrivals) - 1) / (arrivals[-1] - arrivals[0]) if len(arrivals) > 1 else len(arrivals) / seconds

    def longest_pause(self) -> float:
        return max(later - earlier for earlier, later in pairwise([*self.arrivals, now()]))


class Sample(NamedTuple):
    at: float
    value: int


@contextmanager
def _beside(work: Callable[[threading.Event], None], has_begun: Callable[[], object]) -> Iterator[None]:
    """Runs the work in a thread until the event is set, and raises what it raises."""
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work, stop)
        try:
            while not has_begun() and not running.done():
                time.sleep(0.005)
            if not running.done():
                yield
        finally:
            stop.set()
            running.result()


@contextmanager
def streaming(server: Server, text: str, **sampling: object) -> Iterator[Stream]:
    """Enters at the first token. The answer must go on until the block ends."""
    stream, body = Stream(), {"messages": [{"role": "user", "content": text}]} | SAMPLING | sampling

    def receive(stop: threading.Event) -> None:
        with closing(stream_chat(server.url, body)) as chunks:  # type: ignore[type-var]
            for chunk in chunks:
                if stop.is_set():
                    return
                for piece in filter(None, (choice["delta"].get("content") for choice in chunk["choices"])):
                    stream.arrivals.append(now())
                    stream.text += piece
        raise RuntimeError("The stream ended before the measurement did.")

    with _beside(receive, lambda: stream.arrivals):
        yield stream


@contextmanager
def sampling(read: Callable[[], int], every_seconds: float) -> Iterator[list[Sample]]:
    samples: list[Sample] = []

    def sample(stop: threading.Event) -> None:
        while not stop.wait(every_seconds):
            samples.append(Sample(now(), read()))

    with _beside(sample, lambda: samples):
        yield samples


def resident_bytes_of_all_servers() -> int:
    """Of every process under this one, so that a server is seen from its very start."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            # Between fork and exec, a child shows its parent's memory as its own.
            if process.cmdline() != psutil.Process(process.ppid()).cmdline():
                total += process.memory_info().rss
    return total


def store_of(server: Server) -> dict[str, Any]:
    return get_json(f"{server.url}/edgeserve/status")["store"]


def cached_share(server: Server) -> float:
    store = store_of(server)
    return store["ram_bytes"] / max(1, store["ram_bytes"] + store["ssd_bytes"])


def wait_until_filled(server: Server) -> None:
    """The cache fills in the background after a start."""
    earlier = -1.0
    while (share := cached_share(server)) > earlier + 0.005:
        earlier = share
        time.sleep(1)
