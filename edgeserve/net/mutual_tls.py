"""TLS 1.3, in which both ends show a certificate."""

import ssl
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from edgeserve.home import write_secret

# What httpx asks for. A connection that asks for nothing is a raw stream.
HTTP = "http/1.1"


class Identity(Protocol):
    @property
    def certificate(self) -> str: ...

    def key_as_pem(self) -> str: ...


def server_context(identity: Identity, trusted: Iterable[str], scratch: Path) -> ssl.SSLContext:
    context = _context(ssl.PROTOCOL_TLS_SERVER, identity, scratch)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata="".join(trusted))
    context.set_alpn_protocols([HTTP])
    # A resumed session would show no certificate.
    context.num_tickets = 0
    return context


def client_context(identity: Identity, trusted: str | None, scratch: Path) -> ssl.SSLContext:
    """With no certificate to trust, the caller must compare the other end's id."""
    context = _context(ssl.PROTOCOL_TLS_CLIENT, identity, scratch)
    context.check_hostname = False
    if trusted:
        context.load_verify_locations(cadata=trusted)
    else:
        context.verify_mode = ssl.CERT_NONE
    return context


def certificate_of(connection: ssl.SSLSocket) -> str:
    """The other end's. It has proved that it holds the key."""
    return ssl.DER_cert_to_PEM_cert(connection.getpeercert(binary_form=True) or b"")


def _context(side: ssl._SSLMethod, identity: Identity, scratch: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(side)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    # The standard library reads keys only from files.
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        write_secret(path := Path(folder, "key"), (identity.key_as_pem() + identity.certificate).encode())
        context.load_cert_chain(path)
    return context
