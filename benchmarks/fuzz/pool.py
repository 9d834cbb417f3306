"""Whatever a member says is refused or can be used: in the roster, in a plan, or by the sampler.

pydantic reads the JSON, so changes to its bytes would seldom get as far as our code. An input is a byte for the kind of
message, and then edits to a sound one: two bytes for a place in it, and one for what to put there.
"""

import json
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from edgeserve.daemon.team import outlook
from edgeserve.daemon.team.offers import OFFER, Loaded, Offer
from edgeserve.daemon.team.terms import Line, Order, is_sound
from edgeserve.engine.messages import Generate
from edgeserve.engine.records import Beams, Constraint, ModelFacts, Output, Sampling
from edgeserve.engine.sampling import Sampler
from edgeserve.errors import UserError
from edgeserve.home import home
from edgeserve.models import store
from edgeserve.net.address import Address
from edgeserve.placement.nodes import ComputeRate, Gpu, Link
from edgeserve.placement.planner import make_plan
from edgeserve.placement.records import Wishes
from edgeserve.pool.models import offers
from edgeserve.pool.net.book import Book
from edgeserve.pool.net.news import About, News
from edgeserve.pool.net.wire import LENGTH_BYTES, read_record
from edgeserve.pool.records import Peer, own_versions
from edgeserve.pool.trust.identity import new_identity
from edgeserve.pool.trust.roster import Roster
from tests.placement.samples import FAST, GB, LARGE, node

# As JSON. None takes the value away.
VALUES = [None, "0", "1", "-1", "2", "0.5", "1e-30", "1e18", "1e308", "1e999", "NaN", "true", "null", "[]", "{}"]
VALUES += [str(2**31), str(2**64)]
VALUES += ["9" * 400, *map(json.dumps, ["", "../../x.gguf", "/x.gguf", "\x1b[2J", "a" * 300, "fe80::1%x", "2" * 30])]
OWN, MEMBER, THIRD = (new_identity() for _ in range(3))
PEER = Peer(MEMBER.id, "birch", own_versions(), Address("192.0.2.2", 1), 1)
HERE = replace(node(2 * GB), engine=own_versions().engine, links=(Link("birch", *FAST),))
SHAPE = replace(LARGE, layers=2, layer_expert_bytes=LARGE.layer_expert_bytes[:2], by_layer=LARGE.by_layer[:2])
FACTS = ModelFacts("any", 4096, 1, 300, None, "", "", None, {}, {}, most_beams=4, sliding_tokens=4096)
ROSTER = Roster(OWN).admitting(MEMBER.certificate, "birch")


def _hear_news(text: bytes) -> None:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(len(text).to_bytes(LENGTH_BYTES) + text)
        news = read_record(ours, News)
    assert ROSTER.merged(news.statements or ()).members.keys() <= {MEMBER.id, THIRD.id}
    (book := Book(home(), ())).hear(MEMBER.id, Address("192.0.2.2", 1), news.addresses or {})
    assert all(0 < address.port < 2**16 for address in book.candidates(THIRD.id))
    assert not news.about or news.about.name.isprintable()


def _plan_with_offer(text: bytes) -> None:
    if offer := OFFER.of(replace(PEER, report={OFFER.name: json.loads(text)})):
        asker = outlook.Asker(OWN.id, "same", True, 1024, "f16", True, frozenset(), {})
        _plan(SHAPE, *outlook.nodes_of(asker, [(PEER, offer)]))


def _plan_with_shape(text: bytes) -> None:
    if (shape := Line.model_validate_json(text).shape) and is_sound(shape):
        _plan(shape, replace(HERE, name="birch", links=()))


def _plan(shape: Any, *peers: Any) -> None:
    with suppress(UserError):
        json.dumps(make_plan(shape, [HERE, *peers], Wishes(context=1024)).as_json(), allow_nan=False)


def _sample_for_order(text: bytes) -> None:
    if (order := Order.model_validate_json(text)).suits(FACTS):
        sampler = Sampler(order.sampling, FACTS.vocabulary_size, [], order.prompt, order.generated)
        # The engine ends that one request.
        with suppress(FloatingPointError), np.errstate(all="ignore"):
            assert 0 <= sampler.sample(np.linspace(-5, 5, FACTS.vocabulary_size, dtype=np.float32)) < 300


def _place_model(text: bytes) -> None:
    if (offer := offers.Offer.model_validate_json(text)).digest:
        folder, names = offers.place_for(offer, [])
        stores = store.downloads(), store.conversions(), store.from_peers()
        assert all(any(map((folder / name).resolve().is_relative_to, map(Path.resolve, stores))) for name in names)


def _messages() -> Iterator[tuple[Callable[[bytes], None], object]]:
    statements = Roster(MEMBER).admitting(THIRD.certificate, "cedar").revoking("3" * 30).statements
    about = About(name="birch", versions=own_versions(), rank=(False, 1.0, 1))
    yield _hear_news, News(about=about, statements=statements, addresses={THIRD.id: (Address("192.0.2.3", 1),)})
    gpu = Gpu("CUDA0", 8 * GB, 4e11, ComputeRate(1, 3e11, 1e13), 1e10, 1e-5)
    machine = replace(node(30 * GB), gpus=(gpu,), links=(Link(MEMBER.id, *FAST),))
    yield _plan_with_offer, Offer(machine, {OWN.id: GB}, (Loaded("same", (MEMBER.id,), 4096, GB, 0, True),))
    yield _plan_with_shape, Line(shape=SHAPE)
    output = Output(Constraint("start: /a/", frozenset([1])), 2, frozenset([2]), beams=Beams(2))
    sampling = Sampling(0.7, 20, 0.9, 0.1, 1.1, 0.1, 0.1, {3: 1.0}, 1)
    yield _sample_for_order, Order.of(Generate([1, 2], sampling, 5, b"me", [3], output=output))
    origin = offers.Origin(repository="maker/model", tag="Q4_K_M", converted=False)
    file = offers.OfferedFile(name="model.gguf", size=1, sha256="0" * 64)
    yield _place_model, offers.Offer(name="model", origin=origin, files=(file,), sampling={"top_p": 0.5}, embeds=False)


MESSAGES = [(take, TypeAdapter(type(message)).dump_json(message)) for take, message in _messages()]


def seeds() -> Iterator[bytes]:
    return (bytes([kind, 0, 0, 1][:size]) for kind in range(len(MESSAGES)) for size in (1, 4))


def check(data: bytes) -> None:
    take, sound = MESSAGES[sum(data[:1]) % len(MESSAGES)]
    message, edits = json.loads(sound), data[1:25]
    for place, choice in struct.iter_unpack("<HB", edits[: len(edits) // 3 * 3]):
        places = list(_places(message)) or [({None: None}, None)]
        parent, key = places[place % len(places)]
        if (value := VALUES[choice % len(VALUES)]) is None:
            del parent[key]
        else:
            parent[key] = json.loads(value)
    with suppress(*[ValidationError] * bool(edits)):
        take(json.dumps(message).encode())


def _places(value: object) -> Iterator[tuple[Any, Any]]:
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from _places(inner)
