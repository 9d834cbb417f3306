"""What a new turn of a 100K-token conversation costs before the model computes anything, through HTTP.

    python -m benchmarks.long_turn GGUF [--answer]

Each turn adds a tool call and its result, and has the prompt's tokens counted, while another client streams. With
--answer it asks for one token instead, which adds the engine's own work: use a very small model.
"""

import argparse
import json
import statistics
import time
from functools import cache
from pathlib import Path
from typing import Any

import httpx

from benchmarks import servers, watch
from edgeserve.cli.bench.text import prompt

TOKENS, TURNS, RESULT_WORDS = 100_000, 15, 200
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = [{"name": f"read{number}", "description": prompt(60, number), "input_schema": SCHEMA} for number in range(20)]


@cache
def _step(number: int) -> list[dict[str, Any]]:
    call = {"type": "tool_use", "id": f"c{number}", "name": "read0", "input": {"path": f"notes/{number}.txt"}}
    result = {"type": "tool_result", "tool_use_id": f"c{number}", "content": prompt(RESULT_WORDS, number)}
    return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]


def _body(steps: int, system: str = "Be kind.") -> bytes:
    messages = [{"role": "user", "content": "Read my notes."}, *(turn for n in range(steps) for turn in _step(n))]
    return json.dumps({"model": "", "max_tokens": 1, "system": system, "tools": TOOLS, "messages": messages}).encode()


def _ask(client: httpx.Client, path: str, body: bytes) -> tuple[float, dict[str, Any]]:
    """The milliseconds that it took, and the answer."""
    start = time.perf_counter()
    answer = client.post(path, content=body).raise_for_status().json()
    return 1000 * (time.perf_counter() - start), answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--answer", action="store_true")
    options = parser.parse_args()
    counting = "/v1/messages/count_tokens"
    path, flags = ("/v1/messages", ["--context", "128k"]) if options.answer else (counting, [])
    with (
        servers.ours(servers.Setup(options.model, options.threads, context=0), flags) as server,
        httpx.Client(base_url=server.url, trust_env=False, timeout=3600) as client,
    ):
        base, ten = (_ask(client, counting, _body(steps, "Be brief."))[1]["input_tokens"] for steps in (0, 10))
        steps = 1 + (TOKENS - base) * 10 // (ten - base)
        first, counted = _ask(client, counting, _body(steps))
        print(f"{counted['input_tokens']} tokens in {2 * steps + 1} messages, counted at first in {first:.0f} ms")
        _ask(client, path, _body(steps))
        # Made beforehand, so that the client takes no core from the server.
        bodies = [_body(steps + turn) for turn in range(1, 1 + 2 * TURNS)]

        def turns(start: int) -> str:
            times = [_ask(client, path, body)[0] for body in bodies[start : start + TURNS]]
            return f"median {statistics.median(times):.0f} ms, at most {max(times):.0f} ms"

        print(f"a new turn: {turns(0)}")
        with watch.streaming(server, "Write a long story.") as stream:
            time.sleep(2)
            alone = stream.longest_pause()
            stream.arrivals[:-1] = []
            print(f"a new turn beside a stream: {turns(TURNS)}")
            print(
                f"the stream's longest pause: {1000 * stream.longest_pause():.0f} ms, and {1000 * alone:.0f} ms alone"
            )


if __name__ == "__main__":
    main()
