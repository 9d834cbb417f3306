"""What a client asks and gets, in no dialect, and what was done to the nodes meanwhile."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Json = dict[str, Any]
# Free text, a tool call, or JSON that fits a schema.
Wanted = Literal["prose", "call", "record"]


class Call(NamedTuple):
    name: str
    arguments: str


@dataclass(frozen=True)
class Turn:
    role: Literal["user", "assistant", "tool"]
    text: str = ""
    call: Call | None = None
    # Of a call, and of its result.
    call_id: str = ""


@dataclass(frozen=True)
class Ask:
    # Stands for the conversation. It is in this one's prompts, and in no other's.
    code: str
    kind: Wanted
    dialect: str
    stream: bool
    model: str
    system: str
    turns: tuple[Turn, ...]
    # Their parameters, by name.
    tools: dict[str, Json]
    schema: Json | None
    max_tokens: int


@dataclass
class Reply:
    # "left" is by the client; "broken" is a connection that was refused or cut.
    ending: Literal["answer", "error", "left", "broken", "hung", "malformed"] = "malformed"
    status: int = 0
    model: str = ""
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    is_cut: bool = False
    prompt_tokens: int = 0
    cached_tokens: int = 0
    # Of any ending but an answer.
    reason: str = ""


@dataclass(frozen=True)
class Exchange:
    ask: Ask
    reply: Reply
    node: str
    began: float
    ended: float


@dataclass
class Trouble:
    name: str
    node: str
    began: float
    ended: float = math.inf


class Census(NamedTuple):
    """Of one node's processes together."""

    resident_bytes: int
    descriptors: int
    threads: int
    processes: int
