"""A prompt that one node has computed, sent to another: two daemons in network namespaces, on a shaped link.

    python -m benchmarks.pool_pages GGUF [fast] [slow] [--kv-codec on]

Each node first computes a prompt of its own, which is the time to beat, and is then sent the other's.
`fast` is 10 Gbit/s, where the first token must come 10 times sooner. `slow` is 100 Mbit/s, where it must come no later
than by computing all or by fetching all. With the codec, it must come sooner than by computing.
Both nodes use all of this machine's cores, and start with the codebooks
of your own home, so that they need not calibrate.
"""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import watch
from edgeserve.cli.bench.text import prompt
from edgeserve.home import home
from tests.api.daemons import Daemon, eventually, user
from tests.support import lan

WIRES = {"fast": lan.TEN_GIGABIT, "slow": lan.HUNDRED_MEGABIT}
LEAST_GAIN, TOLERANCE = 10, 1.05


class Start(NamedTuple):
    seconds: float
    tokens: int
    cached: int


def _start(daemon: Daemon, text: str) -> Start:
    began = watch.now()
    body = {"messages": user(text), "max_tokens": 1}
    usage = daemon.http.post("/v1/chat/completions", json=body, timeout=600).raise_for_status().json()["usage"]
    return Start(watch.now() - began, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"])


def _words_for(daemon: Daemon, tokens: int) -> int:
    body = {"model": "", "messages": user(prompt(tokens, 0))}
    return tokens * tokens // daemon.http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]


def _saved_bytes(daemon: Daemon) -> int:
    """Once no more are being written."""
    before = -1
    while (size := sum(path.stat().st_size for path in daemon.home.path.glob("cache/*.page"))) != before:
        before = size
        time.sleep(2)
    return size


def _pause(holder: Any, asker: Daemon, text: str) -> None:
    asker.home.run("cache", "clear")
    with watch.streaming(holder, "Write a long story.") as stream:
        time.sleep(1)
        alone = stream.longest_pause()
        stream.arrivals[:-1] = []
        cached = _start(asker, text).cached
        pause = stream.longest_pause()
    print(
        f"  a holder's stream pauses for at most {pause:.2f} s while {cached} tokens are fetched; {alone:.2f} s alone"
    )


def _case(name: str, options: argparse.Namespace) -> bool:
    wire, met = WIRES[name], True
    flags = [options.model.resolve(), "--split", "none", "--threads", options.threads, "--context", 3 * options.tokens]
    flags += ["--kv-codec", options.kv_codec]
    with tempfile.TemporaryDirectory() as folder, lan.Lan(Path(folder), wire) as network:
        hosts = [network.host(host) for host in ("ash", "birch")]
        for host in hosts if (home() / "codebooks").exists() else []:
            shutil.copytree(home() / "codebooks", host.home.path / "codebooks")
        daemons = [host.up(*flags) for host in hosts]
        lan.pair(*daemons)
        lan.measured(*daemons)
        eventually(lambda: all(any(daemon.home.path.glob("digests/*")) for daemon in daemons))
        words = _words_for(daemons[0], options.tokens)
        texts = [prompt(words, variant) for variant in (1, 2)]
        computed, sizes = [], []
        for daemon, text in zip(daemons, texts, strict=True):
            computed.append(_start(daemon, text))
            sizes.append(_saved_bytes(daemon))
        print(
            f"{name}: {computed[0].tokens} tokens, {sizes[0] / 1e6:.0f} MB, {(wire.bits_per_s or 0) / 1e6:.0f} Mbit/s"
        )
        for daemon, own, text, size in zip(daemons, computed, reversed(texts), reversed(sizes), strict=True):
            pooled, sending = _start(daemon, text), 8 * size / (wire.bits_per_s or 1)
            limit = own.seconds / LEAST_GAIN if name == "fast" else TOLERANCE * min(own.seconds, sending)
            if options.kv_codec == "on":
                limit = own.seconds / TOLERANCE
            met &= pooled.seconds <= limit
            print(
                f"  computed in {own.seconds:.2f} s; all pages need the link for {sending:.2f} s; with "
                f"{pooled.cached} tokens cached it takes {pooled.seconds:.2f} s, {own.seconds / pooled.seconds:.1f} "
                f"times sooner: {'met' if pooled.seconds <= limit else 'NOT met'}",
                flush=True,
            )
            _saved_bytes(daemon)
        if name == "fast":
            _pause(daemons[0], daemons[1], texts[0])
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("cases", nargs="*", default=list(WIRES))
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--kv-codec", default="off", choices=["on", "off"])
    options = parser.parse_args()
    if unknown := set(options.cases) - WIRES.keys():
        parser.error(f"{', '.join(unknown)}: the cases are {' and '.join(WIRES)}")
    met = [_case(name, options) for name in options.cases]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
