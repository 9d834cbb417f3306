"""`cache`."""

import json
from enum import StrEnum
from typing import Annotated

import typer

from edgeserve.cli.status import AsJson
from edgeserve.cli.terminal import printable


class Action(StrEnum):
    CLEAR = "clear"


def cache(
    action: Annotated[
        Action | None, typer.Argument(metavar="[clear]", case_sensitive=False, help="Remove all saved prompts.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show or clear the computed prompts that are saved on disk."""
    from edgeserve.daemon.access.claim import find_daemon
    from edgeserve.daemon.access.client import post_as_owner
    from edgeserve.kv import vault
    from edgeserve.sizes import describe_bytes

    if action and find_daemon():
        # It holds some in memory too, and would save them later.
        post_as_owner("/edgeserve/cache/clear", {})
    elif action:
        vault.clear()
    sizes = [file.size for file in vault.stored_files()]
    report = {"folder": str(vault.folder()), "pages": len(sizes), "bytes": sum(sizes)}
    text = f"{len(sizes):,} pages, {describe_bytes(sum(sizes))}, in {vault.folder()}"
    print(json.dumps(report) if as_json else printable(text))
