from ipaddress import ip_interface

import pytest
from hypothesis import given
from hypothesis import strategies as st
from zeroconf import ServiceInfo

from edgeserve.net.address import Address
from edgeserve.pool.discovery import course as courses
from edgeserve.pool.discovery.announcements import SERVICE, About, announcement, sightings
from edgeserve.pool.discovery.course import Course, after_renewal, follow
from edgeserve.pool.discovery.gate import BYTES_PER_S_FROM_ALL, BYTES_PER_S_FROM_ONE, Gate
from edgeserve.pool.discovery.interfaces import MAX_ANNOUNCED, MAX_TRIED, Interface, choose, missing, worth_trying


def made_up(name, *addresses, **traits):
    return Interface(name, tuple(map(ip_interface, addresses)), **traits)


LOOPBACK = made_up("lo0", "127.0.0.1/8", "::1/128", "10.255.255.254/32")
LAN = made_up("eth0", "192.168.1.20/24", "fe80::1/64", "2001:db8::20/64", megabits_per_s=1000)
CROWD = [
    LOOPBACK,
    *(made_up(f"br-{number:012x}", f"172.{number}.0.1/16") for number in range(25)),
    made_up("corp0", "10.8.0.2/32", point_to_point=True),
    made_up("eth1", "192.168.7.2/24", up=False),
    LAN,
]
HOME, CAFE = choose([LAN], ()), choose([made_up("eth0", "10.1.1.9/24")], ())


def shown(interfaces, *wanted):
    return [(place.host, place.announced) for place in choose(interfaces, wanted)]


def test_among_bridges_a_tunnel_and_a_dead_interface_the_lan_comes_first_and_alone_is_announced():
    assert shown(CROWD) == [("192.168.1.20", True), ("10.8.0.2", False), ("127.0.0.1", False)]


def test_named_interfaces_are_the_only_ones_whatever_their_kind():
    assert shown(CROWD, "lo") == [("127.0.0.1", False)]
    assert shown(CROWD, "br-000000000011", "ETH1") == [("172.17.0.1", True)]
    assert shown(CROWD, "eht0") == []
    assert missing(CROWD, ["lo", "Eth0", "eth1", "eht0"]) == ["eht0"]
    assert sum(announced for _, announced in shown(CROWD, *(each.name for each in CROWD))) == MAX_ANNOUNCED


@pytest.mark.parametrize(
    ("names", "announced"),
    [
        (["br0", "vmbr0", "bridge0", "en0", "enp3s0", "wlp2s0", "Wi-Fi", "Ethernet 2", "vEthernet (External)"], [True]),
        (["tailscale0", "utun3", "wg0", "ztks5abc", "OpenVPN TAP-Windows6"], [False]),
        (["docker0", "virbr0", "veth12ab", "bridge100", "vEthernet (WSL)", "VMware Network Adapter VMnet8"], []),
    ],
)
def test_kinds_of_interface(names, announced):
    for name in names:
        assert [place.announced for place in choose([made_up(name, "10.0.0.2/24")], ())] == announced, name


def test_fast_cables_come_before_radio_and_odd_networks_are_used():
    interfaces = [
        made_up("wlan0", "10.0.1.2/24", "10.0.5.2/24", megabits_per_s=2400),
        made_up("en5", "169.254.3.4/16", "fe80::5/64"),
        made_up("eth2", "fe80::2/64", "fd00::2/64", megabits_per_s=10000),
        made_up("eth3", "fe80::3/64"),
        LAN,
    ]
    assert shown(interfaces) == [
        ("fd00::2", True),
        ("192.168.1.20", True),
        ("10.0.1.2", True),
        ("10.0.5.2", False),
        ("169.254.3.4", True),
    ]


def test_a_strangers_addresses_on_our_network_come_first_and_none_leads_to_loopback_or_the_internet():
    hosts = ["10.9.9.9", "127.0.0.1", "::ffff:127.0.0.1", "0.0.0.0", "224.0.0.1", "169.254.1.1", "100.1.2.3"]
    said = [Address(host, 11501) for host in [*hosts, "255.255.255.255", "192.168.1.30"]]
    places = choose(CROWD, ())
    assert [each.host for each in worth_trying(said, places, routed=True)] == ["192.168.1.30", "10.9.9.9"]
    assert [each.host for each in worth_trying(said, places, routed=False)] == ["192.168.1.30"]
    assert len(worth_trying([Address(f"192.168.1.{n}", 1) for n in range(1, 250)], places, True)) == MAX_TRIED


