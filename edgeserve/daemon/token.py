"""The secret that a request must show to change the daemon. Other users can reach the port, but not read this file."""

import secrets

from edgeserve.errors import UserError
from edgeserve.home import home, write_secret

TOKEN = "daemon.token"


def issue_token() -> None:
    write_secret(home() / TOKEN, secrets.token_urlsafe(32).encode())


def read_token() -> str:
    try:
        return (home() / TOKEN).read_text(encoding="ascii")
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read the server's token ({error}): run this as the user who started it.") from None
