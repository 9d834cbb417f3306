"""Real daemons on a network of namespaces: python -m benchmarks.pool CASE [NUMBER...]

split [WIDTH [RUNS [CONTEXT]]]    two nodes that each hold 55% of a widened Granite's experts, at 1 Gbit/s
slow [WIDTH [RUNS [CONTEXT]]]     the same at 100 Mbit/s with delay
unequal [WIDTH [RUNS [CONTEXT]]]  on that slow link, one such node beside a peer that holds it all
faults [TRIALS]                   a peer is killed, frozen or unplugged in the middle of a stream

The nodes take turns on this machine's cores, and the planner makes its own choices. A context of 0 is the default.
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import pool_faults
from benchmarks.compare import print_row
from benchmarks.wide import granite, memory_for
from edgeserve.cli.bench.measure import Plan, measure
from edgeserve.engine.threads import default_threads
from edgeserve.sizes import describe_bytes
from tests.api.daemons import Daemon, eventually
from tests.support.lan import GIGABIT, SLOW, Lan, Wire, measured, pair

SHARE = 0.55
PROMPT_TOKENS, GENERATED_TOKENS = 128, 96
# Longer than it takes to hash the model, and than the planner waits before a move.
SECONDS_TO_SETTLE = 8


class Nodes:
    def __init__(self, lan: Lan, width: int, context: int) -> None:
        self._lan, self.model = lan, granite(width)
        self._options = [
            "--threads",
            default_threads(),
            "--speculate",
            "off",
            *(["--context", context] if context else []),
        ]
        self._bound = ["--memory", f"{memory_for(self.model, SHARE)}B"]

    def up(self, name: str, bounded: bool = True, with_model: bool = True) -> Daemon:
        return self._lan.host(name).up(*[self.model] * with_model, *self._options, *self._bound * bounded)


@contextmanager
def nodes_on(wire: Wire, width: int, context: int) -> Iterator[Nodes]:
    with tempfile.TemporaryDirectory() as folder, Lan(Path(folder), wire) as lan:
        yield Nodes(lan, width, context)


def join(asked: Daemon, peer: Daemon) -> None:
    """Returns when the plan has stayed the same for a while."""
    pair(asked, peer)
    measured(asked, peer)
    eventually(lambda: asked.status()["pool"]["peers"][0]["memory_bytes"])
    while True:
        asked.post().raise_for_status()
        before = asked.status()["replans"]
        time.sleep(SECONDS_TO_SETTLE)
        if asked.status()["replans"] == before:
            return


def print_plan(asked: Daemon) -> None:
    status = asked.status()
    plan, link = status["plan"], status["pool"]["peers"][0]["link"]
    shares = [f"{'experts ' * each['experts_only']}{each['start']}-{each['stop'] - 1}" for each in plan["shares"]]
    print(
        f"At {link['bytes_per_s'] * 8e-6:.0f} Mbit/s and {link['round_trip_s'] * 1e3:.1f} ms: nodes {plan['nodes']}, "
        f"shares {shares}, context {plan['context_tokens']}, {describe_bytes(plan['expert_bytes']['ssd'])} on SSD "
        f"when that is full, {plan['short']['decode']['tokens_per_s']:.0f} tok/s predicted",
        flush=True,
    )


def compare(pool: Daemon, others: dict[str, Daemon], runs: int) -> None:
    urls = [daemon.url for daemon in (pool, *others.values())]
    [result] = measure(urls, Plan([PROMPT_TOKENS], GENERATED_TOKENS, runs))["results"]
    print_plan(pool)
    own, *theirs = result["runs"]
    for name, its in zip(others, theirs, strict=True):
        for speed in ("decode", "prompt"):
            print_row([name], speed, {"runs": [own, its]}, f"{speed}_speed")


def split(width: int = 3, runs: int = 5, context: int = 4096) -> None:
    with nodes_on(GIGABIT, width, context) as nodes:
        ash, birch = nodes.up("ash"), nodes.up("birch", with_model=False)
        join(ash, birch)
        others = {"one such node": nodes.up("cedar"), "one that holds it all": nodes.up("elm", bounded=False)}
        compare(ash, others, runs)
        for memory in (daemon.status()["memory"] for daemon in (ash, birch)):
            print(f"{describe_bytes(memory['resident_bytes'])} resident, of {describe_bytes(memory['bound_bytes'])}")


def slow(width: int = 3, runs: int = 5, context: int = 4096) -> None:
    with nodes_on(SLOW, width, context) as nodes:
        ash = nodes.up("ash")
        join(ash, nodes.up("birch", with_model=False))
        compare(ash, {"one such node": nodes.up("cedar")}, runs)


def unequal(width: int = 3, runs: int = 5, context: int = 4096) -> None:
    with nodes_on(SLOW, width, context) as nodes:
        ash = nodes.up("ash")
        join(ash, nodes.up("birch", bounded=False))
        compare(ash, {"the better node alone": nodes.up("cedar", bounded=False)}, runs)


if __name__ == "__main__":
    cases = {"split": split, "slow": slow, "unequal": unequal, "faults": pool_faults.main}
    if len(sys.argv) < 2 or sys.argv[1] not in cases:
        sys.exit(__doc__)
    cases[sys.argv[1]](*map(int, sys.argv[2:]))  # type: ignore[operator]
