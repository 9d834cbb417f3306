"""`key`."""

import json
from typing import Annotated

import typer

from edgeserve.cli.status import AsJson
from edgeserve.errors import UserError


def key(
    renew: Annotated[bool, typer.Option("--renew", help="Make a new one. The old one stops working at once.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show the API key that other machines need. With --json, also the file that lets them trust --tls."""
    from edgeserve.daemon.access.claim import find_daemon
    from edgeserve.daemon.access.token import AUTHORITY, GIVEN_KEY, made_key
    from edgeserve.home import home, unwritable
    from edgeserve.settings import load_settings

    if running := find_daemon():
        given = running.api_key() if running.key_file == GIVEN_KEY else None
    else:
        given = secret.get_secret_value() if (secret := load_settings().api_key) else None
    if given and renew:
        raise UserError("The key is your own: change --api-key, EDGESERVE_API_KEY or api_key in config.toml instead.")
    try:
        shown = given or made_key(renew)
    except OSError as error:
        raise unwritable(error) from None
    authority = home() / AUTHORITY
    print(json.dumps({"key": shown, "authority": str(authority) if authority.exists() else None}) if as_json else shown)
