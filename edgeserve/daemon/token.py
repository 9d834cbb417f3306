"""The secret that a request must show to change the daemon. Other users can reach the port, but not read this file."""

import os
import secrets

from edgeserve.errors import UserError
from edgeserve.home import home

TOKEN = "daemon.token"


def issue_token() -> None:
    path = home() / TOKEN
    # Made anew, since a file that is there already would keep its permissions.
    path.unlink(missing_ok=True)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w", encoding="ascii") as file:
        file.write(secrets.token_urlsafe(32))


def read_token() -> str:
    try:
        return (home() / TOKEN).read_text(encoding="ascii")
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read the server's token ({error}): run this as the user who started it.") from None
