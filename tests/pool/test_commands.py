import json
import signal
import socket

import pytest

from edgeserve.errors import UserError
from edgeserve.net.address import Address
from edgeserve.settings import load_settings
from tests.api.daemons import Home, eventually
from tests.support.pools import on_loopback


def refusal(result):
    assert (result.returncode, result.stdout) == (1, "")
    [sentence] = result.stderr.splitlines()
    return sentence


def states(daemon):
    token = {"authorization": f"Bearer {(daemon.home.path / 'daemon.token').read_text()}"}
    peers = daemon.http.post("/edgeserve/pool/peers", headers=token).json()["peers"]
    return {peer["name"]: "here" if peer["alive"] else "refuses" if peer["refuses"] else "away" for peer in peers}


def test_pairing_freezing_and_forgetting(tmp_path):
    with on_loopback(Home(tmp_path / "a"), "desk") as a, on_loopback(Home(tmp_path / "b"), "Küche 2") as b:
        desk, kitchen = a.up(), b.up()
        for action in ("invite", "join", "forget", "leave", "peers"):
            assert desk.http.post(f"/edgeserve/pool/{action}", json={}).status_code == 401
        invitation = a.run("invite")
        (program, *line), address = invitation.stdout.split(), invitation.stderr.split()[-1]
        assert (program, line[0], len(line)) == ("edgeserve", "join", 2)
        joined = b.run("join", "--address", address, "--json", piped=invitation.stdout.upper().replace("-", "\r\n"))
        assert [peer["name"] for peer in json.loads(joined.stdout)["peers"]] == ["desk"]
        assert refusal(b.run(*line, "--address", address)).endswith("again for a new one.")
        eventually(lambda: states(desk) == {"Küche 2": "here"})
        assert a.run("peers").stdout.splitlines()[2].startswith("Küche 2")

        kitchen.process.send_signal(signal.SIGSTOP)
        eventually(lambda: states(desk) == {"Küche 2": "away"})
        kitchen.process.send_signal(signal.SIGCONT)
        eventually(lambda: states(desk) == {"Küche 2": "here"})

        assert "--self" in refusal(a.run("forget", "desk"))
        assert a.run("forget", "küche 2").stdout == "Forgot Küche 2.\n"
        eventually(lambda: states(kitchen) == {"desk": "refuses"})
        for daemon in (desk, kitchen):
            daemon.process.terminate()
            [only_line] = daemon.process.communicate(timeout=60)[1].splitlines()
            assert only_line.startswith("No model") and daemon.process.returncode == 0


@pytest.mark.parametrize("cause", ["--interfaces none", "--pool-port"])
def test_without_a_pool_serving_goes_on_and_its_commands_say_why(tmp_path, cause):
    with Home(tmp_path / "a") as home, socket.create_server(("127.0.0.1", 0)) as taken:
        options = ["--interfaces", "lo", "--pool-port", taken.getsockname()[1]] if cause == "--pool-port" else []
        daemon = home.up(*options)
        assert cause in refusal(home.run("invite"))
        assert daemon.http.get("/health").is_success


def test_the_settings_of_the_pool_reach_a_detached_daemon(monkeypatch):
    peers = ["Desk.local, 10.0.0.2:7", "fd00::1 [fd00::2]:8"]
    settings = load_settings(interfaces="eth0, Ethernet 2", peers=peers, name=" Küche ", pool_port="0")
    assert (settings.interfaces, settings.name) == (("eth0", "Ethernet 2"), "Küche")
    expected = [("desk.local", 11501), ("10.0.0.2", 7), ("fd00::1", 11501), ("fd00::2", 8)]
    assert settings.peers == tuple(Address(*each) for each in expected)
    for each in (settings, load_settings(interfaces="AUTO"), load_settings(interfaces="None")):
        with monkeypatch.context() as patch:
            for name, value in each.as_environment().items():
                patch.setenv(name, value)
            assert load_settings() == each


@pytest.mark.parametrize(
    ("option", "value"),
    [("interfaces", "none,eth0"), ("peers", "desk:0"), ("peers", "https://desk/"), ("name", "a\x1bb"), ("name", " ")],
)
def test_bad_settings_of_the_pool(option, value):
    with pytest.raises(UserError, match=f"not valid for --{option}"):
        load_settings(**{option: value})
