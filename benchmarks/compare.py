"""edgeserve beside llama-server, over HTTP: python -m benchmarks.compare [CASE ...]

llama-server runs at each of several settings, and each figure is set against the best of them.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import agent, limits, placement, planner, servers
from benchmarks.wide import granite
from edgeserve.cli.bench.measure import Plan, measure
from edgeserve.engine.threads import default_threads
from edgeserve.home import home
from tests.support import tiny_models

GENERATED_TOKENS = 128
SETTINGS = ("-fa on", "-fa on --no-repack", "-fa off", "-fa off --no-repack")


def _generated(family: str, quant: str, **shape: int) -> Callable[[], Path]:
    def build() -> Path:
        path = home() / "benchmarks" / f"{family}-{quant}.gguf"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            tiny_models.build(family, path.with_suffix(".part"), quant, context=32768, **shape).rename(path)
        return path

    return build


# The real shapes with a twelfth and a sixth of their layers. The vocabularies shrink alike, to keep the head's share.
_QWEN3 = {"width": 2048, "expert_width": 768, "experts": 128, "experts_used": 8, "heads": 32, "kv_heads": 4}
_GPT_OSS = {"width": 2880, "expert_width": 2880, "experts": 32, "experts_used": 4, "heads": 64, "kv_heads": 8}
_qwen3 = _generated("qwen3moe", "Q4_K_M", layers=4, vocabulary_size=12661, head_size=128, **_QWEN3)
_gpt_oss = _generated("gpt-oss", "MXFP4_MOE", layers=4, vocabulary_size=33515, window=128, **_GPT_OSS)


@dataclass(frozen=True)
class Case:
    model: Callable[[], Path]
    prompts: Sequence[int]
    runs: int = 2
    clients: int = 1
    variant: str = "native"
    # Without flash attention a long context is several times slower, so only short ones try that too.
    settings: Sequence[str] = SETTINGS[:2]


CASES = {
    "short": Case(granite, [0, 512], runs=9, settings=SETTINGS),
    "long": Case(granite, [8192]),
    "clients": Case(granite, [2048], runs=1, clients=4),
    "avx2": Case(granite, [512, 8192], runs=1, variant="avx2"),
    "qwen3": Case(_qwen3, [512, 8192], runs=1),
    "gpt-oss": Case(_gpt_oss, [512, 8192], runs=1),
}


def _hardware(setup: servers.Setup) -> limits.Hardware:
    """In a process of its own, since the SIMD layer takes its instruction set when it is imported."""
    command, environment = [sys.executable, "-m", limits.__name__, str(setup.threads)], dict(os.environ)
    if setup.variant != "native":
        environment |= {"EDGESERVE_INSTRUCTION_SET": setup.variant}
    return limits.Hardware(**json.loads(subprocess.check_output(command, env=environment)))


def compare(name: str, case: Case) -> None:
    plan = Plan(case.prompts, GENERATED_TOKENS, case.runs, case.clients)
    context = case.clients * (max(case.prompts) + 2 * GENERATED_TOKENS)
    setup = servers.Setup(case.model(), default_threads(), context, case.clients, case.variant)
    workload, machine = limits.Workload(setup.model), _hardware(setup)
    with ExitStack() as stack:
        running = [stack.enter_context(servers.ours(setup))]
        running += [stack.enter_context(servers.theirs(setup, flags.split())) for flags in case.settings]
        report = measure([server.url for server in running], plan)
        memory = [round(server.resident_bytes() / 1e6) for server in running]
    print(f"\n{name}: {setup.model.name}, {setup.threads} threads, {case.clients} client(s), {case.runs} runs")
    print(f"hardware: {machine.bytes_per_s / 1e9:.0f} GB/s, {machine.byte_products_per_s / 1e9:.0f} G products/s")
    print(f"resident MB: edgeserve {memory[0]}, llama-server {memory[1:]}")
    for result in report["results"]:
        size = result["runs"][0][0]["prompt_tokens"]
        limit = workload.decode_limit(machine, size + GENERATED_TOKENS // 2, case.clients)
        if result["size"]:
            print_row(case.settings, f"prompt of {size}", result, "prompt_speed", workload.prompt_limit(machine, size))
        print_row(case.settings, f"decode after {size}", result, "decode_speed", limit)


def print_row(settings: Sequence[str], label: str, result: dict, speed: str, limit: float = 0) -> None:
    ours, *baselines = ([run[speed] for run in runs] for runs in result["runs"])
    medians = [statistics.median(runs) for runs in baselines]
    best = medians.index(max(medians))
    ratios = [own / other for own, other in zip(ours, baselines[best], strict=True)]
    print(
        f"{label}: {statistics.median(ours):.0f} tok/s against {medians[best]:.1f} ({settings[best]}), "
        f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f}); "
        f"{f'limit {limit:.0f}; ' if limit else ''}all settings {[round(median, 1) for median in medians]}",
        flush=True,
    )


def start_up() -> None:
    setup = servers.Setup(granite(), default_threads(), context=0)
    answers, helps = [], []
    for _ in range(6):
        with servers.ours(setup) as server:
            answers.append(server.seconds_to_answer)
        start = time.perf_counter()
        subprocess.run([servers.EDGESERVE, "--help"], stdout=subprocess.DEVNULL, check=True)
        helps.append(time.perf_counter() - start)
    # The first start may have had kernels to compile.
    for label, seconds in (("warm `up` to its first answer", answers[1:]), ("`--help`", helps[1:])):
        print(f"{label}: {statistics.median(seconds):.2f} s ({min(seconds):.2f}-{max(seconds):.2f})")


def main(names: Sequence[str]) -> None:
    known = {"start": start_up} | {name: partial(compare, name, case) for name, case in CASES.items()}
    known |= placement.CASES | agent.CASES | planner.CASES
    if set(names) - set(known):
        sys.exit(f"The cases are: {', '.join(known)}.")
    for name in names or known:
        known[name]()


if __name__ == "__main__":
    main(sys.argv[1:])
