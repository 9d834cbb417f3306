"""Measures OpenAI-compatible servers from the outside, as their clients see them."""

import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from multiprocessing.pool import ThreadPool
from typing import Any, Self

from edgeserve import progress
from edgeserve.cli.bench.text import prompt
from edgeserve.daemon.access.claim import find_daemon
from edgeserve.daemon.access.client import get_json, stream_chat
from edgeserve.errors import UserError

# Spelt out, because servers' defaults differ and sampling takes time.
SAMPLING = {
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.95,
    "min_p": 0.05,
    "repeat_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "seed": 1,
    "ignore_eos": True,
}
CALIBRATION_STEPS = 4
WARM_UP_WORDS, WARM_UP_TOKENS = 100, 8


@dataclass(frozen=True)
class Plan:
    prompt_tokens: Sequence[int] = (512,)
    generated_tokens: int = 128
    runs: int = 5
    clients: int = 1


@dataclass(frozen=True)
class Answer:
    sent: float
    # When each chunk of text arrived, and when the server said that it had finished.
    arrivals: Sequence[float]
    finished: float
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int


@dataclass(frozen=True)
class Run:
    prompt_tokens: int
    cached_tokens: int
    prompt_speed: float
    decode_speed: float


@dataclass(frozen=True)
class Server:
    url: str
    model: str

    @classmethod
    def at(cls, url: str) -> Self:
        url = url.strip().rstrip("/").removesuffix("/v1")
        url = url if "://" in url else f"http://{url}"
        if not url.lower().startswith(("http://", "https://")):
            raise UserError(f"{url} is not an HTTP address: give one such as http://127.0.0.1:8080.")
        try:
            return cls(url, get_json(f"{url}/v1/models", _key_for(url))["data"][0]["id"])
        except (LookupError, TypeError):
            raise UserError(f"{url}/v1/models lists no model: load one there first.") from None

    def ask(self, text: str, max_tokens: int) -> Answer:
        messages = [{"role": "user", "content": text}]
        body: dict[str, Any] = {"model": self.model, "messages": messages, "max_tokens": max_tokens}
        arrivals, usage = [], None
        body |= SAMPLING | {"stream_options": {"include_usage": True}}
        key = _key_for(self.url)
        sent = finished = time.perf_counter()
        for chunk in stream_chat(self.url, body, key):
            now = time.perf_counter()
            usage = chunk.get("usage") or usage
            for choice in chunk.get("choices") or []:
                finished = now
                if any(map(choice.get("delta", {}).get, ("content", "reasoning_content", "reasoning"))):
                    arrivals.append(now)
        if not usage:
            raise UserError(f"{self.url} reports no usage in its streams: use a server that honours include_usage.")
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        return Answer(sent, arrivals, finished, usage["prompt_tokens"], cached, usage["completion_tokens"])


@cache
def _key_for(url: str) -> str | None:
    """Our daemon's key goes to no other server."""
    return daemon.api_key() if (daemon := find_daemon()) and daemon.url == url else None


def speeds(answers: Sequence[Answer]) -> Run:
    """Of requests sent together: prompt speed until all have a first token, decode speed while all are decoding."""
    if any(len(answer.arrivals) < 2 for answer in answers):
        raise UserError("An answer came in fewer than two chunks, which cannot be timed: raise --tokens.")
    start = max(answer.arrivals[0] for answer in answers)
    end = min(answer.finished for answer in answers)
    if end <= start:
        raise UserError(
            "The clients never all decoded at once: raise --tokens, lower --clients, or enlarge the server."
        )
    decoded = 0.0
    for answer in answers:
        # A chunk may hold more than one token, so chunks give only the share, and usage gives the count.
        share = sum(start < arrival <= end for arrival in answer.arrivals) / (len(answer.arrivals) - 1)
        decoded += share * (answer.generated_tokens - 1)
    prompt_tokens = sum(answer.prompt_tokens for answer in answers)
    cached_tokens = sum(answer.cached_tokens for answer in answers)
    prompt_speed = (prompt_tokens - cached_tokens) / (start - min(answer.sent for answer in answers))
    return Run(prompt_tokens // len(answers), cached_tokens // len(answers), prompt_speed, decoded / (end - start))


def calibrate(count_tokens: Callable[[int], int], target: int) -> int:
    """How many words make a prompt of `target` tokens, or just under: one more could cost a server another batch."""
    counts = {0: count_tokens(0)}
    words = min(WARM_UP_WORDS, (target - counts[0]) // 2)
    for _ in range(CALIBRATION_STEPS):
        if words <= 0 or words in counts:
            break
        counts[words] = count_tokens(words)
        if 0 <= target - counts[words] <= target / 200:
            break
        words += (target - counts[words]) * words // max(1, counts[words] - counts[0])
    return min(counts, key=lambda tried: abs(counts[tried] - target) + (counts[tried] > target) * target / 50)


def measure(urls: Sequence[str], plan: Plan) -> dict[str, Any]:
    """With two URLs, `ratio` is the first server's speed over the second's, run by run."""
    servers = [Server.at(url) for url in urls]
    # New each time, so that a server's cache of an earlier benchmark does not help.
    variants = itertools.count(random.getrandbits(62))
    with ThreadPool(plan.clients) as pool:

        def ask_together(server: Server, texts: Sequence[str], tokens: int) -> list[Answer]:
            return pool.map(lambda text: server.ask(text, tokens), texts, chunksize=1)

        with progress.step("Warming up"):
            for server in servers:
                ask_together(server, _prompts(WARM_UP_WORDS, variants, plan.clients), WARM_UP_TOKENS)
        results = []
        for size in plan.prompt_tokens:
            with progress.step(f"Sizing a prompt of {size} tokens"):
                words = calibrate(lambda words: servers[0].ask(prompt(words, next(variants)), 1).prompt_tokens, size)
            runs: list[list[Run]] = [[] for _ in servers]
            for number in range(plan.runs):
                texts = _prompts(words, variants, plan.clients)
                with progress.step(f"Prompt of {size} tokens, run {number + 1} of {plan.runs}"):
                    for server, its_runs in list(zip(servers, runs, strict=True))[:: -1 if number % 2 else 1]:
                        its_runs.append(speeds(ask_together(server, texts, plan.generated_tokens)))
            results.append(_summarise(size, runs))
    return {"plan": asdict(plan), "servers": [asdict(server) for server in servers], "results": results}


def _prompts(words: int, variants: Iterator[int], count: int) -> list[str]:
    return [prompt(words, variant) for variant in itertools.islice(variants, count)]


def _summarise(size: int, runs: Sequence[Sequence[Run]]) -> dict[str, Any]:
    result: dict[str, Any] = {"size": size, "runs": [[asdict(run) for run in its_runs] for its_runs in runs]}
    for name in ("prompt_speed", "decode_speed"):
        values = [[getattr(run, name) for run in its_runs] for its_runs in runs]
        ratios = [ours / theirs for ours, theirs in zip(*values, strict=True)] if len(values) == 2 else None
        result[name] = {"servers": [_spread(each) for each in values], "ratio": ratios and _spread(ratios)}
    return result


def _spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}
