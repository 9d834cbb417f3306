"""The peers as the planner is to see them, for one model. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from edgeserve.daemon.team.offers import Loaded, Offer
from edgeserve.engine.records import KvType
from edgeserve.placement.nodes import Node
from edgeserve.pool.records import Peer


@dataclass(frozen=True)
class Asker:
    """This node, and what it wants for the model."""

    id: str
    digest: str | None
    # Only a model that is in use takes memory from a peer's idle ones.
    in_use: bool
    # A peer that would give less, or be more lossy, does not get whole requests.
    least_context: int
    kv_type: KvType
    may_copy: bool
    # Ids of the peers that have the file.
    holders: frozenset[str]
    # What this node's other models have borrowed, by the lender's name.
    for_others: Mapping[str, int]
    # A user who keeps prompts off this node's disk does not want them on another's.
    caches_on_disk: bool = True
    kv_codec: bool = False
    sparse: bool = False


def nodes_of(asker: Asker, offers: Sequence[tuple[Peer, Offer]]) -> tuple[Node, ...]:
    names = {peer.id: peer.name for peer, _ in offers}
    return tuple(_node(asker, peer, offer, names) for peer, offer in offers)


def same_model(digest: str | None, offer: Offer) -> Loaded | None:
    return next((each for each in offer.loaded if digest and each.digest == digest), None)


def is_host_for_peers(asker: Asker, offers: Sequence[tuple[Peer, Offer]]) -> bool:
    return any((same := same_model(asker.digest, offer)) and same.nodes[0] == asker.id for _, offer in offers)


def hosts_using_this_node(asker: Asker, offers: Sequence[tuple[Peer, Offer]]) -> set[str]:
    """For the same model. It is better to send them requests than to take the memory back."""
    return {
        peer.id
        for peer, offer in offers
        if (same := same_model(asker.digest, offer)) and asker.id in same.nodes and _can_host(asker, peer, offer)
    }


def _node(asker: Asker, peer: Peer, offer: Offer, names: Mapping[str, str]) -> Node:
    same, node = same_model(asker.digest, offer), offer.node
    ours = max(0, offer.loans.get(asker.id, 0) - asker.for_others.get(peer.name, 0))
    unlent = node.cpu.memory_bytes - sum(offer.loans.values())

    def beside(staying: Sequence[Loaded]) -> int:
        return max(0, unlent - sum(each.wanted_bytes for each in staying)) + ours

    def gives_way(loaded: Loaded) -> bool:
        # Of two idle nodes with the same model, only one may take from the other.
        return not loaded.in_use and (asker.in_use or (loaded is same and asker.id < peer.id))

    lendable = beside([each for each in offer.loaded if not gives_way(each)])
    can_host, memory = _can_host(asker, peer, offer), lendable
    if same and can_host:
        # With its workers, it counts as one node.
        memory = beside([each for each in offer.loaded if each.in_use and each is not same]) + same.borrowed_bytes
    links = [replace(link, to=names[link.to]) for link in node.links if link.to in names]
    return replace(
        node.with_memory(memory),
        name=peer.name,
        lendable_bytes=lendable,
        links=tuple(links),
        engine=peer.versions.engine if peer.versions else "",
        has_model=can_host and (bool(same) or peer.id in asker.holders),
        free_disk_bytes=node.free_disk_bytes if can_host and asker.may_copy else 0,
        kept_bytes=0,
    )


def _can_host(asker: Asker, peer: Peer, offer: Offer) -> bool:
    same = same_model(asker.digest, offer)
    if (same and same.nodes[0] != peer.id) or (offer.caches_on_disk and not asker.caches_on_disk):
        return False
    context = same.context_tokens if same else offer.context
    loses_no_more = offer.kv_codec <= asker.kv_codec and offer.sparse <= asker.sparse
    is_exact_enough = offer.kv_type in ("f16", asker.kv_type) and loses_no_more
    return is_exact_enough and (context is None or context >= asker.least_context)
