"""How long an agent waits for prompts. `make bench CASES=agent` runs one case."""

import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

from benchmarks import page_eviction, servers, watch, workload
from benchmarks.wide import forget, granite
from edgeserve.chat.records import Message
from edgeserve.cli.bench import measure as bench_measure
from edgeserve.cli.bench.text import prompt
from edgeserve.daemon.access.client import stream_chat
from edgeserve.engine.records import PromptCost
from edgeserve.engine.threads import default_threads
from edgeserve.kv.index import Index
from edgeserve.kv.pages import Chain

# A slot for the conversation and one for side requests, and its own default room for saved prompts.
THEIR_FLAGS = "-fa on --no-repack -np 2 -c 32768 --cache-ram 8192"
GENERATED_TOKENS = 8


def _setup() -> servers.Setup:
    return servers.Setup(granite(), default_threads(), context=0)


def _ask(server: servers.Server, messages: Sequence[Message]) -> tuple[float, int, int]:
    """The seconds to the first token, the prompt's tokens, and how many of those were computed."""
    body = {"messages": list(map(vars, messages)), "max_tokens": GENERATED_TOKENS, "temperature": 0, "ignore_eos": True}
    start, arrivals = time.perf_counter(), []
    for chunk in stream_chat(server.url, body | {"stream_options": {"include_usage": True}}):
        arrivals += [time.perf_counter() for choice in chunk["choices"] if choice["delta"].get("content")]
    usage = chunk["usage"]
    tokens = usage["prompt_tokens"]
    return arrivals[0] - start, tokens, tokens - usage["prompt_tokens_details"]["cached_tokens"]


def _replay(start: Callable[[], AbstractContextManager[servers.Server]]) -> tuple[float, int]:
    answers = []
    with ExitStack() as running:
        server = running.enter_context(start())
        for request in workload.requests():
            if request:
                answers.append(_ask(server, request))
            else:
                running.close()
                server = running.enter_context(start())
    return sum(seconds for seconds, _, _ in answers), sum(computed for _, _, computed in answers)


def agent() -> None:
    prompts, _ = workload.tokenised(granite())
    chains = [Chain(b"", (), tokens) for tokens in prompts]
    known = [max(map(chain.common_length, chains[:number]), default=0) for number, chain in enumerate(chains)]
    least = sum(map(len, prompts)) - sum(known)
    print(f"\nagent: {len(prompts)} requests, from {len(prompts[0])} to {max(map(len, prompts))} tokens")
    with tempfile.TemporaryDirectory() as home:
        ours, computed = _replay(lambda: servers.ours(_setup(), own_home=home))
    print(
        f"edgeserve: {ours:.1f} s to first tokens; computed {computed}, {computed / least - 1:+.1%} on {least}",
        flush=True,
    )
    theirs, computed = _replay(lambda: servers.theirs(_setup(), THEIR_FLAGS.split()))
    print(f"llama-server: {theirs:.1f} s, {theirs / ours:.1f}x as long; computed {computed}")


def restart(words: int = 11_900) -> None:
    """The pages are dropped from the system's cache, so they come from the disk."""
    messages = [Message("user", prompt(words, 0))]
    with tempfile.TemporaryDirectory() as home:
        for label in ("first time", *["after a restart"] * 3):
            for page in Path(home).glob("cache/*"):
                forget(page)
            with servers.ours(_setup(), own_home=home) as server:
                seconds, tokens, computed = _ask(server, messages)
            print(f"restart, {label}: {tokens} tokens, {computed} computed, first token after {seconds:.2f} s")


def pause() -> None:
    with servers.ours(_setup()) as server, watch.streaming(server, "Write a long story.") as stream:
        answer = bench_measure.Server.at(server.url).ask(prompt(workload.SYSTEM_WORDS, 0), 1)
        seconds = answer.finished - answer.sent
        print(
            f"pause: at most {stream.longest_pause():.2f} s, while {answer.prompt_tokens} tokens took {seconds:.1f} s"
        )


def eviction() -> None:
    prompts, markers = workload.tokenised(granite())
    for index in (Index(), page_eviction.Lru(), page_eviction.LruFromTheEnd(), page_eviction.LruFromTheStart()):
        # About Granite's costs on two cores.
        seconds = page_eviction.recompute_seconds(index, prompts, markers, PromptCost(1e-3, 2e-7))
        print(f"eviction, {type(index).__name__}: {seconds:.1f} s of computing again")


CASES: dict[str, Callable[[], None]] = {"agent": agent, "restart": restart, "pause": pause, "eviction": eviction}
