"""Granite split over two nodes, beside llama-server with ggml-rpc-server: python -m benchmarks.pool_split [RUNS]

The nodes are network namespaces, joined at 1 Gbit/s. They take turns on this machine's cores. Our link has TLS, and
llama-server's has none. llama-server runs at each of several settings, and each figure is set against the best.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks import servers
from benchmarks.baseline import llama_server
from benchmarks.compare import print_row
from benchmarks.wide import granite
from edgeserve.cli.bench.measure import Plan, measure
from edgeserve.engine.child import environment
from edgeserve.engine.threads import default_threads
from tests.api.daemons import eventually
from tests.support.lan import GIGABIT, Host, Lan, pair

PROMPT_TOKENS, GENERATED_TOKENS = 4096, 128
LAYERS, FIRST_REMOTE_LAYER = 24, 12
# llama.cpp gives a worker the last layers and the head. The first setting keeps the head here, as we do.
SETTINGS = ("-fa on -ot ^(output|token_embd)=CPU", "-fa on")


def ours(first: Host, second: Host) -> str:
    threads = "--threads", default_threads()
    split = "--split", f"{second.name}:{FIRST_REMOTE_LAYER}-{LAYERS - 1}"
    daemon = first.up(granite(), *threads, *split, "--speculate", "off")
    pair(daemon, second.up(*threads))
    eventually(lambda: daemon.post().is_success and second.name in daemon.status()["plan"]["nodes"])
    return daemon.url


@contextmanager
def theirs(first: Host, second: Host, flags: str, port: int) -> Iterator[str]:
    """With our own limit on spinning, or each end's idle threads would take the cores from the other."""
    program, threads, settings = llama_server("rpc"), default_threads(), environment(pooled=True)
    worker = program.with_name("ggml-rpc-server"), "-H", second.address, "-p", port, "-t", threads
    second.start(*worker, env=settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    eventually(lambda: f":{port} " in second.run("ss", "-ltn"))
    split = "--rpc", f"{second.address}:{port}", "-ngl", LAYERS - FIRST_REMOTE_LAYER + 1
    options = "-m", granite(), "-t", threads, "-c", PROMPT_TOKENS + 2 * GENERATED_TOKENS, "-np", 1, "--cache-ram", 0
    with ExitStack() as running:
        with first.entered():
            server = running.enter_context(servers.running([program, *options, *split, *flags.split()], settings))
        yield first.reach(server.url)


def main(runs: int = 3) -> None:
    llama_server("rpc")
    with tempfile.TemporaryDirectory() as folder, Lan(Path(folder), GIGABIT) as lan:
        first, second = lan.host("ash"), lan.host("birch")
        urls = [ours(first, second)]
        urls += [lan.enter_context(theirs(first, second, flags, port)) for port, flags in enumerate(SETTINGS, 50052)]
        [result] = measure(urls, Plan([PROMPT_TOKENS], GENERATED_TOKENS, runs))["results"]
    print(f"Granite, layers {FIRST_REMOTE_LAYER}-{LAYERS - 1} on a peer, {default_threads()} threads, {runs} runs")
    size = result["runs"][0][0]["prompt_tokens"]
    print_row(SETTINGS, f"prompt of {size}", result, "prompt_speed")
    print_row(SETTINGS, f"decode after {size}", result, "decode_speed")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
