"""Times /v1/embeddings beside llama-server, on the same file with the same threads.

Usage: python -m benchmarks.embeddings MODEL.gguf [RUNS]
"""

import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from benchmarks.baseline import llama_server
from benchmarks.servers import EDGESERVE, running
from edgeserve.cli.bench.text import prompt
from edgeserve.engine.threads import default_threads

# Clients, requests of each, inputs in a request, words in an input.
CASES = [(1, 30, 1, 10), (8, 8, 1, 10), (1, 2, 32, 10), (1, 1, 256, 10), (1, 1, 16, 200)]
# llama-server batches one input for each of its slots.
SLOTS = (4, 32)


def measure(url: str, case: tuple[int, int, int, int], run: int) -> tuple[float, float]:
    """Milliseconds for a request, and tokens a second."""
    clients, requests, inputs, words = case
    texts = [prompt(words, run * 10**4 + variant) for variant in range(clients * requests * inputs)]
    bodies = [{"input": texts[at : at + inputs], "encoding_format": "base64"} for at in range(0, len(texts), inputs)]
    with httpx.Client(base_url=url, trust_env=False, timeout=600) as http, ThreadPoolExecutor(clients) as pool:
        start = time.perf_counter()
        answers = list(pool.map(lambda body: http.post("/v1/embeddings", json=body), bodies))
        seconds = time.perf_counter() - start
    tokens = sum(answer.raise_for_status().json()["usage"]["prompt_tokens"] for answer in answers)
    return 1000 * seconds / requests, tokens / seconds


def main(model: str, runs: str = "3") -> None:
    threads = default_threads()
    ours = [EDGESERVE, "up", model, "--threads", threads]
    theirs = [llama_server(), "-m", model, "-t", threads, "--embeddings", "--kv-unified", "--cache-ram", 0, "-np"]
    with (
        tempfile.TemporaryDirectory() as home,
        running(ours, {"EDGESERVE_HOME": home}, "embeddings") as edgeserve,
        running([*theirs, SLOTS[0]], {}, "embeddings") as few,
        running([*theirs, SLOTS[1]], {}, "embeddings") as many,
    ):
        print("clients x inputs x words: ms a request (tok/s) of edgeserve, and llama-server with slots", *SLOTS)
        for case in CASES:
            rounds = [[measure(server.url, case, run) for server in (edgeserve, few, many)] for run in range(int(runs))]
            medians = (map(statistics.median, zip(*results, strict=True)) for results in zip(*rounds, strict=True))
            print(f"{case[0]} x {case[2]} x {case[3]}:", *("{:9.1f} ({:.0f})".format(*pair) for pair in medians))


if __name__ == "__main__":
    main(*sys.argv[1:])
