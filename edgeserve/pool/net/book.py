"""Where each node may be found, and what is remembered of it between starts. An address proves nothing."""

import ipaddress
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

from edgeserve.errors import UserError
from edgeserve.net.address import is_loopback
from edgeserve.pool.records import Address, Name, NodeId, Sighting, Versions
from edgeserve.pool.trust import files

FILE = "addresses.json"
MAX_ADDRESSES, MAX_SIGHTINGS = 12, 256


@lru_cache(1024)
def _is_plain_ip(address: Address) -> bool:
    """A name would have to be looked up, and a scope means nothing on another machine."""
    try:
        ip = ipaddress.ip_address(address.host)
    except ValueError:
        return False
    return 0 < address.port < 2**16 and "%" not in address.host and not (ip.is_multicast or ip.is_unspecified)


def shareable(addresses: Iterable[Address]) -> tuple[Address, ...]:
    return tuple(filter(_is_plain_ip, dict.fromkeys(addresses)))[:MAX_ADDRESSES]


Addresses = Annotated[tuple[Address, ...], Field(max_length=256), AfterValidator(shareable)]


class Contact(BaseModel):
    name: Name
    versions: Versions
    # The one that worked, and then those that it listens on.
    addresses: tuple[Address, ...]


class _Saved(files.Saved):
    port: Annotated[int, Field(ge=0, lt=2**16)] = 0
    contacts: dict[NodeId, Contact] = Field(default_factory=dict)


class Book:
    def __init__(self, folder: Path, given: Sequence[Address]) -> None:
        self._path, self._saved = folder / FILE, _Saved()
        # All of it can be learnt again.
        with suppress(OSError, ValueError, UserError):
            self._saved = files.load(self._path, _Saved) or self._saved
        # By hand, each with the node that last answered there.
        self.given: dict[Address, str | None] = dict.fromkeys(given)
        self.own: tuple[Address, ...] = ()
        self.sightings: dict[str, Sighting] = {}
        # Where a node last connected from, with the port that it listens on.
        self.called_from: dict[str, Address] = {}
        # By the member who said so.
        self._hearsay: dict[str, dict[str, list[Address]]] = {}

    @property
    def last_port(self) -> int:
        return self._saved.port

    def contact(self, node: str) -> Contact | None:
        return self._saved.contacts.get(node)

    def candidates(self, node: str) -> list[Address]:
        """The most promising first."""
        given = [address for address, answered in self.given.items() if answered == node]
        sighted = self.sightings[node].addresses[:MAX_ADDRESSES] if node in self.sightings else ()
        heard = shareable(address for said in self._hearsay.values() for address in said.get(node, ()))
        return list(filter(self.may_dial, dict.fromkeys([*given, *sighted, *self.first_hand(node), *heard])))

    def first_hand(self, node: str) -> list[Address]:
        contact, called_from = self.contact(node), self.called_from.get(node)
        known = contact.addresses if contact else ()
        return [*known[:1], *([called_from] if called_from else []), *known[1:]]

    def may_dial(self, address: Address) -> bool:
        on_a_network = not all(is_loopback(own.host) for own in self.own)
        return address not in self.own and (on_a_network or is_loopback(address.host))

    def sight(self, sighting: Sighting) -> None:
        self.sightings.pop(sighting.id, None)
        self.sightings[sighting.id] = sighting
        if len(self.sightings) > MAX_SIGHTINGS:
            del self.sightings[next(iter(self.sightings))]

    def hear(self, member: str, at: Address, said: Mapping[str, Sequence[Address]]) -> None:
        """Another machine's loopback is not ours."""
        self._hearsay[member] = {
            node: [address for address in addresses if is_loopback(at.host) or not is_loopback(address.host)]
            for node, addresses in said.items()
        }

    def met(self, member: str, at: Address, name: str, versions: Versions) -> None:
        addresses = tuple(dict.fromkeys([at, *self._hearsay.get(member, {}).get(member, ())]))
        self._save(contacts=self._saved.contacts | {member: Contact(name=name, versions=versions, addresses=addresses)})

    def listening(self, addresses: Sequence[Address]) -> None:
        self.own = tuple(addresses)
        if addresses:
            self._save(port=addresses[0].port)

    def keep_only(self, members: Collection[str]) -> None:
        self._hearsay = {member: said for member, said in self._hearsay.items() if member in members}
        self._save(contacts={node: contact for node, contact in self._saved.contacts.items() if node in members})

    def _save(self, **parts: object) -> None:
        if (saved := self._saved.model_copy(update=parts)) != self._saved:
            self._saved = saved
            with suppress(OSError):
                files.save(self._path, saved, lasting=False)
