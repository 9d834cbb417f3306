"""What the daemon and its engine process say to each other, over a pipe that only they hold."""

import pickle
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any

from edgeserve.engine.gpu_records import GpuPlan
from edgeserve.engine.records import Cached, Finish, MemoryLimit, ModelFacts, Output, Prompt, Sampling, Token
from edgeserve.engine.reports import (
    Activity,
)
from edgeserve.kv.peers.protocol import Sources

if TYPE_CHECKING:
    import asyncio

# A resumed request that has come this far without another crash is no longer a suspect.
TOKENS_TO_CLEAR_SUSPICION = 32
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Generate:
    prompt: Sequence[int]
    sampling: Sampling
    max_tokens: int
    # Requests share KV only if this is the same.
    owner: bytes = b""
    generated: Sequence[int] = ()
    # A request that may have crashed the engine runs by itself, so that it takes no other with it.
    alone: bool = False
    output: Output = Output()
    # Peers that may have pages of it.
    sources: Sources | None = None


@dataclass(frozen=True)
class Cancel:
    pass


@dataclass(frozen=True)
class Tokenise:
    prompt: Prompt


@dataclass(frozen=True)
class Report:
    pass


@dataclass(frozen=True)
class ClearPages:
    pass


@dataclass(frozen=True)
class Cleared:
    pass


@dataclass(frozen=True)
class FindPages:
    """Gives two sizes for each hint: of the page and of its checkpoint, or 0. The disk is not looked at."""

    kv_format: str
    hints: Sequence[bytes]


@dataclass(frozen=True)
class ReadPage:
    """Gives a Piece. From offset 0 until EndLoan, the engine keeps the page under that number."""

    loan: int
    kv_format: str
    hint: bytes
    is_checkpoint: bool
    offset: int = 0


@dataclass(frozen=True)
class Piece:
    # 0 if the page is not there.
    page_bytes: int
    data: bytes


@dataclass(frozen=True)
class EndLoan:
    loan: int


@dataclass(frozen=True)
class KeepSources:
    """Nothing more is taken from any other node for the requests that are open."""

    nodes: frozenset[str]


@dataclass(frozen=True)
class TuneGpus:
    """To a plan that loads like the engine's own. Gives the bytes that are then free on each GPU."""

    # None only asks.
    plan: GpuPlan | None = None


@dataclass(frozen=True)
class Admitted:
    """The request is about to be computed."""


@dataclass(frozen=True)
class Failed:
    reason: str


# These mean something only to one process on this node.
LocalCommand = FindPages | ReadPage | EndLoan | KeepSources | TuneGpus
Command = Generate | Cancel | Tokenise | Report | MemoryLimit | ClearPages | LocalCommand
Reply = ModelFacts | Admitted | Cached | Cleared | Token | Finish | Failed | Activity | Piece | list[int]


def encode(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


def read(stream: IO[bytes]) -> Any:
    """Raises EOFError once the other side has gone."""
    header = stream.read(_LENGTH.size)
    if len(header) < _LENGTH.size:
        raise EOFError
    return pickle.loads(stream.read(*_LENGTH.unpack(header)))


async def receive(stream: "asyncio.StreamReader") -> Any:
    """Raises EOFError once the other side has gone."""
    return pickle.loads(await stream.readexactly(*_LENGTH.unpack(await stream.readexactly(_LENGTH.size))))
