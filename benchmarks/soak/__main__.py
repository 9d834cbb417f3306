"""Agents' traffic on two paired daemons, which are killed, unplugged, and left short of memory and disk.

It needs root on Linux, for namespaces of its own, and fails if any request or node does. See docs/soak.md.
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from benchmarks.soak import judge
from benchmarks.soak.dialects import body_of
from benchmarks.soak.nodes import CONTEXT_TOKENS, Node, start_pair
from benchmarks.soak.records import Census
from benchmarks.soak.run import Soak, describe
from edgeserve.home import home
from edgeserve.models.library import obtain
from edgeserve.settings import duration_seconds
from tests.api.daemons import Home
from tests.support import tiny_models
from tests.support.lan import GIGABIT, Lan

# Of the soak's own time, for each model.
AUDIT_SHARE = 0.15
# Errors have an excuse most of the time, so a server that gave nothing else would pass.
LEAST_ANSWERED_SHARE = 0.5


def _audit(soak: Soak, folder: Path, files: dict[str, Path], options: argparse.Namespace) -> None:
    """Asks for free texts again, each alone and from nothing, on a daemon without peers, drafts or a cache."""
    texts = [each for each in soak.exchanges if each.ask.kind == "prose" and each.reply.ending == "answer"]
    random.Random(options.seed).shuffle(texts)
    for name, file in files.items():
        own, gaps = [each for each in texts if each.reply.model == name], list[float]()
        with Home(folder / f"undisturbed-{file.stem}") as quiet:
            daemon = quiet.up(file, "--context", CONTEXT_TOKENS, "--cache", "off", "--speculate", "off", *options.flags)
            deadline = time.monotonic() + AUDIT_SHARE * options.duration
            for number, exchange in enumerate(own):
                if number >= judge.LEAST_GAPS and time.monotonic() > deadline:
                    break
                body = body_of(replace(exchange.ask, dialect="chat", stream=False, model=""))
                body |= {"logprobs": True, "top_logprobs": 20}
                answer = daemon.http.post("/v1/chat/completions", json=body, headers={"x-api-key": str(number)})
                soak.fault(soak.name_of(exchange), judge.fault_beside(exchange.reply, answer.raise_for_status().json()))
                gaps.append(judge.gap_at_parting(exchange.reply.text, answer.json()["choices"][0]))
        print(
            f"{name}: of {len(own)} free texts, {len(gaps)} were asked again, and {gaps.count(0)} are the same. Where "
            f"they part, the gap is at most {max(gaps, default=0):.2f}, and {fmean(gaps or [0]):.3f} on average"
        )
        soak.fault(name, judge.fault_of_gaps(gaps, is_generated=file.parent == folder))


def _report_requests(soak: Soak) -> None:
    replies = [each.reply for each in soak.exchanges]
    endings, answers = Counter(reply.ending for reply in replies), [r for r in replies if r.ending == "answer"]
    cached = sum(reply.cached_tokens for reply in answers) / max(1, sum(reply.prompt_tokens for reply in answers))
    print(f"\n{len(replies)} requests: {_listed(endings)}")
    print(f"{cached:.0%} of the answered prompts' tokens were cached")
    for slow in sorted(soak.exchanges, key=lambda each: each.began - each.ended)[:3]:
        print(f"{soak.name_of(slow)} took {slow.ended - slow.began:.0f} s ({slow.reply.ending})")
    for reason, count in Counter(reply.reason for reply in replies if reply.ending == "error").most_common(10):
        print(f"{count:6} {reason}")
    print(f"Answers by model: {_listed(Counter(reply.model for reply in answers))}")
    print(f"Troubles: {_listed(Counter(trouble.name for trouble in soak.troubles))}")
    print(f"Seconds at work on ash: {_listed(soak.seen)}")
    if len(answers) < LEAST_ANSWERED_SHARE * (len(replies) - endings["left"]):
        soak.fault("The soak", "most requests got no answer")


def _report_node(soak: Soak, node: Node, start: Census, end: Census) -> None:
    print(f"{node.name}: at most {soak.most_bytes[node.name] / 1e6:.0f} MB, of a bound of {node.bound_bytes / 1e6:.0f}")
    print(f"  at rest before: {describe(start)}\n  at rest after:  {describe(end)}")
    soak.fault(node.name, judge.fault_of_growth(start, end))
    node.daemon.process.terminate()
    if node.daemon.process.wait() or node.family():
        soak.fault(node.name, "it did not stop cleanly")
    (log := home() / "benchmarks" / f"soak-{node.name}.log").parent.mkdir(parents=True, exist_ok=True)
    log.write_text(text := node.logs())
    if "Traceback" in text or "A fault in edgeserve" in text:
        soak.fault(node.name, f"it has logged a fault: see {log}")


def _listed(counts: Counter) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.most_common()) or "none"


def _model(name: str, folder: Path) -> Path:
    if name in tiny_models.FAMILIES:
        return tiny_models.build(name, folder / f"small-{name}.gguf", context=CONTEXT_TOKENS)
    return obtain(name).path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="granite-1b", help="as for `up`, or a generated one such as qwen35moe")
    parser.add_argument("--other", default="granitemoe", help="the peer's own model, named in the same way")
    parser.add_argument("--duration", type=duration_seconds, default="30m")
    parser.add_argument("--pause", type=duration_seconds, default="30s", help="between two troubles, on average")
    parser.add_argument("--clients", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("flags", nargs="*", help="after --: further options of `up`, for every daemon")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Lan(folder := Path(scratch), GIGABIT) as lan:
        models = [_model(name, folder) for name in (options.model, options.other)]
        nodes = start_pair(lan, models[0], models[1], options.flags)
        soak = Soak(nodes, options.seed)
        start = soak.rest("start")
        soak.run(options.duration, options.clients, options.pause)
        end = soak.rest("end")
        _report_requests(soak)
        for node in nodes:
            _report_node(soak, node, start[node.name], end[node.name])
        _audit(soak, folder, dict(zip(soak.models, models, strict=True)), options)
    print("\n".join([f"\n{len(soak.faults)} faults", *soak.faults[:20]]))
    sys.exit(bool(soak.faults))


if __name__ == "__main__":
    main()
