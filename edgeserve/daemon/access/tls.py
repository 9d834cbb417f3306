"""The API's certificate: the user's own, or one that edgeserve makes."""

import ipaddress
import socket
import ssl
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psutil
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key

from edgeserve.daemon.access.token import AUTHORITY
from edgeserve.errors import UserError
from edgeserve.home import home, write_secret
from edgeserve.settings import Settings

# Clients trust the authority, which lasts. So each start can sign for the addresses that the machine has then.
AUTHORITY_SECRET, SERVER_SECRET = "api-ca.key", "api-tls.key"
# Apple's systems refuse a server's certificate that lasts over 825 days.
AUTHORITY_DAYS, SERVER_DAYS = 7300, 820
_Identity = tuple[ec.EllipticCurvePrivateKey, x509.Certificate]


def server_context(settings: Settings) -> ssl.SSLContext:
    chain = settings.tls_cert.expanduser() if settings.tls_cert else _make_chain(settings.host)
    key = settings.tls_key.expanduser() if settings.tls_key else chain
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # With no password given, OpenSSL would ask for one at the terminal.
        context.load_cert_chain(chain, key, password="")
    except OSError as error:
        reason = (getattr(error, "reason", error.strerror) or "not in that form").lower().replace("_", " ")
        raise UserError(
            f"Cannot use the certificate {chain} with the key in {key} ({reason}): "
            "give --tls-cert and --tls-key a matching pair of PEM files, without a passphrase."
        ) from None
    return context


def _make_chain(host: str) -> Path:
    key = ec.generate_private_key(ec.SECP256R1())
    authority_key, authority = _authority()
    certificate = (
        _draft(_name("edgeserve"), key, SERVER_DAYS)
        .issuer_name(authority.subject)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()), critical=False)
        .add_extension(x509.SubjectAlternativeName(_own_names(host)), critical=False)
        .sign(authority_key, hashes.SHA256())
    )
    _save(SERVER_SECRET, (key, certificate))
    return home() / SERVER_SECRET


def _authority() -> _Identity:
    try:
        saved = (home() / AUTHORITY_SECRET).read_bytes()
        key, certificate = load_pem_private_key(saved, None), x509.load_pem_x509_certificate(saved)
        assert isinstance(key, ec.EllipticCurvePrivateKey)
    except FileNotFoundError:
        key, certificate = _new_authority()
        _save(AUTHORITY_SECRET, (key, certificate))
    except (ValueError, TypeError, AssertionError):
        raise UserError(
            f"{home() / AUTHORITY_SECRET} is damaged: delete it, and give your clients the new {AUTHORITY}."
        ) from None
    (home() / AUTHORITY).write_bytes(certificate.public_bytes(Encoding.PEM))
    return key, certificate


def _new_authority() -> _Identity:
    key = ec.generate_private_key(ec.SECP256R1())
    # A client that trusts several servers tells their authorities apart by name.
    name = _name(f"edgeserve authority {x509.random_serial_number():x}")
    others = ("digital_signature", "content_commitment", "key_encipherment", "data_encipherment", "key_agreement")
    usage = dict.fromkeys((*others, "crl_sign", "encipher_only", "decipher_only"), False)
    return key, (
        _draft(name, key, AUTHORITY_DAYS)
        .issuer_name(name)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(x509.KeyUsage(key_cert_sign=True, **usage), critical=True)
        .sign(key, hashes.SHA256())
    )


def _draft(subject: x509.Name, key: ec.EllipticCurvePrivateKey, days: int) -> x509.CertificateBuilder:
    # A client's clock may be behind.
    start = datetime.now(UTC) - timedelta(days=1)
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(start)
        .not_valid_after(start + timedelta(days=days))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


def _own_names(host: str) -> list[x509.GeneralName]:
    machine = socket.gethostname().lower()
    texts = {host, "localhost", machine, f"{machine.partition('.')[0]}.local"}
    for addresses in psutil.net_if_addrs().values():
        texts |= {each.address for each in addresses if each.family in (socket.AF_INET, socket.AF_INET6)}
    names: list[x509.GeneralName] = []
    for text in sorted(texts):
        try:
            names.append(x509.IPAddress(ipaddress.ip_address(text.partition("%")[0])))
        except ValueError:
            # A machine's name need not be a valid one for DNS.
            with suppress(ValueError):
                names.append(x509.DNSName(text.encode("idna").decode()))
    return names


def _save(name: str, identity: _Identity) -> None:
    key, certificate = identity
    secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    write_secret(home() / name, secret + certificate.public_bytes(Encoding.PEM))
