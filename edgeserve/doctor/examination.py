"""Runs all of doctor's checks. None changes anything, and one that fails does not stop the others."""

from typing import Any

from edgeserve.daemon.access.claim import Running, find_daemon
from edgeserve.daemon.access.client import SECONDS_FOR_GET, get_json, post_as_owner
from edgeserve.daemon.pooling import OFF
from edgeserve.doctor import build, machine, network
from edgeserve.doctor.findings import Finding, as_problem, found, skipped
from edgeserve.errors import UserError
from edgeserve.home import home
from edgeserve.install.choice import Problem
from edgeserve.models import library
from edgeserve.settings import Settings, load_settings


def examine(**options: str | None) -> list[Finding]:
    """A running server knows its own port and interfaces best. Without one, the settings say what `up` would use."""
    config, settings = _check_config(options)
    status, absent = None, skipped("peers", "the server is not running")
    if daemon := find_daemon():
        status, net = _examine_server(daemon)
    elif settings:
        net = [network.check_ports(settings), network.check_multicast(settings.interfaces), absent]
    else:
        net = [*(skipped(name, "the settings cannot be read") for name in ("port", "multicast")), absent]
    engine = build.check_build(settings.gpus if settings else None)
    return [config, *engine, machine.check_kernels(status), machine.check_disk(), *net]


def _check_config(options: dict[str, str | None]) -> tuple[Finding, Settings | None]:
    path, settings = home() / "config.toml", None
    try:
        settings = load_settings(**options)
        settings.read_template()
        for spec in filter(None, (settings.model, settings.embedding_model)):
            library.find(spec)
    except UserError as error:
        return found("config", str(path), [as_problem(error)]), settings
    return found("config", str(path) if path.exists() else f"no {path}, so the defaults"), settings


def _examine_server(daemon: Running) -> tuple[Any, list[Finding]]:
    """With its status, if it answers."""
    summary = f"the server is at {daemon.public_url}"
    try:
        status = get_json(f"{daemon.url}/edgeserve/status", daemon.api_key())
    except UserError as error:
        problem = Problem(as_problem(error).what, "Run `edgeserve down`, then `edgeserve up`.")
        unknown = [skipped(name, "the server does not answer") for name in ("multicast", "peers")]
        return None, [found("port", summary, [problem]), *unknown]
    try:
        pool = post_as_owner("/edgeserve/pool/peers", {}, SECONDS_FOR_GET)
        pooled = [network.check_server_multicast(pool), network.check_peers(pool)]
    except UserError as error:
        failure = found("peers", network.OFF, [as_problem(error)])
        pooled = [skipped("multicast", network.OFF), skipped("peers", network.OFF) if str(error) == OFF else failure]
    return status, [found("port", summary), *pooled]
