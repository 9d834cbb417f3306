"""`cache`."""

import json
from enum import StrEnum
from typing import Annotated

import typer

from edgeserve.cli.status import AsJson
from edgeserve.cli.terminal import printable
from edgeserve.errors import UserError


class Action(StrEnum):
    CLEAR = "clear"


def cache(
    action: Annotated[
        Action | None, typer.Argument(metavar="[clear]", case_sensitive=False, help="Remove all saved prompts.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show or clear the computed prompts that are saved on disk."""
    from edgeserve.cli.client import post_as_owner
    from edgeserve.daemon.claim import find_daemon
    from edgeserve.kv import vault
    from edgeserve.sizes import describe_bytes

    if action:
        # A running server holds some in memory too, and would save them later.
        if find_daemon():
            post_as_owner("/edgeserve/cache/clear", {})
        try:
            vault.clear()
        except OSError as error:
            raise UserError(f"Cannot clear the cache ({error}): run this as the user who owns it.") from None
    sizes = [file.size for file in vault.stored_files()]
    report = {"folder": str(vault.folder()), "pages": len(sizes), "bytes": sum(sizes)}
    text = f"{len(sizes):,} pages, {describe_bytes(sum(sizes))}, in {vault.folder()}"
    print(json.dumps(report) if as_json else printable(text))
