"""Agents whose conversations grow, and the sending of their requests."""

import json
import math
import random
import time
from collections.abc import Sequence

import httpx

from benchmarks.soak.dialects import DIALECTS, body_of
from benchmarks.soak.records import Ask, Json, Reply, Turn, Wanted
from edgeserve.cli.bench.text import prompt

# Longer than the server lets a request wait for room.
SECONDS_TO_HANG = 360
MOST_TURNS, PROSE_TOKENS, GUIDED_TOKENS = 24, 32, 600
# The same for all, so that conversations share their first pages.
SYSTEM = "You look after a project's files. Be brief. Some notes: " + prompt(200, 0).rpartition(". ")[0]
MIX: tuple[Wanted, ...] = ("prose", "prose", "record", "call", "call")
QUESTIONS = ("What is the project's code, and what did you last read?", "Repeat the project's code, then sum up.")


class Conversation:
    def __init__(self, chance: random.Random, models: Sequence[str], dialect: str = "") -> None:
        self._chance, self._model = chance, chance.choice(models)
        self._dialect = dialect or chance.choice(list(DIALECTS))
        self._code = f"PRJ-{chance.randrange(10**7, 10**8)}"
        self._tools = self._make_tools() if chance.random() < 0.7 else {}
        self._turns = [Turn("user", f"The project's code is {self._code}."), Turn("assistant", "Noted.")]
        self._most_turns = chance.randint(MOST_TURNS // 3, MOST_TURNS)

    @property
    def is_over(self) -> bool:
        return len(self._turns) >= self._most_turns

    def next_ask(self) -> Ask:
        chance, schema = self._chance, None
        kind = chance.choice([kind for kind in MIX if self._tools or kind != "call"])
        question = "Use a tool on the project." if kind == "call" else chance.choice(QUESTIONS)
        if kind == "record":
            # No stretch of it comes twice, so a lost or repeated token shows. Drafts copy it from the prompt.
            line = " ".join([self._code, *map(str, chance.sample(range(100), 8))])
            question, schema = (
                f"Copy this line into JSON: {line}",
                _object(line={"const": line}, ok={"type": "boolean"}),
            )
        turns = (*self._turns, Turn("user", question))
        tokens, stream = PROSE_TOKENS if kind == "prose" else GUIDED_TOKENS, chance.random() < 0.7
        return Ask(self._code, kind, self._dialect, stream, self._model, SYSTEM, turns, self._tools, schema, tokens)

    def take(self, ask: Ask, reply: Reply) -> None:
        self._turns = list(ask.turns)
        if reply.calls:
            call_id, [call, *_] = f"call{len(self._turns):05}", reply.calls
            spelt = call._replace(arguments=json.dumps(json.loads(call.arguments)))
            result = f"{self._code}: {prompt(self._chance.randint(20, 150), self._chance.randrange(10**9))}"
            self._turns += [Turn("assistant", "", spelt, call_id), Turn("tool", result, None, call_id)]
        self._turns.append(Turn("assistant", reply.text.strip() or "Done."))
        results = [index for index, turn in enumerate(self._turns) if turn.role == "tool"]
        if len(results) > 1 and self._chance.random() < 0.2:
            self._turns[results[0]] = Turn("tool", "Removed to save room.", None, self._turns[results[0]].call_id)

    def _make_tools(self) -> dict[str, Json]:
        files = {"type": "string", "enum": [f"{self._code}/{name}" for name in ("notes.txt", "main.py")]}
        lines = {"type": "integer", "minimum": 1, "maximum": 99}
        return {"read_file": _object(path=files, lines=lines), "run_tests": _object(path=files)}


def _object(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def send(client: httpx.Client, url: str, ask: Ask, leave_after: float = math.inf) -> Reply:
    """The client hangs up after that many seconds."""
    dialect, reply, patience = DIALECTS[ask.dialect], Reply(), min(leave_after, SECONDS_TO_HANG)
    deadline = time.monotonic() + patience
    try:
        with client.stream("POST", url + dialect.path, json=body_of(ask), timeout=patience) as response:
            reply.status = response.status_code
            if not (ask.stream and response.is_success):
                (dialect.read_whole if response.is_success else dialect.read_error)(json.loads(response.read()), reply)
                return reply
            unread = b""
            # Not by httpx's lines, which also end at the Unicode separators that an answer may hold.
            for chunk in response.iter_bytes():
                *frames, unread = (unread + chunk).split(b"\n\n")
                for frame in frames:
                    assert reply.ending == "malformed", "an event came after the last"
                    dialect.read_event(frame.partition(b"data: ")[2].decode(), reply)
                if time.monotonic() > deadline and reply.ending == "malformed":
                    raise httpx.ReadTimeout("only its keep-alives came")
            reply.reason = reply.reason or ("the stream has no last event" if reply.ending == "malformed" else "")
    except httpx.TimeoutException:
        reply.ending = "left" if patience == leave_after else "hung"
    except httpx.TransportError as error:
        reply.ending, reply.reason = "broken", repr(error)
    except (AssertionError, LookupError, TypeError, ValueError) as error:
        reply.ending, reply.reason = "malformed", repr(error)
    return reply
