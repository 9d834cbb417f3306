"""Whether a daemon with the whole GPU free keeps to `--gpu-memory`, also when that is lowered in mid-stream."""

import os
import subprocess
import time

from benchmarks import servers, watch
from benchmarks.gpu import serving
from benchmarks.gpu.machines import Machine
from benchmarks.gpu.results import Finding
from benchmarks.gpu.shapes import Recipe
from edgeserve.cli.bench import measure as bench_measure
from edgeserve.sizes import describe_bytes

_LOWERED, _SECONDS_TO_SHRINK, _PHRASE_LETTERS = 0.8, 60, 16


def _within(label: str, used_bytes: int, cap_bytes: int) -> Finding:
    detail = f"{label} {describe_bytes(used_bytes)} of {describe_bytes(cap_bytes)}"
    return Finding(used_bytes <= cap_bytes, detail)


def _is_varied(answer: str) -> Finding:
    phrases = [answer[start : start + _PHRASE_LETTERS] for start in range(len(answer) - _PHRASE_LETTERS)]
    share = len(set(phrases)) / max(1, len(phrases))
    return Finding(share > 0.9, f"{share:.0%} of the greedy answer's {len(phrases)} phrases are new")


def check(machine: Machine, recipe: Recipe) -> Finding:
    cap = machine.caps_bytes[0]
    with (
        machine.open_gpu(None) as gpu,
        watch.sampling(gpu.used_bytes, 0.25) as samples,
        serving.ours(machine, recipe.path(machine.models), gpu, cap) as (server, home),
    ):
        bench_measure.Server.at(server.url).ask(serving.text(machine.prompt_tokens, 1), 1)
        # It raises if the stream breaks or ends.
        with watch.streaming(server, serving.text(100, 0), temperature=0) as stream:
            lower = int(_LOWERED * gpu.used_bytes())
            command = [str(servers.EDGESERVE), "memory", "--gpu", f"{lower}B"]
            subprocess.run(command, env=os.environ | {"EDGESERVE_HOME": home}, check=True, stdout=subprocess.DEVNULL)
            deadline = time.monotonic() + _SECONDS_TO_SHRINK
            while gpu.used_bytes() > lower and time.monotonic() < deadline:
                time.sleep(0.25)
            deadline, enough = time.monotonic() + _SECONDS_TO_SHRINK, len(stream.text) + 8 * machine.answer_tokens
            while len(stream.text) < enough and time.monotonic() < deadline:
                time.sleep(0.1)
            after, layers = gpu.used_bytes(), serving.layers_on_gpu(server)
            goes_on = Finding(
                len(stream.text) >= enough, f"the stream's longest pause is {stream.longest_pause():.1f} s"
            )
    # A daemon that had left the GPU would be under any cap.
    stays = Finding(layers > 0, f"{layers} layers on the GPU")
    peak = max(sample.value for sample in samples)
    return _within("at most", peak, cap) & _within("then", after, lower) & stays & goes_on & _is_varied(stream.text)
