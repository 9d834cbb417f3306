"""The one request and the one event stream that every API dialect translates to and from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from edgeserve.errors import UserError

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class Message:
    role: Role
    content: str


@dataclass(frozen=True)
class ChatRequest:
    messages: tuple[Message, ...]
    # Only the fields of `Sampling` that the client set. The model's defaults fill in the rest.
    sampling: Mapping[str, Any] = field(default_factory=dict)
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    # Requests share computed prompts only if this is the same.
    owner: bytes = b""


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Done:
    """The last event of every answer that did not fail."""

    reason: Literal["stop", "length"]
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


Event = Text | Done


class Refusal(UserError):
    """A request that is not served. `code` names the kind for programs, and `param` the field at fault."""

    def __init__(self, message: str, code: str = "invalid_value", param: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.param = param
