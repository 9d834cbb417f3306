"""What the pool knows of its nodes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from typing import Annotated, Any, Generic, TypeVar

from pydantic import AfterValidator, StringConstraints, TypeAdapter, ValidationError

from edgeserve.install.installed import built_backends
from edgeserve.net.address import MAX_NAME_CHARACTERS
from edgeserve.net.address import Address as Address
from edgeserve.placement.nodes import Link

MAX_SENTENCE_CHARACTERS = 500
Value = TypeVar("Value")
# A digest of the node's public key. Key everything by it: names change, and two nodes may choose the same one.
NodeId = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{30}$")]
Version = Annotated[str, StringConstraints(pattern=r"^[0-9A-Za-z.+!_-]{1,40}$")]


class Unreachable(ConnectionError):
    """The peer is away, forgotten, or does not serve what was asked for."""


@dataclass(frozen=True)
class Versions:
    edgeserve: Version
    # Of llama-cpp-python. Nodes that differ in it share no compute.
    engine: Version


@cache
def own_versions() -> Versions:
    return Versions(version("edgeserve"), version("llama-cpp-python") + "+no-rpc" * ("rpc" not in built_backends()))


def plain_name(text: str) -> str:
    """One short line without control characters, whoever wrote it."""
    shown = "".join(letter if letter.isprintable() else " " for letter in text[: 10 * MAX_NAME_CHARACTERS])
    return " ".join(shown.split())[:MAX_NAME_CHARACTERS].strip() or "unnamed"


def plain_sentence(text: str) -> str:
    """What a peer says went wrong, fit to be shown."""
    return "".join(filter(str.isprintable, text[:MAX_SENTENCE_CHARACTERS]))


Name = Annotated[str, AfterValidator(plain_name)]


@dataclass(frozen=True)
class Sighting:
    """What a node announces. Anyone can claim any of it, so it only says where to try."""

    id: str
    name: str
    # Of edgeserve.
    version: str
    # IP addresses, the most promising first.
    addresses: tuple[Address, ...]


@dataclass(frozen=True)
class Peer:
    """Another member of the pool, at one moment."""

    id: str
    # Plain text, and unique among this node and its peers.
    name: str
    # None until it has been heard from.
    versions: Versions | None = None
    # Where it answers. None while it is away.
    address: Address | None = None
    # Grows each time it comes back. Its connections, and whatever it held for us, end with the visit.
    visit: int = 0
    # None until it has been measured in this visit.
    link: Link | None = None
    # JSON by the section's name, and empty while it is away. Read it with `Section.of`.
    report: Mapping[str, Any] = field(default_factory=dict)
    # It answers, but has forgotten this node or has not heard of it yet.
    refuses: bool = False

    @property
    def alive(self) -> bool:
        return self.address is not None

    @property
    def same_engine(self) -> bool:
        return self.versions is not None and self.versions.engine == own_versions().engine


class Section(Generic[Value]):
    """A feature's part of every node's report. `shape` is any type that pydantic can check.

    MODELS = Section("models", tuple[Listed, ...])
    pool.publish(MODELS, listed)
    theirs = MODELS.of(peer)
    """

    def __init__(self, name: str, shape: type[Value]) -> None:
        self.name, self._adapter = name, TypeAdapter(shape)
        # By peer: its JSON, and what was made of it.
        self._read: dict[str, tuple[object, Value | None]] = {}

    def of(self, peer: Peer) -> Value | None:
        """None if the peer is away, has not published it, or has published something else."""
        if (published := peer.report.get(self.name)) is None:
            return None
        if peer.id not in self._read or self._read[peer.id][0] is not published:
            try:
                self._read[peer.id] = published, self._adapter.validate_python(published)
            except ValidationError:
                self._read[peer.id] = published, None
        return self._read[peer.id][1]

    def as_json(self, value: Value) -> Any:
        return self._adapter.dump_python(value, mode="json")
