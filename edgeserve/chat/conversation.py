"""Puts a conversation in the shape that a template expects. Pure.

What becomes of a message never depends on later turns, so the prompt of one turn starts that of the next.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, groupby, takewhile
from typing import Any, Literal

from edgeserve.chat.formats import Format, write_calls
from edgeserve.chat.formats.records import NUMBER
from edgeserve.chat.records import ChatRequest, Message, Schema, Tool, ToolCall, json_text

# Each family reads one of these.
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# For templates that let no user speak straight after a tool.
_FILLER = Message("assistant", "OK.")


@dataclass(frozen=True)
class Habits:
    """What a template has a place for. The defaults need only turns of the user and the assistant."""

    format: Format
    first_system: bool = False
    later_system: bool = False
    lists_tools: bool = False
    # It fails unless `tools` is a list.
    needs_tools: bool = False
    # Whether it says how to call a tool: with no system message, and with one.
    explains_calls: tuple[bool, bool] = (False, False)
    calls: bool = False
    parallel_calls: bool = True
    results: bool = False
    # "either" is for templates that also print any text as it is.
    arguments: Literal["object", "text", "either"] = "object"
    text_of_calls: Literal["beside", "as_reasoning", "in_result"] = "beside"
    reasoning: Literal["field", "required_field", "part"] = "field"
    alternates: bool = False


def variables(request: ChatRequest, habits: Habits) -> dict[str, Any]:
    """The template's `messages` and `tools`."""
    leading = list(takewhile(lambda message: message.role == "system", request.messages))
    instructions = [message.content for message in leading]
    instructions += _notes(request, habits, has_system=bool(leading) or request.schema is not None)
    turns = list(_turns(request.messages[len(leading) :], habits)) or [Message("user", "")]
    system = [Message("system", _paragraphs(*instructions))] if instructions else []
    if system and not habits.first_system:
        system, turns = [], [Message("user", system[0].content), *turns]
        turns[:2] = _merged(turns[:2])
    names = {call.id: call.name for turn in turns for call in turn.calls}
    turns = system + (_alternating(turns) if habits.alternates else turns)
    tools = list(map(_declared, request.tools)) if habits.lists_tools else []
    return {
        "messages": [_entry(turn, names, habits) for turn in turns],
        "tools": tools or ([] if habits.needs_tools else None),
    }


def as_object(arguments: str) -> dict[str, Any] | None:
    try:
        value = json.loads(arguments)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _notes(request: ChatRequest, habits: Habits, has_system: bool) -> Iterator[str]:
    """What the model must know, and the template will not tell it."""
    if request.tools and not habits.lists_tools:
        yield "\n".join(["You can call these tools:", *(json_text(_declared(tool)) for tool in request.tools)])
    if request.tools and not (habits.lists_tools and habits.explains_calls[has_system]):
        example = write_calls(habits.format, [ToolCall("", "tool_name", '{"argument_name": "value"}')])
        yield f"When you need a tool, call it in exactly this form:\n{example}"
    if request.schema is not None:
        yield f"Answer with JSON only, which fits this schema:\n{json_text(request.schema)}"


def _declared(tool: Tool) -> dict[str, Any]:
    # Templates take these keys for granted.
    parameters: Schema = {"type": "object", **tool.parameters, "properties": tool.parameters.get("properties") or {}}
    return {
        "type": "function",
        "function": {"name": tool.name, "description": tool.description, "parameters": parameters},
    }


def _turns(messages: Sequence[Message], habits: Habits) -> Iterator[Message]:
    numbers = count()
    for message, results in _with_results(messages):
        if message.role == "tool":
            yield _told(message)
        elif message.role == "system" and not habits.later_system:
            yield replace(message, role="user")
        elif message.calls:
            calls = tuple(replace(call, id=_id(call, next(numbers), habits)) for call in message.calls)
            if habits.parallel_calls:
                yield from _exchange(replace(message, calls=calls), results, habits)
                continue
            for call, result in zip(calls, results, strict=True):
                yield from _exchange(replace(message, calls=(call,)), [result], habits)
                message = Message("assistant", "")
        else:
            yield message


