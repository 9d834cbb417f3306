"""Which of a pool's nodes can work for this one, and how they are joined. Pure."""

from collections.abc import Sequence
from dataclasses import astuple, replace

from edgeserve.placement.nodes import MOST_GPUS, Link, Node
from edgeserve.placement.shape.records import Shape

# A peer's figures are its own word. Outside these limits they are nonsense, and sums of them could overflow.
LEAST_FIGURE, MOST_FIGURE = 1e-3, 1e18


class Members:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self.here, *peers = nodes
        # A node's own measurement of a link wins over that of the other end.
        listed = {(node.name, link.to): link for node in nodes for link in node.links if _is_sound_link(link)}
        self._links = {(to, start): replace(link, to=start) for (start, to), link in listed.items()} | listed
        self.peers, self.remarks = [], []
        for peer in peers:
            if objection := self._objection(peer):
                self.remarks.append(f"{peer.name} is not used: {objection}.")
            else:
                self.peers.append(peer)
        self.all = [self.here, *self.peers]
        self._holders = [node for node in nodes if node.has_model]

    def link(self, start: Node, end: Node) -> Link | None:
        return self._links.get((start.name, end.name))

    def named(self, name: str) -> Node | None:
        """As a user would type it."""
        alike = [node for node in self.all if node.name.casefold() == name.casefold()]
        return min(alike, key=lambda node: node.name != name, default=None)

    def copy_seconds(self, shape: Shape, node: Node) -> float | None:
        """Until it has the model's file. None if it has no room for it, or no peer to get it from."""
        if node.has_model:
            return 0.0
        size = shape.trunk_bytes + shape.expert_bytes + shape.table_bytes
        # This node may download it, but no faster for another's plan than for its own.
        holders = self._holders or [self.here]
        rates = [link.bytes_per_s for holder in holders if (link := self.link(node, holder))]
        if not rates or (node.free_disk_bytes is not None and node.free_disk_bytes < size):
            return 0.0 if node is self.here and not rates else None
        return size / max(rates)

    def _objection(self, peer: Node) -> str | None:
        if peer.engine != self.here.engine:
            return f"its engine is version {peer.engine!r:.44} and this one {self.here.engine!r}, so update the older"
        if not self.link(self.here, peer):
            return "its link has not been measured yet"
        return None if _is_sound(peer) else "it has reported no usable measurements"


def _is_sound_link(link: Link) -> bool:
    return 1 <= link.bytes_per_s < MOST_FIGURE and 0 <= link.round_trip_s < MOST_FIGURE


def _is_sound(node: Node) -> bool:
    rates = (*node.cpu.rates, *(gpu.rate for gpu in node.gpus))
    figures = [*(figure for rate in rates for figure in astuple(rate)), *(gpu.upload_bytes_per_s for gpu in node.gpus)]
    figures += [gpu.bytes_per_s for gpu in node.gpus]
    figures += [*(rate.bytes_per_s for rate in node.disk.rates), *astuple(node.corrections)]
    sizes = [
        size for gpu in node.gpus for size in (gpu.memory_bytes, gpu.driver_bytes, gpu.host_bytes, gpu.round_trip_s)
    ]
    return (
        all(LEAST_FIGURE < figure < MOST_FIGURE for figure in figures)
        and all(0 <= size < MOST_FIGURE for size in (node.kept_bytes, *sizes))
        and abs(node.cpu.memory_bytes) < MOST_FIGURE
        and len({gpu.name for gpu in node.gpus}) == len(node.gpus) <= MOST_GPUS
        # `edgeserve plan` prints them.
        and all((gpu.name + gpu.description).isprintable() for gpu in node.gpus)
        and bool(node.cpu.rates and node.disk.rates)
    )
