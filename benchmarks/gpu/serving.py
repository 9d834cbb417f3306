"""Both servers on a GPU, and how fast they are there."""

import json
import os
import random
import string
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import servers, watch
from benchmarks.gpu.machines import Gpu, Machine
from benchmarks.gpu.sweep import Case, Result, Trial
from edgeserve.cli.bench import measure as bench_measure
from edgeserve.daemon.access.client import get_json
from edgeserve.engine.threads import default_threads

CONTEXT_TOKENS = 8192
# Enough to fill the largest cache, before which llama.cpp leaves the CPU no misses.
_WARM_UP_ANSWERS, _ANSWERS = 2, 5
# About as many tokens as Granite's trace has.
_TRACED_ANSWERS = 13
# So few that llama-server computes the prompt as it does an answer, which is quick.
_SHORT_PROMPT_TOKENS = 12


def text(tokens: int, seed: object) -> str:
    """Of that many tokens. Each seed leads to another answer."""
    letters = random.Random(str(seed))
    return "".join(f" {letters.choice(string.ascii_lowercase)}" for _ in range(tokens))


def _setup(machine: Machine, model: Path) -> servers.Setup:
    return servers.Setup(model, default_threads(), CONTEXT_TOKENS, program=machine.llama_server())


def layers_on_gpu(server: servers.Server) -> int:
    return sum(len(gpu["layers"]) for gpu in get_json(f"{server.url}/edgeserve/status")["gpus"])


@contextmanager
def ours(machine: Machine, model: Path, gpu: Gpu, cap_bytes: int) -> Iterator[tuple[servers.Server, str]]:
    """With its home. Its last status and its logs are kept."""
    flags = ["--gpus", gpu.name, "--gpu-memory", f"{cap_bytes}B", "--context", CONTEXT_TOKENS]
    kernels = Path(os.environ["EDGESERVE_KERNEL_CACHE"])
    with tempfile.TemporaryDirectory(dir=machine.folder) as home, (machine.reports / "edgeserve.log").open("a") as log:
        print(f"\n=== {model.name} at {cap_bytes} bytes", file=log)
        try:
            with servers.ours(_setup(machine, model), flags, kernels, home) as server:
                if not layers_on_gpu(server):
                    raise RuntimeError("edgeserve does not use the GPU: errors.log has its log.")
                watch.wait_until_filled(server)
                yield server, home
                print(json.dumps(get_json(f"{server.url}/edgeserve/status")), file=log)
        finally:
            log.writelines(path.read_text(errors="replace") for path in Path(home).rglob("*.log"))


def _measure(machine: Machine, server: servers.Server, gpu: Gpu, trial: Trial, answers: int) -> Result:
    client = bench_measure.Server.at(server.url)
    given = [client.ask(text(_SHORT_PROMPT_TOKENS, seed), machine.answer_tokens) for seed in range(answers)]
    decode = tuple(bench_measure.speeds([answer]).decode_speed for answer in given[_WARM_UP_ANSWERS:_ANSWERS])
    if not trial.with_prompt:
        return Result(trial, decode, (), gpu.used_bytes())
    # The first large batch loads kernels, and maps the experts that no answer has used.
    client.ask(text(machine.prompt_tokens // 8, "warm-up"), 1)
    # With the template, it must not spill into one more batch.
    answer = client.ask(text(machine.prompt_tokens - 32, "long"), 1)
    prompt = (answer.prompt_tokens - answer.cached_tokens) / (answer.finished - answer.sent)
    return Result(trial, decode, (prompt,), gpu.used_bytes())


def run(machine: Machine, case: Case, trial: Trial, trace: Path | None = None) -> Result:
    """Every trial gets the same prompts. llama.cpp's expert cache can write the routing of more answers to `trace`."""
    model = case.recipe.path(machine.models)
    with machine.open_gpu(case.cap_bytes) as gpu:
        if trial.kind == "edgeserve":
            with ours(machine, model, gpu, case.cap_bytes) as (server, _):
                return _measure(machine, server, gpu, trial, _ANSWERS)
        flags = [*gpu.llama_server_flags, *trial.flags.split()]
        environment = {"LLAMA_MOE_CACHE_TRACE": str(trace)} if trace else {}
        with servers.theirs(_setup(machine, model), flags, **environment) as server:
            return _measure(machine, server, gpu, trial, _TRACED_ANSWERS if trace else _ANSWERS)
