"""Keeps a watch on each member, and this node's own news up to date, as the roster and the addresses change."""

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from edgeserve.home import unwritable
from edgeserve.net.address import Address
from edgeserve.pool.net import news
from edgeserve.pool.net.book import Book, shareable
from edgeserve.pool.net.connections import Connections
from edgeserve.pool.net.scout import Scout
from edgeserve.pool.net.watch import Surroundings, Watch
from edgeserve.pool.records import Peer, own_versions
from edgeserve.pool.trust.membership import Membership
from edgeserve.pool.trust.roster import Revocation, Roster, Statements

CLONE = (
    "Another daemon runs from a copy of this home, so this one has taken a new identity and has no peers: "
    "pair it with `edgeserve invite` and `edgeserve join`."
)


class Circle:
    def __init__(self, folder: Path, name: str, given: Sequence[Address]) -> None:
        self._membership, self._book = Membership(folder, self._roster_changed), Book(folder, given)
        self.around = Surroundings(self._membership, self._book, Connections(), self._hear, self.review)
        self.feed = news.Feed()
        self.watches: dict[str, Watch] = {}
        # Replaced as a whole, since threads read it.
        self.peers: dict[str, Peer] = {}
        # Set at the next change, and then replaced.
        self.change = asyncio.Event()
        # For the user.
        self.notice: str | None = None
        rank = (self._membership.has_moved, time.time(), secrets.randbits(52))
        self._about = news.About(name=name, versions=own_versions(), rank=rank)
        self._scout = Scout(self.around, lambda node: node in self.peers and self.peers[node].alive, self._met_clone)
        self._tasks: set[asyncio.Task[None]] = set()
        self._forgotten_by: dict[str, set[str]] = {}
        self._leads: dict[str, set[Address]] = {}
        self._shown: tuple[object, ...] = ()
        self._closed = False

    def start(self) -> None:
        self.feed.update(about=self._about, report={})
        self._roster_changed(self._membership.roster)
        self._keep(asyncio.create_task(self._scout.run()))

    async def close(self) -> None:
        self._closed = True
        self.around.connections.end()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def disputed(self) -> set[str]:
        """Members that another has forgotten. It lasts only if two nodes have forgotten each other."""
        return {node for member in self.peers for node in self._forgotten_by.get(member, ()) if node in self.peers}

    def try_again(self, node: str | None = None) -> None:
        """Those that are absent: one, or all."""
        self._leads = {each: leads for each, leads in self._leads.items() if node not in (None, each)}
        self.review()

    def called(self, node: str, address: Address) -> None:
        self._book.called_from[node] = address
        self.try_again(node)

    def review(self) -> None:
        """After anything that may have changed a peer or an address."""
        book, own_id = self._book, self._membership.id
        named = _named_apart([watch.peer for watch in self.watches.values()], self._about.name)
        self.peers = {peer.id: peer for peer in named}
        known = {node: shareable(book.first_hand(node)) for node in self.watches}
        self.feed.update(addresses=known | {own_id: shareable(book.own)})
        absent = {node: watch for node, watch in self.watches.items() if not watch.peer.alive}
        leads = {node: (watch.pause, book.candidates(node)) for node, watch in absent.items()}
        leads["scout"] = (self._scout.pause, self._scout.leads())
        for node, (pause, addresses) in leads.items():
            if not self._leads.get(node, set()).issuperset(addresses):
                pause.end()
        self._leads = {node: set(addresses) for node, (_, addresses) in leads.items()}
        if (shown := (own_id, book.own, named)) != self._shown:
            self._shown = shown
            self.change.set()
            self.change = asyncio.Event()

    def _keep(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _hear(self, member: str, statements: Statements) -> None:
        self._forgotten_by[member] = {each.subject for each in statements if isinstance(each, Revocation)}
        try:
            self._membership.adopt(self._membership.roster.merged(statements))
        except OSError as error:
            logging.warning("A change of the pool's members is not saved. %s", unwritable(error))

    def _met_clone(self, other: news.About) -> None:
        if self._about.rank > other.rank:
            self._membership.renew()
            self.notice = CLONE
            logging.warning(CLONE)

    def _roster_changed(self, before: Roster) -> None:
        roster, connections = self._membership.roster, self.around.connections
        # First, so that those who are gone get neither a new stream nor the news.
        self.peers = {node: peer for node, peer in self.peers.items() if node in roster.members}
        for node in self.watches.keys() - roster.members.keys():
            watch = self.watches.pop(node)
            watch.line = None
            watch.task.cancel()
            connections.end(node)
        if roster.own != before.own:
            connections.end()
        if not self._closed:
            for node in roster.members.keys() - self.watches.keys():
                self.watches[node] = Watch(node, self.around)
                self._keep(self.watches[node].task)
        self._book.keep_only(roster.members)
        self.feed.update(statements=roster.statements)
        self.review()


def _named_apart(peers: Sequence[Peer], own_name: str) -> list[Peer]:
    uses = Counter(name.casefold() for name in [own_name, *(peer.name for peer in peers)])
    named = [
        replace(each, name=f"{each.name}-{each.id[:6]}") if uses[each.name.casefold()] > 1 else each for each in peers
    ]
    return sorted(named, key=lambda peer: (peer.name.casefold(), peer.id))
