"""The secrets that requests show. Other users and machines can reach the port, but not read these files."""

import secrets
from contextlib import suppress
from pathlib import Path

from edgeserve.errors import UserError
from edgeserve.home import home, write_secret

# The token changes the daemon. A key only uses it: the one that edgeserve made lasts, and the user's is a copy.
TOKEN, MADE_KEY, GIVEN_KEY = "daemon.token", "api.key", "daemon.key"
# No secret: what clients trust, if edgeserve makes the certificate.
AUTHORITY = "api-ca.pem"


def issue_token() -> None:
    write_secret(home() / TOKEN, secrets.token_urlsafe(32).encode())


def read_token() -> str:
    """It also stands in for the API key."""
    return read_secret(home() / TOKEN)


def made_key(renew: bool = False) -> str:
    """Makes one if there is none."""
    path = home() / MADE_KEY
    with suppress(UserError):
        if not renew and (key := read_secret(path)):
            # A copy or a backup may have lost its permissions.
            path.chmod(0o600)
            return key
    key = f"es-{secrets.token_hex(24)}"
    home().mkdir(parents=True, exist_ok=True)
    write_secret(path, key.encode())
    return key


def read_secret(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeError):
        raise UserError(f"Cannot read {path}: run this as the user who started the server.") from None
