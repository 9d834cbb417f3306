"""The decode speed that `edgeserve plan` predicts, beside the speed that a client then sees."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from itertools import count, product
from pathlib import Path
from typing import Any

from benchmarks import servers, watch
from benchmarks.wide import granite, memory_for
from edgeserve.cli.bench import measure as bench_measure
from edgeserve.cli.bench.text import prompt
from edgeserve.home import home

# With the answer, about the context for which a plan gives its speed.
PROMPT_WORDS, GENERATED_TOKENS = 300, 96
MOST_SECONDS_TO_LEARN = 60


def _plan(model: Path, memory: str, kernel_cache: Path) -> dict[str, Any]:
    command: list[Any] = [servers.EDGESERVE, "plan", model, "--memory", memory, "--json"]
    return json.loads(subprocess.check_output(command, env=os.environ | {"EDGESERVE_KERNEL_CACHE": str(kernel_cache)}))


def _speed(server: servers.Server, variant: int) -> float:
    answer = bench_measure.Server.at(server.url).ask(prompt(PROMPT_WORDS, variant), GENERATED_TOKENS)
    return bench_measure.speeds([answer]).decode_speed


def _teach(server: servers.Server, profile: Path) -> None:
    """Keeps the server decoding until it has corrected its profile."""
    start = time.time()
    for variant in count(1):
        _speed(server, variant)
        if any(file.stat().st_mtime > start for file in profile.glob("*.json")):
            return
        if time.time() > start + MOST_SECONDS_TO_LEARN:
            sys.exit("The server never corrected its profile.")


def compare(widths: Sequence[int] = (1, 3, 9), shares: Sequence[float] = (1.5, 0.7, 0.35)) -> None:
    """The corrected prediction has seen the answers before the one that is timed, but not that one."""
    cells = [(granite(w), f"{memory_for(granite(w), share)}B") for w, share in product(widths, shares)]
    print("\npredicted: decode in tok/s, from the first measurement alone and after live correction")
    with tempfile.TemporaryDirectory() as folder:
        kernel_cache, errors = Path(folder), []
        if (home() / "kernels").exists():
            shutil.copytree(home() / "kernels", folder, ignore=shutil.ignore_patterns("profile"), dirs_exist_ok=True)
        # The largest first, so that the machine is measured with ample memory and on a large file.
        first_plans = {cell: _plan(*cell, kernel_cache) for cell in sorted(cells, key=lambda cell: -int(cell[1][:-1]))}
        for model, memory in cells:
            first = first_plans[model, memory]
            setup = servers.Setup(model, first["threads"], context=0)
            with servers.ours(setup, ["--memory", memory], kernel_cache) as server:
                watch.wait_until_filled(server)
                _teach(server, kernel_cache / "profile")
                plans = first, _plan(model, memory, kernel_cache)
                measured, cached = _speed(server, 0), watch.cached_share(server)
            speeds = [plan["short"]["decode"]["tokens_per_s"] for plan in plans]
            errors.append([speed / measured - 1 for speed in speeds])
            predicted = ", ".join(f"{speed:.1f} ({speed / measured - 1:+.0%})" for speed in speeds)
            print(f"{model.name}, {cached:.0%} in RAM: measured {measured:.1f}, predicted {predicted}", flush=True)
    worst = [max(map(abs, column)) for column in zip(*errors, strict=True)]
    print(f"largest error: {worst[0]:.0%} at first, {worst[1]:.0%} after correction")
