"""Renders a chat template as transformers does. `Renderer` runs this module as a child process."""

import faulthandler
import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from edgeserve.chat.markers import Markers
from edgeserve.chat.records import Message
from edgeserve.engine.messages import encode, read
from edgeserve.engine.records import ModelFacts, Prompt

MAX_PROMPT_CHARACTERS = 32 * 2**20


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. In serving, it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _tojson(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


class ChatTemplate:
    def __init__(self, source: str, facts: ModelFacts) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, loopcontrols]
        )
        sandbox.filters["tojson"] = _tojson
        sandbox.globals.update(
            raise_exception=_raise_exception,
            strftime_now=lambda format: datetime.now().strftime(format),
            bos_token=facts.bos_text,
            eos_token=facts.eos_text,
        )
        self._template = sandbox.from_string(source)
        self._markers = Markers(facts.control_tokens, facts.added_tokens, source)

    def render(self, messages: Sequence[Message]) -> Prompt:
        text = self._text(self._roles(messages), map(self._markers.hide, messages))
        if len(text) > MAX_PROMPT_CHARACTERS:
            raise TemplateError(f"it wrote more than {MAX_PROMPT_CHARACTERS} characters")
        # A template can spell a lone surrogate, which no tokeniser takes.
        text.encode()
        return self._markers.split(text)

    def _roles(self, messages: Sequence[Message]) -> list[str]:
        """Many templates skip a second system message, or a tool's, without a word. Those go in as the user's."""
        roles: list[str] = [message.role for message in messages]
        if not {"system", "tool"} & set(roles):
            return roles
        # A template that objects to the stand-ins may still take the real messages.
        with suppress(Exception):
            trial = self._text(roles, (f"MESSAGE{index}." for index in range(len(roles))))
            found = set(map(int, re.findall(r"MESSAGE([0-9]+)\.", trial)))
            roles = [role if index in found or role == "assistant" else "user" for index, role in enumerate(roles)]
        return roles

    def _text(self, roles: Iterable[str], contents: Iterable[str]) -> str:
        turns = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]
        return self._template.render(messages=turns, tools=None, documents=None, add_generation_prompt=True)


def _serve() -> None:
    """Answers jobs until the daemon closes the pipe. A job with no messages only compiles the template."""
    source, facts, seconds = read(sys.stdin.buffer)
    compiled = cache(lambda: ChatTemplate(source, facts))
    with Path(os.devnull).open("w") as nowhere, suppress(EOFError):
        while True:
            messages = read(sys.stdin.buffer)
            # The daemon enforces the deadline. This ends a looping template even if the daemon was killed.
            faulthandler.dump_traceback_later(2 * seconds, exit=True, file=nowhere)
            try:
                template = compiled()
                reply = encode((template.render(messages) if messages else [], None))
            except Exception as error:
                reply = encode((None, " ".join(str(error)[:300].split()) or type(error).__name__))
            faulthandler.cancel_dump_traceback_later()
            sys.stdout.buffer.write(reply)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