def test_a_node_heard_three_times_is_one_sighting_and_nonsense_is_none():
    about = About(id="a" * 30, name="desk", version="1.0")
    runs = [announcement(about, ["192.168.1.30"], port, str(run)) for run, port in enumerate([3000, 2000, 2000])]
    assert set(runs[0].decoded_properties) == {"id", "name", "version"}

    def said(**properties):
        return ServiceInfo(SERVICE, f"x.{SERVICE}", 1, properties=properties, parsed_addresses=["192.168.1.9"])

    odd = [said(), said(id="../x", name="n", version="1"), said(id="c" * 30, name="n", version="\x1b[2J")]
    found = sightings([*odd, *runs, said(id="b" * 30, name=b"\x1b[2J\xff\n" + b"x" * 200, version="1")], HOME, True)
    assert found.keys() == {"a" * 30, "b" * 30}
    assert [address.port for address in found["a" * 30].addresses] == [3000, 2000]
    assert found["b" * 30].name.isprintable() and len(found["b" * 30].name) <= 40


def test_the_gate_admits_only_our_names_from_our_networks_at_a_bounded_rate():
    gate, packet = Gate(HOME), b"_EdgeServe".ljust(1000)
    assert not gate.admits(b"_printer", "192.168.1.5", 0)
    assert not any(gate.admits(packet, source, 0) for source in ["10.8.0.1", "fe80::1%tun0"])
    assert sum(gate.admits(packet, "192.168.1.5", 0) for _ in range(500)) == BYTES_PER_S_FROM_ONE / 1000
    assert gate.admits(packet, "::ffff:192.168.1.6", 0.5)
    assert sum(gate.admits(packet, f"192.168.1.{n}", 1) for n in range(250)) == BYTES_PER_S_FROM_ALL / 1000


def renewals(looks, works=True):
    course, found = Course(), []
    for now, usable in looks:
        course, renew = follow(course, usable, now)
        if renew:
            found.append((now, course.places))
            course = after_renewal(course, works)
    return found


def test_from_one_network_to_none_and_after_a_sleep_to_another():
    looks = [(now, HOME if now < 100 else ()) for now in range(0, 120, 2)] + [(3720, CAFE), (3722, CAFE)]
    assert renewals(looks) == [(0, HOME), (108, ()), (3720, CAFE)]


def test_a_sleep_or_a_clock_set_back_renews_even_the_same_address_and_a_new_one_replaces_the_old_at_once():
    looks = [(0, HOME), (2, HOME), (3600, HOME), (50, HOME), (52, CAFE), (54, CAFE)]
    assert renewals(looks) == [(0, HOME), (3600, HOME), (50, HOME), (52, CAFE)]


def test_an_interface_that_flaps_is_never_given_up_and_seldom_renewed():
    found = renewals([(now, () if now % 4 else HOME) for now in range(0, 600, 2)])
    assert {places for _, places in found} == {HOME}
    assert 5 < len(found) <= 5 + 600 / courses.SECONDS_OF_LONGEST_GAP


def test_a_failure_is_tried_again_ever_more_seldom_but_for_ever():
    times = [now for now, _ in renewals([(now, HOME) for now in range(0, 2000, 2)], works=False)]
    assert times[:4] == [0, 2, 6, 14]
    assert times[-1] - times[-2] == courses.SECONDS_OF_LONGEST_RETRY


@given(st.lists(st.sampled_from([(), HOME, CAFE, choose(CROWD, ())]), min_size=1, max_size=60))
def test_whatever_happened_it_settles_on_what_is_there(changes):
    found = renewals([(2 * look, usable) for look, usable in enumerate(changes + changes[-1:] * 40)])
    assert set(found[-1][1]) == set(changes[-1])
    assert found[-1][0] <= 2 * len(changes) + 2 * courses.SECONDS_OF_LONGEST_GAP
