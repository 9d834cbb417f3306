"""What is done to the nodes. Each is a context that lasts a while, and is given the node to do it to."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import NamedTuple

import psutil

from benchmarks.soak.nodes import Node
from edgeserve.engine.supervision.process import EngineProcess
from tests.api.daemons import eventually

_COMPUTING = {EngineProcess.module, "edgeserve.pool.worker.main"}


class Kind(NamedTuple):
    name: str
    strike: Callable[[Node, random.Random], AbstractContextManager[None]]
    nodes: Sequence[str]
    # As a multiple of the pause between troubles.
    length: float


@contextmanager
def _engine_killed(node: Node, chance: random.Random) -> Iterator[None]:
    """Or a worker. A node that computes nothing just now is spared."""
    with suppress(psutil.Error, IndexError):
        chance.choice([process for process in node.family() if _COMPUTING & set(process.cmdline())]).kill()
    yield


@contextmanager
def _peer_killed(node: Node, _: random.Random) -> Iterator[None]:
    """Only the daemon: its children must end by themselves."""
    node.daemon.process.kill()
    node.daemon.process.wait()
    yield
    eventually(lambda: _starts(node))


def _starts(node: Node) -> bool:
    """On a full disk, or without memory, it rightly refuses."""
    with suppress(AssertionError):
        node.start()
        return True
    return False


@contextmanager
def _peer_unplugged(node: Node, chance: random.Random) -> Iterator[None]:
    node.host.unplug(unnoticed=chance.random() < 0.5)
    yield
    node.host.replug()


@contextmanager
def _model_switched(node: Node, _: random.Random) -> Iterator[None]:
    """Either switch may be refused, for want of memory or of the peer that has the model."""
    first, *others = (model["id"] for model in node.daemon.http.get("/v1/models").json()["data"])
    for name in others[:1]:
        node.tell("model", model=name)
    yield
    node.tell("model", model=first)


# One of each list goes on at a time. Ash's daemon is never killed, so that what it leaks adds up.
BLOWS = [
    Kind("engine killed", _engine_killed, ["ash"], 0),
    Kind("engine killed", _engine_killed, ["birch"], 0),
    Kind("peer killed", _peer_killed, ["birch"], 0.2),
    Kind("peer unplugged", _peer_unplugged, ["birch"], 0.3),
]
BURDENS = [
    Kind("memory short", lambda node, chance: node.short_of_memory(chance.uniform(0.4, 1.1)), ["ash", "birch"], 0.7),
    Kind("disk full", lambda node, _: node.with_full_disk(), ["ash", "birch"], 1),
    Kind("model switched", _model_switched, ["ash"], 0.7),
]


def dealt(kinds: Sequence[Kind], chance: random.Random) -> Iterator[Kind]:
    """For ever. Each comes once before any comes again."""
    while True:
        yield from chance.sample(kinds, len(kinds))
