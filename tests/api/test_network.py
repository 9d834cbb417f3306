"""Addresses other than loopback, each test in a network namespace of its own."""

import json
import shutil
import socket
import ssl
import stat
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from edgeserve.api.gate.connections import MAX_CONNECTIONS
from tests.api.daemons import PATIENCE_SECONDS, Home, user
from tests.support.tiny_models import build

LAN, NEIGHBOUR, LATER = "192.0.2.1", "192.0.2.2", "198.51.100.1"
UNSHARE = ("unshare", "--map-root-user", "--net")


def status_at(url, key="", **options):
    headers = {"x-api-key": key}
    return httpx.get(
        f"{url}/v1/models", headers=headers, trust_env=False, timeout=PATIENCE_SECONDS, **options
    ).status_code


def every_address(home, _):
    closed = home.up()
    with pytest.raises(httpx.ConnectError):
        status_at(closed.url.replace("127.0.0.1", LAN))
    closed.process.terminate()
    closed.process.wait()

    daemon = home.up("--host", "0.0.0.0")
    url, local = (daemon.url.replace("0.0.0.0", address) for address in (LAN, "127.0.0.1"))
    old = home.run("key").stdout.strip()
    assert stat.S_IMODE((home.path / "api.key").stat().st_mode) == 0o600
    assert [status_at(url), status_at(local), status_at(url, old)] == [401, 401, 200]
    new = home.run("key", "--renew").stdout.strip()
    assert [status_at(url, old), status_at(url, new)] == [401, 200]
    (home.path / "api.key").write_text("")
    assert status_at(url) == 401
    daemon.process.terminate()
    printed = "".join(daemon.process.communicate())
    assert "unencrypted" in printed and old not in printed and new not in printed


def made_certificate(home, folder):
    started = home.run("up", build("qwen3moe", folder / "tiny.gguf", context=1024), "--host", LAN, "--tls", "--detach")
    url, shown = (
        started.stdout.splitlines()[0].split()[-1].removesuffix("/v1"),
        json.loads(home.run("key", "--json").stdout),
    )
    key, trust = shown["key"], ssl.create_default_context(cafile=shown["authority"])
    trust.verify_flags |= ssl.VERIFY_X509_STRICT
    assert url.startswith(f"https://{LAN}:")
    with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
        status_at(url, key)
    with pytest.raises(httpx.TransportError):
        status_at(url.replace("https", "http"), key)
    assert [status_at(url, verify=trust), status_at(home.url())] == [401, 401]

    # A neighbour that floods the port, and never shakes hands, displaces only its own connections.
    place = (LAN, httpx.URL(url).port)
    with ExitStack() as held:
        patient = held.enter_context(socket.create_connection(place, PATIENCE_SECONDS))
        flood = [
            held.enter_context(socket.create_connection(place, PATIENCE_SECONDS, (NEIGHBOUR, 0)))
            for _ in range(MAX_CONNECTIONS + 100)
        ]
        assert flood[99].recv(1) == b""
        held.enter_context(trust.wrap_socket(patient, server_hostname=LAN))
        body = {"messages": user("my diary"), "max_tokens": 4, "stream": True}
        with httpx.Client(verify=trust, trust_env=False, headers={"x-api-key": key}, timeout=PATIENCE_SECONDS) as http:
            assert http.post(f"{url}/v1/chat/completions", json=body).text.endswith("[DONE]\n\n")
        for command in (
            "status",
            "chat Hi",
            "memory 2GB",
            "cache clear",
            "bench --prompt 0 --tokens 4 --runs 1",
            "down",
        ):
            assert (result := home.run(*command.split())).returncode == 0, result.stderr
    assert (home.path / "daemon.log").read_text() == started.stderr and len(started.stderr.splitlines()) == 1
    assert {stat.S_IMODE(file.stat().st_mode) for file in home.path.glob("*.key")} == {0o600}

    # The machine gets another address, and its clients need neither a new key nor a new file to trust.
    (home.path / "last-model").unlink()
    subprocess.run(["ip", "address", "add", LATER, "dev", "lo"], check=True)
    assert status_at(home.up("--host", "0.0.0.0", "--tls").url.replace("0.0.0.0", LATER), key, verify=trust) == 200


def own_certificate(home, folder):
    def pair(name):
        files = folder / f"{name}.pem", folder / f"{name}.key"
        kind = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-subj", "/CN=box.example"]
        subprocess.run(["openssl", "req", "-x509", *kind, "-out", files[0], "-keyout", files[1]], check=True)
        return files

    (certificate, key), (_, other_key) = pair("mine"), pair("other")
    for wrong in (other_key, folder / "absent"):
        [sentence] = home.run("up", "--tls-cert", certificate, "--tls-key", wrong).stderr.splitlines()
        assert "matching pair" in sentence
    assert "--host" in home.run("up", "--host", LATER).stderr

    # The commands work, though the certificate names none of the machine's addresses.
    port = httpx.URL(home.up("--host", LAN, "--tls-cert", certificate, "--tls-key", key).url).port
    assert ssl.get_server_certificate((LAN, port)) == certificate.read_text()
    assert f"https://{LAN}:{port}/v1" in home.run("status").stdout


@pytest.mark.parametrize("story", [every_address, made_certificate, own_certificate])
def test_in_a_namespace(story, tmp_path):
    if not all(map(shutil.which, ("unshare", "ip", "openssl"))) or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("needs network namespaces, ip and openssl")
    set_up = f'ip link set lo up && ip address add {LAN}/24 dev lo && exec "$@"'
    command = [*UNSHARE, "sh", "-c", set_up, "sh", sys.executable, "-m", "tests.api.test_network"]
    subprocess.run([*command, story.__name__, tmp_path], check=True, cwd=Path(__file__).parents[2])


if __name__ == "__main__":
    with Home(Path(sys.argv[2], "node")) as node:
        globals()[sys.argv[1]](node, Path(sys.argv[2]))
