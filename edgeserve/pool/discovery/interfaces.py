"""Which of this machine's addresses the pool uses, and which of another node's it tries first."""

import re
import socket
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Interface, IPv6Interface, ip_address, ip_interface

import psutil

from edgeserve.net.address import Address

IpInNetwork = IPv4Interface | IPv6Interface

# Linux lets a socket join 20 groups.
MAX_ANNOUNCED, MAX_PLACES, MAX_TRIED = 8, 32, 6
# These end inside this machine, at its containers and virtual machines. A plain br0 or bridge0 is the LAN itself.
INTERNAL = re.compile(
    r"docker|br-[0-9a-f]{12}|veth(?!ernet)|virbr|vnet|vmnet|vboxnet|lx[cd]|incus|podman|cni|flannel|cali|cilium|kube"
    r"|dummy|awdl|llw|anpi|bridge1\d\d|vethernet \((wsl|default switch|nat)|vmware|virtualbox",
    re.IGNORECASE,
)
TUNNEL = re.compile(r"u?tun|tap|wg|ppp|ipsec|zt|feth|zerotier|tailscale|nordlynx|.*vpn|.*wireguard", re.IGNORECASE)
WIRELESS = re.compile(r"wl|ww|wi-?fi", re.IGNORECASE)


@dataclass(frozen=True)
class Interface:
    name: str
    addresses: tuple[IpInNetwork, ...]
    up: bool = True
    point_to_point: bool = False
    # 0 if unknown.
    megabits_per_s: int = 0


@dataclass(frozen=True)
class Place:
    """An address to listen on."""

    interface: str
    address: IpInNetwork
    # Whether mDNS runs there.
    announced: bool

    @property
    def host(self) -> str:
        return str(self.address.ip)


def read_interfaces() -> list[Interface]:
    states, found = psutil.net_if_stats(), []
    for name, entries in psutil.net_if_addrs().items():
        addresses = []
        for entry in entries:
            if entry.family in (socket.AF_INET, socket.AF_INET6):
                with suppress(ValueError):
                    # Windows gives no mask for IPv6.
                    bits = int(ip_address(entry.netmask)).bit_count() if entry.netmask else 64
                    addresses.append(ip_interface((entry.address.partition("%")[0], bits)))
        if state := states.get(name):
            found.append(Interface(name, tuple(addresses), state.isup, "pointopoint" in state.flags, state.speed))
    return found


def choose(interfaces: Iterable[Interface], wanted: Sequence[str]) -> tuple[Place, ...]:
    """The best first. With nothing `wanted`, all but the internal ones, and nothing is announced into a VPN."""
    places: list[Place] = []
    for interface in sorted(interfaces, key=_preference):
        named = any(_is_called(interface, name) for name in wanted)
        if interface.up and (named if wanted else not INTERNAL.match(interface.name)):
            announces = not _is_loopback(interface) and (named or not _is_tunnel(interface))
            for address in _usable(interface):
                room = sum(place.announced for place in places) < MAX_ANNOUNCED
                # An interface joins the group once, however many addresses it has.
                first = all(place.interface != interface.name for place in places)
                places.append(Place(interface.name, address, announces and room and first))
    return tuple(places[:MAX_PLACES])


def missing(interfaces: Sequence[Interface], wanted: Sequence[str]) -> list[str]:
    return [name for name in wanted if not any(_is_called(interface, name) for interface in interfaces)]


def worth_trying(addresses: Iterable[Address], places: Sequence[Place], routed: bool) -> tuple[Address, ...]:
    """Of those that a stranger has announced: the ones on our own networks, and if `routed` other private ones."""

    def rank(address: Address) -> int | None:
        ip = ip_address(address.host)
        if ip.is_loopback or ip.is_multicast or ip.is_unspecified or ip.is_reserved or not address.port:
            return None
        near = (index for index, place in enumerate(places) if ip in place.address.network)
        return next(near, len(places) if routed and not (ip.is_global or ip.is_link_local) else None)

    ranks = {address: found for address in addresses if (found := rank(address)) is not None}
    return tuple(sorted(ranks, key=ranks.__getitem__))[:MAX_TRIED]


def _usable(interface: Interface) -> list[IpInNetwork]:
    """IPv6 only where there is nothing else: its addresses keep changing, and the internet can often reach them."""
    addresses = [each for each in interface.addresses if each.ip.is_loopback == _is_loopback(interface)]
    old: list[IpInNetwork] = [each for each in addresses if each.version == 4]
    new: list[IpInNetwork] = [each for each in addresses if each.version == 6 and not each.ip.is_link_local]
    # A cable between two machines has only 169.254.x.x.
    return [each for each in old if not each.ip.is_link_local] or sorted(new, key=lambda each: each.is_global) or old


def _is_called(interface: Interface, name: str) -> bool:
    return name.casefold() in (interface.name.casefold(), "lo" if _is_loopback(interface) else None)


def _is_loopback(interface: Interface) -> bool:
    return any(address.ip.is_loopback for address in interface.addresses)


def _is_tunnel(interface: Interface) -> bool:
    return interface.point_to_point or bool(TUNNEL.match(interface.name))


def _preference(interface: Interface) -> tuple[object, ...]:
    unconfigured = all(address.ip.is_link_local for address in interface.addresses)
    kinds = _is_loopback(interface), _is_tunnel(interface), unconfigured, bool(WIRELESS.match(interface.name))
    return *kinds, -interface.megabits_per_s, interface.name
