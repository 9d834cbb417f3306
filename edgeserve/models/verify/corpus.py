"""The text that `verify` reads by default: a few pieces of its own, and then Python's standard library."""

import importlib
import inspect
import tomllib
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

Conversation = list[dict[str, str]]

_OWN = tomllib.loads(Path(__file__).with_name("corpus.toml").read_text(encoding="utf-8"))
_MODULES = (
    *("heapq", "json.decoder", "fractions", "shlex", "statistics", "textwrap", "ipaddress", "calendar", "difflib"),
    *("csv", "argparse", "random", "configparser", "tarfile", "threading", "logging", "zipfile", "inspect", "pickle"),
)


def prose() -> Iterator[str]:
    yield from _OWN["prose"]
    # The language reference, as help() shows it. Some topics begin with the text of another.
    yield from {text[:200]: text[:2000] for _, text in sorted(topics.items())}.values()


def code() -> Iterator[str]:
    yield from _OWN["code"]
    sources = _sources()
    # A module opens with its manual, so these start further in.
    for start in range(6000, max(map(len, sources)), 2000):
        yield from (piece for source in sources if (piece := source[start : start + 2000].partition("\n")[2]))


def long_texts() -> list[str]:
    """Prose and code, of whole documents in which little stands twice. The manual's long topics hold its short ones."""
    manuals = sorted(topics.values(), key=len, reverse=True)
    paragraphs = dict.fromkeys(paragraph for text in manuals for paragraph in text.strip().split("\n\n"))
    return ["\n\n".join(paragraphs), "\n\n".join(_sources())]


def chat() -> Iterator[Conversation]:
    for turns in _OWN["chat"]:
        yield _conversation(turns)
    for name in _MODULES:
        members = inspect.getmembers(importlib.import_module(name), callable)
        manuals = [(member, inspect.getdoc(value) or "") for member, value in members if not member.startswith("_")]
        pairs = [(f"What does Python's {name}.{member} do?", manual) for member, manual in manuals if len(manual) > 150]
        for start in range(0, len(pairs), 4):
            yield _conversation([turn for pair in pairs[start : start + 4] for turn in pair])


def _sources() -> list[str]:
    return [inspect.getsource(importlib.import_module(name)) for name in _MODULES]


def _conversation(turns: list[str]) -> Conversation:
    return [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(turns)]
