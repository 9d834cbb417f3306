"""`top`."""

import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from edgeserve import collector
from edgeserve.errors import UserError

if TYPE_CHECKING:
    from tui.link import Address

Light = Annotated[bool | None, typer.Option("--light/--dark", help="The colours. Default: by COLORFGBG, or else dark.")]


def top(light: Light = None) -> None:
    """Watch the server: its experts, speed, nodes and requests."""
    from edgeserve.daemon.access.client import running_daemon

    running_daemon()
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise UserError("`top` needs a terminal: for a script, use `edgeserve status --json`.")
    import asyncio

    from edgeserve.up.signals import on_stop_signals
    from tui.app import Dashboard

    async def run(dashboard: Dashboard) -> int | None:
        # An exception in the middle of drawing could leave the terminal in the dashboard's mode.
        loop = asyncio.get_running_loop()
        on_stop_signals(lambda *_: loop.call_soon_threadsafe(dashboard.exit))
        # Without the mouse, the terminal's own selection still copies text.
        await dashboard.run_async(mouse=False)
        return dashboard.return_code

    collector.settle()
    sys.exit(asyncio.run(run(Dashboard(locate, light))))


def locate() -> "Address | None":
    """A daemon that is started again has a new token, and may have a new port."""
    from edgeserve.daemon.access.claim import find_daemon
    from edgeserve.daemon.access.token import read_token
    from tui.link import Address

    with suppress(UserError):
        if daemon := find_daemon():
            return Address(daemon.url, read_token())
    return None
