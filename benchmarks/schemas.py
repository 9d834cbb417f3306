"""Whether answers fit their schemas, and what that costs in decode speed.

    python -m benchmarks.schemas valid|speed|tools [GGUF]

valid  Seeded random schemas, from several clients. An answer that the token limit cuts counts as invalid.
speed  One at a time: a request with its schema, twice without for as many tokens, and with it again.
tools  The wait for a first token when an agent sends many tools.
"""

import argparse
import json
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jsonschema

from benchmarks.servers import Setup, ours
from benchmarks.wide import granite
from edgeserve.daemon.access.client import stream_chat
from edgeserve.engine.threads import default_threads

CLIENTS, MOST_TOKENS = 8, 1000
COUNTS = {"valid": 200, "speed": 40, "tools": 128}
SUBJECTS = ["a book", "a city", "an order", "a patient", "a football match", "a server", "a recipe", "a journey"]
KEYS = ["name", "id", "kind", "size", "note", "when", "owner", "items", "état", "two words", 'a "quote"', "名前"]
LEAVES: list[dict[str, Any]] = [
    {"type": "string"},
    {"type": "string", "minLength": 3, "maxLength": 12},
    {"type": "string", "pattern": "^[A-Z]{2}-\\d{3}$"},
    *({"type": "string", "format": name} for name in ("date", "ipv4", "uuid")),
    {"type": "integer"},
    {"type": "integer", "minimum": -40, "maximum": -7},
    {"type": "integer", "multipleOf": 7, "exclusiveMinimum": 10, "maximum": 500},
    {"type": "number", "minimum": 0.25, "exclusiveMaximum": 0.75},
    {"type": "boolean"},
    {"type": ["string", "null"], "maxLength": 20},
    {"enum": ["red", "grün", "青", 3, None]},
    {"const": {"v": [1]}},
]
TREE = {
    "type": "object",
    "properties": {"n": {"type": "integer"}, "next": {"anyOf": [{"$ref": "#/$defs/tree"}, {"type": "null"}]}},
    "required": ["n"],
    "additionalProperties": False,
}


def _object(draw: random.Random, depth: int) -> dict[str, Any]:
    keys = draw.sample(KEYS, draw.randint(1, 2 + depth))
    schema = {"type": "object", "properties": {key: _value(draw, depth - 1) for key in keys}}
    others = draw.choice([{}, {"additionalProperties": False}])
    return schema | {"required": keys[: draw.randint(1, len(keys))]} | others


def _value(draw: random.Random, depth: int) -> dict[str, Any]:
    match draw.randrange(12) if depth > 0 else None:
        case 0 | 1:
            return _object(draw, depth)
        case 2 | 3:
            return {"type": "array", "items": _value(draw, depth - 1), "minItems": draw.randint(0, 2), "maxItems": 3}
        case 4:
            return {"type": "array", "prefixItems": draw.sample(LEAVES, 2), "items": False, "minItems": 2}
        case 5:
            return {"anyOf": draw.sample(LEAVES, 2)}
        case 6:
            return {"oneOf": [{"type": "boolean"}, _object(draw, 0)]}
        case 7:
            return {"allOf": [{"type": "integer", "minimum": 100}, {"maximum": 120}]}
        case 8:
            return {"$ref": "#/$defs/tree"}
    return draw.choice(LEAVES)


def schema_of(seed: int) -> dict[str, Any]:
    draw = random.Random(seed)
    schema = _value(draw, 2) if seed % 10 == 9 else _object(draw, 2)
    return schema | {"$defs": {"tree": TREE}} if "$ref" in json.dumps(schema) else schema


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int
    seconds_to_start: float
    seconds_decoding: float


def _ask(url: str, question: str, **fields: Any) -> Reply:
    body = {"messages": [{"role": "user", "content": question}], "stream_options": {"include_usage": True}}
    sent, arrivals, text = time.perf_counter(), [], ""
    for chunk in stream_chat(url, body | {"temperature": 0.7, "max_tokens": MOST_TOKENS} | fields):
        for choice in chunk["choices"]:
            text += choice["delta"].get("content") or ""
            arrivals += [time.perf_counter()] if text or choice["finish_reason"] else []
    return Reply(text, chunk["usage"]["completion_tokens"], arrivals[0] - sent, arrivals[-1] - arrivals[0])


def _is_valid(text: str, schema: dict[str, Any]) -> bool:
    try:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    except (ValueError, jsonschema.ValidationError) as error:
        print(f"Invalid: {text[:300]!r}: {str(error).splitlines()[0]}")
        return False
    return True


def _compare(pairs: list[tuple[Reply, Reply]]) -> None:
    sums = [
        (sum(r.tokens - 1 for r in side), sum(r.seconds_decoding for r in side)) for side in zip(*pairs, strict=True)
    ]
    for name, (tokens, seconds) in zip(("constrained", "free"), sums, strict=True):
        print(f"{name}: {tokens} tokens in {seconds:.2f} s, {tokens / seconds:.1f} tok/s")
    held, free = (tokens / seconds for tokens, seconds in sums)
    print(f"cost: {1 - held / free:.1%}")


def _question(seed: int) -> str:
    return f"Describe {SUBJECTS[seed % len(SUBJECTS)]}."


def _ask_held(url: str, seed: int) -> Reply:
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema_of(seed)}}
    return _ask(url, _question(seed), seed=seed, response_format=wanted)


def _in_turns(url: str, seed: int) -> list[tuple[Reply, Reply]]:
    held = _ask_held(url, seed)
    # The server tells the model of a schema, and the prompts should be as long.
    question = f"{_question(seed)} Answer with JSON that fits:\n{json.dumps(schema_of(seed), ensure_ascii=False)}"
    first, second = (_ask(url, question, seed=seed, max_tokens=held.tokens, ignore_eos=True) for _ in range(2))
    return [(held, first), (_ask_held(url, seed), second)]


def _validity(url: str, seeds: range) -> None:
    with ThreadPoolExecutor(CLIENTS) as clients:
        replies = clients.map(partial(_ask_held, url), seeds)
        valid = sum(_is_valid(reply.text, schema_of(seed)) for seed, reply in zip(seeds, replies, strict=True))
    print(f"{valid} of {len(seeds)} answers are valid")
    if valid < len(seeds):
        sys.exit(1)


def _tools(url: str, count: int) -> None:
    """With the prompt cached, the wait for a first token is what the tools cost at each turn."""
    functions = [{"name": f"tool_{seed}", "parameters": _object(random.Random(seed), 0)} for seed in range(count)]
    tools = [{"type": "function", "function": function} for function in functions]
    # Under "none" no tool is compiled. Its first request computes the prompt.
    for choice in ("none", "auto"):
        replies = [_ask(url, "Hello", tools=tools, tool_choice=choice, max_tokens=1) for _ in range(6)]
        first, *later = (1000 * reply.seconds_to_start for reply in replies)
        print(f"{count} tools, {choice}: first token after {first:.0f} ms, then {statistics.median(later):.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=COUNTS)
    parser.add_argument("model", type=Path, nargs="?")
    parser.add_argument("--first", type=int, default=0, help="the first schema's seed")
    parser.add_argument("--count", type=int)
    options = parser.parse_args()
    seeds = range(options.first, options.first + (options.count or COUNTS[options.case]))
    with ours(Setup(options.model or granite(), default_threads(), context=0)) as server:
        if options.case == "valid":
            _validity(server.url, seeds)
        elif options.case == "speed":
            _compare([pair for seed in seeds for pair in _in_turns(server.url, seed)])
        else:
            _tools(server.url, len(seeds))


if __name__ == "__main__":
    main()
