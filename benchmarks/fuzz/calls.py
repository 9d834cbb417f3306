"""Any text parses, to the same pieces wherever it is cut, and a call that is sent whole has JSON arguments.

An input is a byte for the format, one of flags, and the text. There, a byte over 127 stands for a piece of markup.
"""

import json
import re
from collections.abc import Iterator
from functools import cache

from edgeserve.chat.formats import Format, write_calls
from edgeserve.chat.formats.output import HELD_CHARACTERS
from edgeserve.chat.records import Tool, ToolCall
from tests.chat.formats.parsing import FORMATS, NOTE, parse_chunks

TOOLS = (NOTE, Tool("odd (name)", parameters={"properties": {"a=b": {"type": "array"}, "n": {"type": ["integer"]}}}))
CALLS = [
    ToolCall("", "note", json.dumps({"text": "a\\b\n'\"é", "more": {"x": None}})),
    ToolCall("", "odd (name)", json.dumps({"a=b": [1.5, True, "c"], "n": -2})),
]
_MARKUP = re.compile(r"<[^<>]+>|\[/?[A-Z_]+]|[^\0-\x7f]")
_ODD = ["\\ud83d", "\\u00e9", "\u2028", "🦉", "long " * 60, "[" * 101, "9" * 400, '"arguments": "{']


def seeds() -> Iterator[bytes]:
    for number, format in enumerate(FORMATS):
        places = {text: chr(128 + place) for place, text in enumerate(_spellings(format))}
        yield bytes([number, 0]) + _MARKUP.sub(lambda found: places[found[0]], _sample(format)).encode("latin-1")  # noqa: B023


def check(data: bytes) -> None:
    number, flags = data[:2].ljust(2)
    format = FORMATS[number % len(FORMATS)]
    spellings = _spellings(format)
    text = "".join(chr(byte) if byte < 128 else spellings[(byte - 128) % len(spellings)] for byte in data[2:])
    cut_short, step = bool(flags & 1), 1 + (flags >> 4)
    tools, tail = () if flags & 2 else TOOLS, format.thinking.open if flags & 4 and format.thinking else ""
    answer = parse_chunks(format, [text], tools, tail, cut_short=cut_short)
    chunks = [text[start : start + step] for start in range(0, len(text), step)]
    assert parse_chunks(format, chunks, tools, tail, cut_short=cut_short) == answer, repr(text)
    for part in (answer.text, answer.reasoning, *(part for call in answer.raw_calls for part in call)):
        part.encode()
    for name, arguments in answer.raw_calls:
        assert name and (len(arguments) > HELD_CHARACTERS or isinstance(json.loads(arguments), dict)), repr(text)


def _sample(format: Format) -> str:
    thoughts = f"{format.thinking.open}Hm.{format.thinking.close}" if format.thinking else ""
    return f"{thoughts}{format.text_open}Sure.{format.text_close}{write_calls(format, CALLS)}{format.end}"


@cache
def _spellings(format: Format) -> list[str]:
    calls = format.calls
    others = *calls.trigger_aliases, *calls.other_triggers, *calls.other_call_opens, *calls.other_call_closes
    return list(dict.fromkeys([*_MARKUP.findall(_sample(format)), *format.tokens, *others, *_ODD]))
