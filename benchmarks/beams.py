"""What beams cost and gain: python -m benchmarks.beams [--count N] [--tokens N]

The widths take turns on each prompt, which is cached beforehand. A width of 1 is greedy decoding, without drafts.
"""

import argparse
import statistics
import time
from collections import defaultdict

import httpx

from benchmarks import servers, watch
from benchmarks.speculation import PROMPTS
from benchmarks.wide import granite
from edgeserve.engine.threads import default_threads

WIDTHS = (1, 2, 4, 8)


def _ask(server: servers.Server, prompt: str, width: int, tokens: int) -> tuple[float, float]:
    """The seconds for a token of the best answer, and their mean log probability."""
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens, "temperature": 0}
    body |= {"ignore_eos": True, "logprobs": True} | ({"beam_width": width} if width > 1 else {})
    started = time.perf_counter()
    reply = httpx.post(f"{server.url}/v1/chat/completions", json=body, trust_env=False, timeout=None)
    seconds, [choice] = time.perf_counter() - started, reply.raise_for_status().json()["choices"]
    return seconds / tokens, statistics.mean(token["logprob"] for token in choice["logprobs"]["content"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=4, choices=range(1, 7), help="how many prompts")
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    options = parser.parse_args()
    results = defaultdict(list)
    with servers.ours(servers.Setup(granite(), default_threads(), context=0)) as server:
        watch.wait_until_filled(server)
        for number, prompt in enumerate(PROMPTS["prose"][: options.count]):
            _ask(server, prompt, 1, 1)
            for width in WIDTHS[:: -1 if number % 2 else 1]:
                results[width].append(_ask(server, prompt, width, options.tokens))
    means = {width: list(map(statistics.mean, zip(*results[width], strict=True))) for width in WIDTHS}
    for width, (seconds, logprob) in means.items():
        print(f"{width}: {1 / seconds:.1f} tok/s, {seconds / means[1][0]:.2f}x the time, log probability {logprob:.3f}")


if __name__ == "__main__":
    main()
