"""Models that do not fit in memory, and memory that gives way. Linux only. `make bench CASES=half` runs one case."""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from benchmarks import ballast, predictions, servers, watch
from benchmarks.wide import forget, granite, memory_for
from edgeserve.cli.bench import measure as bench_measure
from edgeserve.cli.bench.text import prompt
from edgeserve.daemon.access.client import stream_chat
from edgeserve.engine.threads import default_threads
from edgeserve.placement.memory.machine import SystemMemory, system_memory
from edgeserve.placement.profile import disk
from edgeserve.placement.shape.reading import read_shape
from edgeserve.sizes import describe_bytes

WARM_UP, *TASKS = (
    "Explain to a child why the sky is blue, at length.",
    "Write a long story about a lighthouse keeper who finds a locked box.",
    "Write a Python program that finds the shortest path through a maze, and explain each step.",
)
# Repacking would copy the weights out of the mapped file. With one large batch, a prompt reads each expert once.
SETTINGS = ("-lm mmap --no-repack -fa on -ub 2048", "-lm mmap --no-repack -fa on")
# Short answers, since rounding may tip a close choice of words in a long one.
QUESTIONS = (
    "What is the capital of France? Answer in one word.",
    "What is 12 + 30? Answer with the number only.",
    "Complete the sequence with one word: Monday, Tuesday, Wednesday,",
)


def _setup(width: int) -> servers.Setup:
    return servers.Setup(granite(width), default_threads(), context=2560)


def _words_for(tokens: int) -> int:
    """Counted by the narrow model, which is quick. Its run also leaves the kernels compiled."""
    with servers.ours(_setup(1)) as server:
        client = bench_measure.Server.at(server.url)
        return bench_measure.calibrate(lambda words: client.ask(prompt(words, 0), 1).prompt_tokens, tokens)


def _prompt_speed(server: servers.Server, words: int) -> float:
    answer = bench_measure.Server.at(server.url).ask(prompt(words, 1), 1)
    return (answer.prompt_tokens - answer.cached_tokens) / (answer.finished - answer.sent)


def _decode(server: servers.Server, seconds: float, missed_bytes: Callable[[], int]) -> tuple[float, float]:
    """Tokens a second, and bytes missed a second, from the first token on."""
    with watch.streaming(server, WARM_UP):
        time.sleep(seconds)
    speeds, miss_rates = [], []
    for task in TASKS:
        with watch.streaming(server, task) as stream:
            before, start = missed_bytes(), watch.now()
            speeds.append(stream.speed_over(seconds))
            miss_rates.append((missed_bytes() - before) / (watch.now() - start))
    return statistics.mean(speeds), statistics.mean(miss_rates)


def half(width: int = 9, seconds: float = 10) -> None:
    setup, words = _setup(width), _words_for(2048)
    forget(setup.model)
    # A little under half, since the cache also borrows working memory.
    with ballast.leaving(memory_for(setup.model, 0.465)):
        free = describe_bytes(system_memory().available_bytes)
        print(f"\nhalf: {setup.model.name} of {describe_bytes(setup.model.stat().st_size)}, with {free} free")
        with servers.ours(setup) as server:
            watch.wait_until_filled(server)
            decode, miss_rate = _decode(server, seconds, lambda: watch.store_of(server)["missed_bytes"])
            cached, ours = watch.cached_share(server), (decode, _prompt_speed(server, words))
        disk_rate = max(disk.measure(setup.model, seconds=4).values())
        print(f"edgeserve has {cached:.0%} of the experts in RAM, and misses {miss_rate / decode / 1e6:.0f} MB a token")
        print(f"decode is {miss_rate / disk_rate:.0%} of what {disk_rate / 1e9:.2f} GB/s of disk allow", flush=True)
        theirs = []
        for flags in SETTINGS:
            forget(setup.model)
            with servers.theirs(setup, flags.split()) as server:
                theirs.append((_decode(server, seconds, lambda: 0)[0], _prompt_speed(server, words)))
    for label, own, others in zip(("decode", "prompt of 2,048"), ours, zip(*theirs, strict=True), strict=True):
        best = max(others)
        print(
            f"{label}: {own:.1f} tok/s against {best:.1f} ({SETTINGS[others.index(best)]}), {own / best:.2f}x; "
            f"all settings {[round(speed, 1) for speed in others]}",
            flush=True,
        )


