"""What `invite`, `join`, `peers` and `forget` do in the daemon."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from edgeserve.errors import UserError
from edgeserve.net.address import Address
from edgeserve.pool.records import Peer, own_versions, plain_name

# The API imports this before the pool starts, and should not wait for its libraries.
if TYPE_CHECKING:
    from edgeserve.pool.pool import Pool

SECONDS_TO_MEET, SECONDS_TO_PART = 3, 2
LEAST_ID_DIGITS = 6
MAX_INVITATION_SECONDS = 86400


def overview(pool: "Pool") -> dict[str, Any]:
    unpaired = [seen for node, seen in pool.book.sightings.items() if node != pool.id and not pool.peer(node)]
    disputed = pool.circle.disputed()
    return {
        "id": pool.id,
        "name": pool.name,
        "versions": asdict(own_versions()),
        "addresses": [str(address) for address in pool.book.own],
        "notice": pool.circle.notice,
        "peers": [_entry(peer) | {"disputed": peer.id in disputed} for peer in pool.peers()],
        "unpaired": [
            {
                "id": plain_name(seen.id),
                "name": plain_name(seen.name),
                "version": plain_name(seen.version),
                "address": str(seen.addresses[0]) if seen.addresses else None,
            }
            for seen in sorted(unpaired, key=lambda seen: seen.name)
        ],
    }


def _entry(peer: Peer) -> dict[str, Any]:
    return {
        "id": peer.id,
        "name": peer.name,
        "alive": peer.alive,
        "refuses": peer.refuses,
        "address": str(peer.address) if peer.address else None,
        "versions": asdict(peer.versions) if peer.versions else None,
        "same_engine": peer.same_engine if peer.versions else None,
        "link": {name: value for name, value in asdict(peer.link).items() if name != "to"} if peer.link else None,
    }


def invite(pool: "Pool", seconds: float) -> dict[str, Any]:
    if not pool.book.own:
        raise UserError("This node is on no network: connect it, or check `--interfaces` of `up`.")
    if pool.membership.roster.is_full:
        raise UserError(
            "This pool has had too many joins: begin a new one with `edgeserve forget --self` on each node."
        )
    code = pool.membership.invite(seconds).text()
    return {"code": code, "seconds": seconds, "addresses": [str(address) for address in pool.book.own]}


async def join(pool: "Pool", text: str, address: Address | None, merge: bool) -> dict[str, Any]:
    from edgeserve.pool.trust.codes import read_code

    await pool.pairing.join(read_code(text), address, merge)
    pool.circle.notice = None
    with suppress(TimeoutError):
        async with asyncio.timeout(SECONDS_TO_MEET):
            async for peers in pool.changes():
                if all(peer.alive for peer in peers):
                    break
    return overview(pool)


def forget(pool: "Pool", name: str) -> dict[str, Any]:
    peer = _named(pool, name)
    others = [each for each in pool.peers() if each.id != peer.id]
    pool.membership.adopt(pool.membership.roster.revoking(peer.id))
    return {"id": peer.id, "name": peer.name, "away": _away(others)}


async def leave(pool: "Pool") -> dict[str, Any]:
    node, peers = pool.id, pool.peers()
    pool.membership.adopt(pool.membership.roster.revoking(node))
    # A peer that has heard closes its connections.
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*map(pool.lost, peers)), SECONDS_TO_PART)
    pool.membership.renew()
    return {"id": node, "name": pool.name, "away": _away(peers), "told": sum(peer.alive for peer in peers)}


def _away(peers: Sequence[Peer]) -> list[str]:
    return [peer.name for peer in peers if not peer.alive and not peer.refuses]


def _named(pool: "Pool", text: str) -> Peer:
    wanted = plain_name(text).casefold()

    def has_id(node: str) -> bool:
        return len(wanted) >= LEAST_ID_DIGITS and node.startswith(wanted)

    found = [peer for peer in pool.peers() if has_id(peer.id) or wanted == plain_name(peer.name).casefold()]
    if len(found) == 1:
        return found[0]
    if found:
        raise UserError(f"{wanted!r} could mean several peers: give an id from `edgeserve peers --json`.")
    names = ", ".join(peer.name for peer in pool.peers())
    if wanted == pool.name.casefold() or has_id(pool.id):
        others = f", or name one of {names}" if names else ""
        raise UserError(f"{pool.name} is this node: to take it out of its pool, run `edgeserve forget --self`{others}.")
    raise UserError(f"No peer is called {wanted!r}: {f'name one of {names}' if names else 'this node has none'}.")
