"""From a request to its prompt and its constraint. `Renderer` runs this module as a child process."""

import faulthandler
import os
import secrets
import sys
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import cache, partial
from pathlib import Path

from edgeserve import collector
from edgeserve.chat.conversation import Habits, variables
from edgeserve.chat.formats import choose, thinking_is_open
from edgeserve.chat.formats.records import Thinking
from edgeserve.chat.grammar import constrain
from edgeserve.chat.hiding import hidden
from edgeserve.chat.markers import Markers
from edgeserve.chat.probes import probe, switches
from edgeserve.chat.records import ChatRequest, Message, Refusal
from edgeserve.chat.rendered import Rendered
from edgeserve.chat.template import Template
from edgeserve.engine.messages import encode, read
from edgeserve.engine.records import ModelFacts

_TAIL_CHARACTERS = 256
_CUT = f"CUT{secrets.token_hex(12)}"


class Composer:
    def __init__(self, source: str, facts: ModelFacts) -> None:
        self._facts = replace(facts, chat_template=source)
        self._template, self._format = Template(source, facts), choose(source)
        self._markers = Markers(facts.control_tokens, facts.added_tokens, " ".join([source, *self._format.tokens]))
        self.habits = habits = probe(self._template, self._format)
        self._switches = cache(partial(switches, self._template, habits))
        # What to try when the template objects: first to the order of turns, then to a schema, then to anything.
        strict = replace(habits, alternates=True, later_system=False)
        plain = Habits(self._format, habits.first_system, reasoning=habits.reasoning, alternates=True)
        self._shapes = (habits, strict, replace(strict, lists_tools=False), plain)

    def compose(self, request: ChatRequest, day: date) -> Rendered:
        if reserved := self._template.reserved & request.template_options.keys():
            raise Refusal(
                f"The template's {min(reserved)!r} cannot be set: leave it out.", param="chat_template_kwargs"
            )
        messages = tuple(_thoughts_apart(message, self._format.thinking) for message in request.messages)
        given, request = request.messages, replace(request, messages=messages)
        text, begun = self._continued(request, given[-1], day) if request.continues else (self._fresh(request, day), "")
        tail = text[-_TAIL_CHARACTERS:] + begun
        wanted = (request.tools, request.tool_choice, request.schema)
        constraint = constrain(self._format, *wanted, tail, self._facts, begun)
        prompt = self._markers.split(text + self._markers.hide(begun))
        return Rendered(prompt, self._format, tail, begun, constraint)

    def _fresh(self, request: ChatRequest, day: date) -> str:
        text, marks = self._text(request, day, add_generation_prompt=True), self._format.thinking
        # Some templates have no switch, and always open the block.
        silenced = request.effort == "none" and not request.template_options.keys() & self._switches("none")
        return text + marks.close if marks and silenced and thinking_is_open(self._format, text) else text

    def _continued(self, request: ChatRequest, given: Message, day: date) -> tuple[str, str]:
        """The prompt up to where the last message's text or thought begins, and that text. `given` has its markers."""
        (*earlier, last), marks = request.messages, self._format.thinking
        if last.role != "assistant" or last.calls:
            raise Refusal("Only the assistant's text can be continued: end the messages with that.", param="messages")
        in_text = last.content or (marks and marks.close in given.content)
        if in_text:
            marked = replace(request, messages=(*earlier, replace(last, content=_CUT)))
            text, found, _ = self._text(marked, day, add_generation_prompt=False).partition(_CUT)
            if found:
                return text, last.content
        text = self._fresh(replace(request, messages=tuple(earlier)), day)
        if marks and not in_text and (last.reasoning or given.content):
            return text + ("" if thinking_is_open(self._format, text) else marks.open), last.reasoning
        return text, last.content

    def _text(self, request: ChatRequest, day: date, add_generation_prompt: bool) -> str:
        failures = []
        for habits in self._shapes:
            # Anew for each try, since a template may change what it is given.
            safe = hidden(request, self._markers)
            options = {**(self._switches(request.effort) if request.effort else {}), **safe.template_options}
            options["add_generation_prompt"] = add_generation_prompt
            try:
                return self._template.render(variables(safe, habits) | options, day)
            except Exception as error:
                failures.append(self._markers.reveal(str(error)) or type(error).__name__)
        raise ValueError(failures[-1])


def _thoughts_apart(message: Message, marks: Thinking | None) -> Message:
    """Some clients send the model's thoughts back within its text."""
    text = message.content.lstrip()
    if message.role != "assistant" or message.reasoning or not marks or not text.startswith(marks.open):
        return message
    thoughts, _, rest = text.removeprefix(marks.open).partition(marks.close)
    return replace(message, content=rest.lstrip(), reasoning=thoughts.strip("\n"))


def _serve() -> None:
    """Answers jobs until the daemon closes the pipe. A job with no request only compiles and probes the template."""
    source, facts, seconds = read(sys.stdin.buffer)
    collector.settle()
    composer, markers = cache(lambda: Composer(source, facts)), cache(lambda: Markers(facts.control_tokens, (), ""))

    def answer(request: ChatRequest | None, day: date) -> Rendered:
        if request and isinstance(request.prompt, str):
            # Its sender stands in for the template, so it may spell control tokens.
            return Rendered(markers().split(request.prompt))
        ready = composer()
        return ready.compose(request, day) if request else Rendered([])

    with Path(os.devnull).open("w") as nowhere, suppress(EOFError):
        while True:
            job = read(sys.stdin.buffer)
            # The daemon enforces the deadline. This ends a looping template even if the daemon was killed.
            faulthandler.dump_traceback_later(2 * seconds, exit=True, file=nowhere)
            try:
                reply = encode(answer(*job))
            except Refusal as refusal:
                reply = encode(refusal)
            except Exception as error:
                reply = encode(" ".join(str(error)[:300].split()) or type(error).__name__)
            faulthandler.cancel_dump_traceback_later()
            sys.stdout.buffer.write(reply)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
