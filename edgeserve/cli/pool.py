"""`invite`, `join`, `peers` and `forget`."""

import json
import sys
from typing import Annotated, Any

import typer

from edgeserve.cli.options import text_option
from edgeserve.cli.status import AsJson
from edgeserve.cli.terminal import printable
from edgeserve.errors import UserError
from edgeserve.pool.notes import peer_notes

MAX_CODE_CHARACTERS = 2000


def invite(
    valid_for: Annotated[str, text_option("TIME", "How long the code works, up to 24h. Default: 10m.")] = "10m",
    as_json: AsJson = False,
) -> None:
    """Print a command with which one other machine can join this node's pool."""
    from edgeserve.pool.commands import MAX_INVITATION_SECONDS
    from edgeserve.spellings import duration_seconds

    try:
        seconds = duration_seconds(valid_for)
    except ValueError:
        seconds = None
    if not seconds or seconds > MAX_INVITATION_SECONDS:
        raise UserError(f"{valid_for!r} is not valid for --valid-for: give a time from 1s to 24h, such as 30m.")
    invitation = _ask("invite", seconds=seconds)
    if as_json:
        print(json.dumps(invitation))
        return
    print(f"edgeserve join {invitation['code']}", flush=True)
    print(
        printable(f"Run this on the other machine, after `edgeserve up`. It works once, within {valid_for.strip()}.\n")
        + f"If that machine cannot find this one, add --address {invitation['addresses'][0]}",
        file=sys.stderr,
    )


def join(
    code: Annotated[
        list[str] | None, typer.Argument(metavar="[CODE]", help="From `edgeserve invite`. Default: read it from stdin.")
    ] = None,
    address: Annotated[
        str | None, text_option("HOST[:PORT]", "Where the inviting node is, if it is not found by itself.")
    ] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Bring this node's own peers along.")] = False,
    as_json: AsJson = False,
) -> None:
    """Join the pool of the node that made the code. Its members can then use each other's memory and models."""
    text = " ".join(code) if code else _read_code()
    # Arguments that are not UTF-8 cannot be sent as they are.
    report = _ask(
        "join", code=text[:MAX_CODE_CHARACTERS].encode(errors="replace").decode(), address=address, merge=merge
    )
    print(json.dumps(report) if as_json else printable(f"Joined.\n{describe_pool(report)}"))


def _read_code() -> str:
    from edgeserve.pool.trust.codes import CHARACTERS, letters_of

    if sys.stdin.isatty():
        print("Code: ", end="", file=sys.stderr, flush=True)
    text = ""
    while len(letters_of(text)) < CHARACTERS and len(text) < MAX_CODE_CHARACTERS:
        if not (line := sys.stdin.buffer.readline(MAX_CODE_CHARACTERS)):
            break
        text += line.decode(errors="ignore")
        if sys.stdin.isatty() and not line.strip():
            break
    return text


def peers(as_json: AsJson = False) -> None:
    """List the nodes of the pool with their links and versions, and the unpaired nodes nearby."""
    report = _ask("peers")
    print(json.dumps(report) if as_json else printable(describe_pool(report)))


def forget(
    name: Annotated[str | None, typer.Argument(metavar="[NODE]", help="A name or id from `edgeserve peers`.")] = None,
    itself: Annotated[bool, typer.Option("--self", help="Take this node out of its pool.")] = False,
    as_json: AsJson = False,
) -> None:
    """Revoke a node, on every member of the pool. Only a new invitation brings it back."""
    if itself == (name is not None):
        raise UserError("Give either the name of a node from `edgeserve peers`, or --self.")
    report = _ask("leave") if itself else _ask("forget", name=name)
    lines = ["This node has left its pool." if itself else f"Forgot {report['name']}."]
    if away := ", ".join(report["away"]):
        if itself and not report["told"]:
            lines.append(f"No peer was there to hear it: run `edgeserve forget {report['id']}` on one of {away}.")
        else:
            lines.append(f"Not told yet, until they are back: {away}.")
    print(json.dumps(report) if as_json else printable("\n".join(lines)))


def _ask(action: str, **body: Any) -> Any:
    from edgeserve.daemon.access.client import post_as_owner

    return post_as_owner(f"/edgeserve/pool/{action}", body)


def describe_pool(report: dict[str, Any]) -> str:
    rows = [["NODE", "ID", "STATE", "ADDRESS", "LINK", "VERSION", "ENGINE"]]
    rows.append(_row(report, "this node", next(iter(report["addresses"]), None), report["versions"]))
    for peer in report["peers"]:
        state = "here" if peer["alive"] else "refuses us" if peer["refuses"] else "away"
        rows.append(_row(peer, state, peer["address"], peer["versions"] or {}))
    rows += [_row(seen, "unpaired", seen["address"], {"edgeserve": seen["version"]}) for seen in report["unpaired"]]
    notes = peer_notes(report)
    if not report["peers"] and not notes:
        notes.append("This node has no peers: run `edgeserve invite` to add one.")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] + notes)


def _row(node: dict[str, Any], state: str, address: str | None, versions: dict[str, str]) -> list[str]:
    link = node.get("link")
    speed = f"{link['bytes_per_s'] * 8 / 1e6:,.0f} Mbit/s, {link['round_trip_s'] * 1e3:.1f} ms" if link else None
    cells = [node["name"], node["id"][:6], state, address, speed, versions.get("edgeserve"), versions.get("engine")]
    return [cell or "-" for cell in cells]