def _with_results(messages: Sequence[Message]) -> list[tuple[Message, list[Message | None]]]:
    """Many templates match results to calls by their place. A result that answers no call stays where it is."""
    paired: list[tuple[Message, list[Message | None]]] = []
    # The places that wait for a result, by the id of their call. Some clients give all calls the same.
    places: dict[str, list[tuple[list[Message | None], int]]] = {}
    # Those of the last message. It goes on where it stopped, or thousands of results would take seconds.
    vacant: Iterator[int] = iter(())
    for message in messages:
        if message.role == "tool" and places.get(message.call_id):
            results, index = places[message.call_id].pop()
            results[index] = message
        elif message.role == "tool" and not message.call_id and (free := next(vacant, None)) is not None:
            paired[-1][1][free] = message
        else:
            results = [None for _ in message.calls]
            paired.append((message, results))
            vacant = (index for index, result in enumerate(results) if result is None)
            for index, call in reversed(list(enumerate(message.calls))):
                if call.id:
                    places.setdefault(call.id, []).append((results, index))
    return paired


def _id(call: ToolCall, number: int, habits: Habits) -> str:
    """Kimi writes the id in place of the name. Mistral's templates take only nine letters and digits."""
    return f"functions.{call.name}:{number}" if NUMBER in habits.format.calls.name_close else f"call{number:05}"


def _exchange(message: Message, results: Sequence[Message | None], habits: Habits) -> list[Message]:
    answers = [
        replace(result or Message("tool", "(no result)"), call_id=call.id)
        for call, result in zip(message.calls, results, strict=True)
    ]
    text, silent = message.content, replace(message, content="")
    if not habits.calls:
        asking = [replace(message, content=text + write_calls(habits.format, message.calls), calls=())]
    elif not text or habits.text_of_calls == "beside":
        asking = [message]
    elif habits.text_of_calls == "as_reasoning":
        asking = [replace(silent, reasoning=_paragraphs(message.reasoning, text))]
    else:
        asking = [silent]
        answers[0] = replace(answers[0], content=_paragraphs(f"(With this call you wrote: {text})", answers[0].content))
    return asking + (answers if habits.results else _merged(list(map(_told, answers))))


def _told(result: Message) -> Message:
    return Message("user", f"<tool_response>\n{result.content}\n</tool_response>")


def _merged(turns: Sequence[Message]) -> list[Message]:
    merged = []
    for role, group in groupby(turns, lambda turn: turn.role):
        run = list(group)
        contents, thoughts = zip(*((turn.content, turn.reasoning) for turn in run), strict=True)
        # Only the last of a run can have calls, since results follow them.
        whole = replace(run[-1], content=_paragraphs(*contents), reasoning=_paragraphs(*thoughts))
        merged += run if role == "tool" else [whole]
    return merged


def _alternating(turns: Sequence[Message]) -> list[Message]:
    strict = [] if turns[0].role == "user" else [Message("user", "(start)")]
    for turn in _merged(turns):
        strict += [_FILLER] if turn.role == "user" and strict and strict[-1].role == "tool" else []
        strict.append(turn if turn.content or turn.calls or turn.role == "tool" else replace(turn, content="(empty)"))
    return strict


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _entry(turn: Message, names: dict[str, str], habits: Habits) -> dict[str, Any]:
    """Keys with nothing to say are left out, because templates ask whether they are there."""
    entry: dict[str, Any] = {"role": turn.role, "content": turn.content}
    if turn.reasoning and habits.reasoning == "part":
        entry["content"] = [{"type": "thinking", "thinking": turn.reasoning}, {"type": "text", "text": turn.content}]
    elif turn.reasoning or (turn.role == "assistant" and habits.reasoning == "required_field"):
        entry |= dict.fromkeys(_REASONING_KEYS, turn.reasoning)
    if turn.calls:
        entry["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _arguments(call, habits)}}
            for call in turn.calls
        ]
    if turn.role == "tool":
        entry |= {"tool_call_id": turn.call_id, "name": names.get(turn.call_id, "tool")}
    return entry


def _arguments(call: ToolCall, habits: Habits) -> Any:
    """As text where that can be, which keeps the spacing that the model gave them."""
    if habits.arguments == "either":
        return call.arguments
    values = as_object(call.arguments)
    values = {"invalid_json": call.arguments} if values is None else values
    return values if habits.arguments == "object" else json_text(values)