def _answers(server: servers.Server) -> list[str]:
    def answer(question: str) -> str:
        body = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 16}
        choices = (choice for chunk in stream_chat(server.url, body) for choice in chunk["choices"])
        return "".join(choice["delta"].get("content") or "" for choice in choices)

    return list(map(answer, QUESTIONS))


def huge(width: int | None = None) -> None:
    with servers.ours(_setup(1)) as server:
        expected = _answers(server)
    ram = psutil.virtual_memory().total
    setup = _setup(width or (ram // read_shape(granite()).expert_bytes + 1) | 1)
    try:
        print(f"\nhuge: {describe_bytes(setup.model.stat().st_size)} on a machine with {describe_bytes(ram)} of RAM")
        forget(setup.model)
        with servers.ours(setup) as server:
            print(f"ready in {server.seconds_to_ready:.1f} s, first answer after {server.seconds_to_answer:.1f} s")
            for wide, narrow in zip(_answers(server), expected, strict=True):
                print(f"{wide!r}: {'as the narrow model' if wide == narrow else f'NOT {narrow!r}'}", flush=True)
    finally:
        setup.model.unlink()


def bound(width: int = 3, memory_bytes: int = 1_200_000_000, tokens: int = 4096) -> None:
    """The first start also compiles the kernels and measures the machine."""
    setup, words = _setup(width), _words_for(tokens)
    print(f"\nbound: {setup.model.name} with --memory {describe_bytes(memory_bytes)}, {tokens} + 128 tokens")
    with tempfile.TemporaryDirectory() as kernel_cache:
        for label in ("first start", "second start"):
            with (
                watch.sampling(watch.resident_bytes_of_all_servers, 0.01) as samples,
                servers.ours(setup, ["--memory", f"{memory_bytes}B"], Path(kernel_cache)) as server,
            ):
                watch.wait_until_filled(server)
                bench_measure.Server.at(server.url).ask(prompt(words, 1), 128)
            peak = max(sample.value for sample in samples)
            print(
                f"{label}: at most {peak / 1e6:.0f} MB ({peak / memory_bytes:.1%}) in {len(samples)} samples",
                flush=True,
            )


def pressure(width: int = 9, seconds: float = 8) -> None:
    """All the experts just fit, until another program takes half of the memory that was free before the start."""
    setup = _setup(width)
    with ballast.leaving(memory_for(setup.model, 1.1)):
        taken = system_memory().available_bytes // 2
        print(f"\npressure: {setup.model.name}; another program takes {describe_bytes(taken)}")
        with servers.ours(setup) as server:
            watch.wait_until_filled(server)
            with watch.streaming(server, TASKS[0]) as stream:
                _squeeze(server, stream, taken, seconds)
                print(f"the stream went on; its longest pause was {stream.longest_pause():.2f} s", flush=True)


def _squeeze(server: servers.Server, stream: watch.Stream, taken_bytes: int, seconds: float) -> None:
    def report(label: str) -> None:
        speed, cached, resident = stream.speed_over(seconds), watch.cached_share(server), server.resident_bytes()
        print(f"{label}: {speed:.1f} tok/s, {cached:.0%} of the experts in RAM, {describe_bytes(resident)} resident")

    report("before")
    memory, held, full = system_memory(), server.resident_bytes(), watch.cached_share(server)
    # All that was taken, but for what was free beyond the reserve. A twentieth is allowed for noise.
    left = SystemMemory(memory.total_bytes, memory.available_bytes - taken_bytes).room_bytes(held) + taken_bytes // 20
    if left >= held:
        sys.exit("So much memory is free that edgeserve would not have to give way.")
    with watch.sampling(server.resident_bytes, 0.05) as samples:
        start = watch.now()
        with ballast.holding(taken_bytes):
            end = watch.now()
            time.sleep(2)
            report("during")
            given = next((sample.at for sample in samples if sample.value <= left), None)
    outcome = f"was down to {describe_bytes(left)} after {given - start:.1f} s" if given else "did NOT give way"
    print(f"the other program had it all after {end - start:.1f} s; edgeserve {outcome}")
    freed = watch.now()
    while watch.cached_share(server) < 0.97 * full and watch.now() < freed + 60:
        time.sleep(0.5)
    report(f"from {watch.now() - freed:.0f} s after")


CASES: dict[str, Callable[[], None]] = {
    "half": half,
    "huge": huge,
    "bound": bound,
    "pressure": pressure,
    "predicted": predictions.compare,
}
