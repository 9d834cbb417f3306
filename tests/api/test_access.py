"""The API key, on loopback. test_network.py has the other addresses."""

import json
import logging
import socket
import stat

import anthropic
import httpx
import openai
import pytest

from edgeserve.daemon.directory import NO_MODEL
from edgeserve.up.log import start_logging
from tests.api.daemons import PATIENCE_SECONDS, Home

KEY, PAGE = "a-key-of-my-own", "http://localhost:3000"
SHOWN = {"Authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    with Home(tmp_path_factory.mktemp("locked")) as home:
        daemon = home.up("--api-key", KEY, "--allow-origin", PAGE)
        yield daemon
        daemon.process.terminate()
        assert daemon.process.communicate(timeout=PATIENCE_SECONDS) == ("", f"{NO_MODEL}\n")
        assert not [file for file in home.path.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]


@pytest.mark.parametrize(
    "path",
    [
        "/v1/models",
        "/edgeserve/status",
        "/edgeserve/events",
        "/metrics",
        "/openapi.json",
        "/",
        "/health/",
        "/health/../v1",
    ],
)
def test_a_stranger_sees_only_the_health(locked, path):
    assert locked.http.get("/health").json() == {"server": "edgeserve", "status": "ready"}
    response = locked.http.get(path)
    assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")


@pytest.mark.parametrize("wrong", ["", "Bearer", f"Bearer {KEY[:-1]}", f"Bearer {KEY.upper()}", "Bearer ñ"])
def test_a_wrong_key_is_refused_and_not_repeated(locked, wrong):
    response = locked.http.get("/v1/models", headers={"Authorization": wrong.encode()}, params={"key": KEY})
    assert response.status_code == 401 and KEY[:-1] not in response.text.lower()


def test_the_sdks_recognise_the_refusal(locked):
    with pytest.raises(openai.AuthenticationError):
        locked.sdk.models.list()
    assert locked.sdk.with_options(api_key=KEY).models.list().data == []
    client = anthropic.Anthropic(
        base_url=locked.url, api_key="wrong", http_client=anthropic.DefaultHttpxClient(trust_env=False)
    )
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        client.messages.create(model="", max_tokens=1, messages=[])


def test_either_header_will_do_and_any_host(locked):
    for headers in (
        {"x-api-key": KEY, "Authorization": "Bearer a-login-elsewhere"},
        {"Authorization": f"bearer  {KEY}", "x-api-key": "unused", "Host": "host.docker.internal:11500"},
    ):
        assert locked.http.get("/v1/models", headers=headers).status_code == 200


def test_pages_need_their_origin_allowed_and_the_key(locked):
    assert locked.http.get("/v1/models", headers=SHOWN | {"Origin": "https://shop.example"}).status_code == 403
    asking = locked.http.options("/v1/models", headers={"Origin": PAGE, "Access-Control-Request-Method": "GET"})
    keyless = locked.http.get("/v1/models", headers={"Origin": PAGE})
    assert (asking.status_code, keyless.status_code) == (200, 401)
    assert keyless.headers["access-control-allow-origin"] == PAGE


@pytest.mark.parametrize(
    "path",
    ["/edgeserve/memory", "/edgeserve/cache/clear", "/edgeserve/model", "/edgeserve/cancel", "/%65dgeserve/memory"],
)
def test_the_key_does_not_control_the_daemon(locked, path):
    assert locked.http.post(path, json={}, headers=SHOWN).json()["error"]["code"] == "invalid_token"


@pytest.mark.parametrize("line", [b"POST /v1/chat/completions", b"GET /health", b"POST /edgeserve/memory"])
def test_the_refusal_comes_before_the_body_is_asked_for(locked, line):
    with socket.create_connection(("127.0.0.1", httpx.URL(locked.url).port), PATIENCE_SECONDS) as client:
        client.sendall(line + b" HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\nContent-Length: 9999\r\n\r\n")
        assert client.recv(12) == b"HTTP/1.1 401"


def test_commands_know_a_key_that_the_user_gave(locked):
    home = locked.home
    assert json.loads(report := home.run("status", "--json").stdout)["needs_key"] and KEY not in report
    assert home.run("key").stdout == f"{KEY}\n"
    assert "--api-key" in home.run("key", "--renew").stderr
    assert stat.S_IMODE((home.path / "daemon.key").stat().st_mode) == 0o600


def test_a_fault_is_logged_without_what_it_quotes(monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [])
    start_logging()
    prompt = "my diary"
    try:
        {}[prompt]
    except KeyError as error:
        logging.getLogger("asyncio").error("Task failed with %r", error, exc_info=error)
    logged = capsys.readouterr().err
    assert "KeyError" in logged and __file__ in logged and prompt not in logged
