"""Hosts in network namespaces, on a switch that is in one too. Nothing leads from them to a real network.

with Lan(tmp_path, GIGABIT) as lan:
    ash, birch = lan.host("ash"), lan.host("birch")
    first, second = ash.up(model), birch.up()
    pair(first, second)
    birch.unplug()
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import httpx

from edgeserve.daemon.access.token import TOKEN
from edgeserve.home import home
from edgeserve.pool.net.wire import cut
from tests.api.daemons import Daemon, Home, eventually
from tests.support.lan_namespace import Namespace, why_no_namespaces

# Reserved for examples.
NETWORK = "192.0.2"


@dataclass(frozen=True)
class Wire:
    """From one host to the switch, each way. So a round trip between two hosts has four times the delay."""

    bits_per_s: int | None = None
    delay_ms: float = 0
    jitter_ms: float = 0


UNSHAPED, TEN_GIGABIT, GIGABIT, HUNDRED_MEGABIT = Wire(), Wire(10**10), Wire(10**9), Wire(10**8)
SLOW = Wire(10**8, delay_ms=2, jitter_ms=1)


class Lan(ExitStack):
    """Without namespaces, it skips the test or ends the benchmark."""

    def __init__(self, folder, wire=UNSHAPED):
        super().__init__()
        if problem := why_no_namespaces():
            if os.environ.get("PYTEST_CURRENT_TEST"):
                sys.modules["pytest"].skip(problem)
            sys.exit(f"Cannot run: {problem}.")
        os.environ.setdefault("EDGESERVE_KERNEL_CACHE", str(home() / "kernels"))
        self.folder, self.wire, self.hosts = folder, wire, []
        self.switch = Namespace()
        self.callback(self.switch.close)
        self.switch.ip("link add name switch up type bridge mcast_snooping 0")

    def host(self, name, wire=None, cores=None):
        """Its home is `folder / name`. `cores`, such as "0" or "2-3", are all that its commands may use."""
        self.hosts.append(Host(self, name, len(self.hosts) + 1, wire or self.wire, cores))
        return self.hosts[-1]


class Host(Namespace):
    def __init__(self, lan, name, number, wire, cores):
        super().__init__()
        lan.callback(self.close)
        self.lan, self.name, self.address = lan, name, f"{NETWORK}.{number}"
        # The other end of its eth0, and the port of the switch. A delay comes between the two.
        self._cable = self._port = f"cable{number}"
        if cores is not None:
            self.prefix += ("taskset", "--cpu-list", str(cores))
        lan.switch.ip(f"link add name {self._cable} up master switch type veth peer name eth0 netns {self.pid}")
        self.ip("link set lo up", f"address add {self.address}/24 dev eth0", "link set eth0 up")
        self._wait_for_cable()
        if wire.bits_per_s:
            self.shape(wire.bits_per_s)
        if wire.delay_ms:
            self._delay(wire, number)
        self.home = self.another_home(name)

    def another_home(self, name):
        return self.lan.enter_context(HostHome(self, name))

    def up(self, *arguments, **options):
        return self.home.up(*arguments, **options)

    def shape(self, bits_per_s):
        """Both ways. It can be changed at any time."""
        # A millisecond's worth: less, and a late timer would cost bandwidth.
        bucket = ("tbf", "rate", bits_per_s, "burst", max(bits_per_s // 8000, 4000), "latency", "20ms")
        self.run("tc", "qdisc", "replace", "dev", "eth0", "root", *bucket)
        self.lan.switch.run("tc", "qdisc", "replace", "dev", self._cable, "root", *bucket)

    def unplug(self, unnoticed=False):
        """The host sees its link go down, unless `unnoticed`: then its packets just vanish."""
        self.lan.switch.ip(f"link set {self._port} nomaster" if unnoticed else f"link set {self._cable} down")

    def replug(self):
        self.lan.switch.ip(f"link set {self._port} master switch", f"link set {self._cable} up")
        self._wait_for_cable()

    def move(self, number):
        """To another address of the network."""
        old, self.address = self.address, f"{NETWORK}.{number}"
        self.ip(f"address delete {old}/24 dev eth0", f"address add {self.address}/24 dev eth0")

    def reach(self, url):
        """A URL on this process's loopback that leads to `url` on the host's."""
        target = httpx.URL(url)
        listener = self.lan.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.lan.callback(cut, listener)
        threading.Thread(target=self._forward, args=[listener, target.port], daemon=True).start()
        return str(target.copy_with(port=listener.getsockname()[1]))

    def _wait_for_cable(self):
        self.wait_until_up("eth0")
        self.lan.switch.wait_until_up(self._cable)

    def _forward(self, listener, port):
        with suppress(OSError), self.entered():
            while True:
                threading.Thread(target=_join, args=[listener.accept()[0], port], daemon=True).start()

    def _delay(self, wire, number):
        """In user space, since not every kernel has netem."""
        if not (shutil.which("vde_switch") and shutil.which("wirefilter")):
            sys.exit("A delay needs vde_switch and wirefilter: install Debian's vde-switch and vde-wirefilter.")
        switch, near, self._port = self.lan.switch, f"near{number}", f"far{number}"
        switch.ip(
            f"link add name side{number} up type bridge mcast_snooping 0",
            f"tuntap add {near} mode tap",
            f"tuntap add {self._port} mode tap",
            f"link set {self._cable} master side{number}",
            f"link set {near} up master side{number}",
            f"link set {self._port} up master switch",
        )
        hub = self.lan.enter_context(tempfile.TemporaryDirectory()) + "/hub"
        quiet = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        for command in (
            ("vde_switch", "--hub", "--tap", near, "--sock", hub),
            ("wirefilter", "-v", f"{hub}:tap://{self._port}", "-d", f"{wire.delay_ms}+{wire.jitter_ms}"),
        ):
            self.lan.callback(self.lan.enter_context(switch.start(*command, **quiet)).kill)
            eventually(lambda: os.access(f"{hub}/ctl", os.F_OK))
        switch.wait_until_up(self._port)


class HostHome(Home):
    def __init__(self, host, name):
        super().__init__(host.lan.folder / name)
        self.host = host
        self.env["EDGESERVE_NAME"] = name
        # Not in `env`: the pool is then on only for a command that really runs inside.
        self.prefix = (*host.prefix, "env", "EDGESERVE_INTERFACES=auto")
        self.command = (*self.prefix, *self.command)

    def up(self, *arguments, **options):
        inside = super().up(*arguments, **options)
        return Daemon(self, inside.process, self.host.reach(inside.url))


def ask_pool(daemon, action, **body):
    """What `peers`, `invite`, `join` or `forget` would print with --json, without the time to start a command."""
    owner = {"Authorization": f"Bearer {(daemon.home.path / TOKEN).read_text()}"}
    answer = daemon.http.post(f"/edgeserve/pool/{action}", json=body, headers=owner)
    assert answer.is_success, answer.text
    return answer.json()


def alive_peers(daemon):
    return {peer["name"]: peer for peer in ask_pool(daemon, "peers")["peers"] if peer["alive"]}


def pair(inviter, *joiners):
    """On return, each daemon sees all the others alive."""
    for joiner in joiners:
        invitation = ask_pool(inviter, "invite", seconds=600)
        ask_pool(joiner, "join", code=invitation["code"], address=invitation["addresses"][0])
    eventually(lambda: all(len(alive_peers(daemon)) >= len(joiners) for daemon in [inviter, *joiners]))


def measured(*daemons):
    """Waits until each has the link to each of its living peers, without which no plan uses a peer."""
    eventually(lambda: all(peer["link"] for daemon in daemons for peer in alive_peers(daemon).values()))


def _join(client, port):
    with suppress(OSError), client, socket.create_connection(("127.0.0.1", port)) as server:
        asking = threading.Thread(target=_copy, args=[client, server], daemon=True)
        asking.start()
        _copy(server, client)
        asking.join()


def _copy(source, target):
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        while data := source.recv(2**16):
            target.sendall(data)
    cut(target)
