"""The commands `pull`, `models` and `rm`."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from edgeserve.cli.terminal import printable
from edgeserve.errors import UserError

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A catalog name, org/repo[:quant], a GGUF file or a folder.")
]


def pull(model: Model) -> None:
    """Copy a model from a peer, or download or convert it, and print the path of its file."""
    from edgeserve.daemon.access.claim import find_daemon
    from edgeserve.models import library, specs

    found = None
    with suppress(specs.UnknownName):
        found = library.find(model)
    if not found and find_daemon():
        from edgeserve.pool.models.pull import pull_from_pool

        found = pull_from_pool(model, _peers)
    print((found or library.obtain(model)).path)


def _peers() -> list[dict[str, Any]]:
    """None if the pool is off, or the daemon does not answer."""
    from edgeserve.daemon.access.client import SECONDS_FOR_GET, post_as_owner

    with suppress(UserError):
        return list(post_as_owner("/edgeserve/pool/peers", {}, SECONDS_FOR_GET)["peers"])
    return []


def models(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the catalog, and the models on this machine."""
    from rich.filesize import decimal

    from edgeserve.models.overview import overview

    listed = overview()
    if as_json:
        print(json.dumps(listed, indent=2))
        return
    rows = [("NAME", "PARAMETERS", "ACTIVE", "QUANT", "SIZE", "LICENCE", "")]
    for entry in listed["catalog"]:
        default = entry["quantisations"][0]
        size = decimal(default["size_bytes"])
        counts = f"{entry['total_billions']:g}B", f"{entry['active_billions']:g}B"
        here = "on disk" if entry["on_disk"] else ""
        rows.append((entry["name"], *counts, default["name"], size, entry["licence"], here))
    _print_table(rows)
    if not listed["on_disk"]:
        print("\nNo model is on this machine yet. `edgeserve pull NAME` downloads one.")
        return
    print()
    held = [
        (item["spec"], decimal(item["size_bytes"]), item["owner"], "" if item["complete"] else "incomplete")
        for item in listed["on_disk"]
    ]
    _print_table([("ON THIS MACHINE", "SIZE", "KEPT BY", ""), *held])


def rm(model: Model) -> None:
    """Delete a model that edgeserve downloaded or converted."""
    from rich.filesize import decimal

    from edgeserve.models import inventory

    for spec, size_bytes in inventory.remove(model, _release):
        print(f"Removed {printable(spec)} ({decimal(size_bytes)}).")


def _release(paths: list[Path]) -> None:
    from edgeserve.daemon.access.claim import find_daemon
    from edgeserve.daemon.access.client import SECONDS_FOR_GET, post_as_owner

    if find_daemon():
        post_as_owner("/edgeserve/release", {"files": [path.resolve().as_uri() for path in paths]}, SECONDS_FOR_GET)


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    # Never wrapped or cut short, as rich would: names get copied into commands.
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(printable(cell).ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
