"""The ports, multicast and the peers. Nothing is sent on an interface that the pool would not use."""

import os
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from edgeserve.daemon.access.doors import open_doors
from edgeserve.doctor.findings import Finding, as_problem, found, skipped
from edgeserve.errors import UserError
from edgeserve.install.choice import Problem
from edgeserve.net.address import read_address
from edgeserve.pool.discovery.interfaces import Place, choose, missing, read_interfaces
from edgeserve.pool.net.port import bind_all
from edgeserve.pool.notes import peer_notes
from edgeserve.settings import Settings

MDNS = ("224.0.0.251", 5353)
SECONDS_TO_HEAR = 0.5
OFF = "the pool is off"


def check_ports(settings: Settings) -> Finding:
    problems = []
    try:
        with ExitStack() as held:
            # The user's own certificate is tried, but none is made.
            open_doors(settings if settings.tls_cert else settings.model_copy(update={"tls": False}), held)
    except UserError as error:
        problems.append(as_problem(error))
    if settings.pool_port:
        bound = bind_all([place.host for place in _places(settings.interfaces)], settings.pool_port, partly=False)
        for listener in (bound or {}).values():
            listener.close()
        if bound is None:
            problems.append(Problem(f"The pool's port {settings.pool_port} is taken.", "Choose another --pool-port."))
    return found("port", f"{settings.port or 'any'} on {settings.host}{' is free' * (not problems)}", problems)


def check_multicast(wanted: Sequence[str]) -> Finding:
    if tuple(wanted) == ("none",):
        return skipped("multicast", OFF)
    interfaces = read_interfaces()
    fix = f"Connect it, or give --interfaces some of {', '.join(each.name for each in interfaces if each.addresses)}."
    absent = [Problem(f"No interface is called {name!r}.", fix) for name in missing(interfaces, wanted)]
    return _probe(_places(wanted), absent)


def check_server_multicast(pool: dict[str, Any]) -> Finding:
    hosts = {read_address(address).host for address in pool["addresses"]}
    return _probe([place for place in _places(()) if place.host in hosts], [])


def _places(wanted: Sequence[str]) -> tuple[Place, ...]:
    return choose(read_interfaces(), wanted)


def _probe(places: Sequence[Place], problems: list[Problem]) -> Finding:
    tried = [place for place in places if place.announced and place.address.version == 4]
    if not tried and not problems:
        return skipped("multicast", "the pool is on no LAN with IPv4")
    fix = "Let UDP port 5353 through the firewall, or give addresses with `join --address` or `up --peers`."
    for place in tried:
        if reason := why_no_multicast(place.host):
            problems.append(Problem(f"mDNS does not work on {place.interface} ({reason}).", fix))
    return found("multicast", f"mDNS on {', '.join(place.interface for place in tried) or 'nothing'}", problems)


def why_no_multicast(host: str) -> str | None:
    """An empty query to ourselves passes this machine's firewall both ways. With a TTL of 0, it never leaves."""
    query, interface = os.urandom(2) + bytes(10), socket.inet_aton(host)
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as ear:
            # The port is shared with other responders.
            ear.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            if sys.platform != "win32":
                ear.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
            ear.bind(("", MDNS[1]) if sys.platform == "win32" else MDNS)
            ear.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, socket.inet_aton(MDNS[0]) + interface)
            ear.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, interface)
            ear.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_TTL, 0)
            ear.sendto(query, MDNS)
            deadline = time.monotonic() + SECONDS_TO_HEAR
            while (left := deadline - time.monotonic()) > 0:
                ear.settimeout(left)
                if ear.recv(2**16) == query:
                    return None
    except TimeoutError:
        pass
    except OSError as error:
        return error.strerror
    return "its packets are dropped"


def check_peers(pool: dict[str, Any]) -> Finding:
    problems = [as_problem(note) for note in peer_notes(pool)]
    for peer in pool["peers"]:
        if not peer["alive"] and not peer["refuses"]:
            fix = "Run `edgeserve up` there, and let the pool's TCP port through its firewall; or `forget` it here."
            problems.append(Problem(f"{peer['name']} is away.", fix))
    here = sum(peer["alive"] for peer in pool["peers"])
    paired = f"{here} of {len(pool['peers'])} here" if pool["peers"] else "none paired"
    return found("peers", f"{paired}, {len(pool['unpaired'])} unpaired nearby", problems)
