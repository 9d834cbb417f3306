"""The README's picture of the dashboard: python -m benchmarks.screenshot [GGUF]

Granite answers three clients, with a quarter of its layers on a peer and too little memory for the other experts. The
nodes are network namespaces, joined at 1 Gbit/s.
"""

import asyncio
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from benchmarks.wide import granite, memory_for
from edgeserve.daemon.access.token import TOKEN
from tests.api.daemons import Daemon, eventually
from tests.support.lan import GIGABIT, Lan, pair
from tui.app import Dashboard
from tui.link import Address

ROOT = Path(__file__).parents[1]
SIZE, SECONDS_TO_WATCH = (160, 50), 75
QUESTIONS = "Sum this up.", "What is missing from it?", "Explain it to a child.", "Write a poem about it."


@contextmanager
def spread(model: Path) -> Iterator[Daemon]:
    with tempfile.TemporaryDirectory() as folder, Lan(Path(folder), GIGABIT) as lan:
        options = "--split", "birch:18-23", "--context", 4096, "--memory", f"{memory_for(model, 0.52)}B"
        daemon = lan.host("ash").up(model, *options)
        pair(daemon, lan.host("birch").up())
        eventually(lambda: "birch" in (status := daemon.status())["plan"]["nodes"] and status["engine"]["is_running"])
        yield daemon


@contextmanager
def under_load(daemon: Daemon) -> Iterator[None]:
    """Each client asks about one page of the docs after another, and rests in between."""
    pages = [page.read_text(encoding="utf-8") for page in sorted(ROOT.glob("docs/*.md"))]
    over = threading.Event()

    def converse(client: int) -> None:
        for turn in count():
            if over.wait(4 * client + 1):
                return
            page = pages[(client + 3 * (turn // 2)) % len(pages)][: 700 * (client + 1)]
            messages = [{"role": "system", "content": page}, {"role": "user", "content": QUESTIONS[turn % 4]}]
            daemon.post(messages=messages, max_tokens=160 - 50 * client, seed=turn).raise_for_status()

    with ThreadPoolExecutor() as clients:
        conversations = clients.map(converse, range(3))
        try:
            yield
        finally:
            over.set()
        list(conversations)


def address_of(daemon: Daemon) -> Address:
    return Address(daemon.url, (daemon.home.path / TOKEN).read_text())


async def picture(address: Address) -> str:
    os.environ["TERM"] = "xterm-256color"
    os.environ.pop("NO_COLOR", None)
    dashboard = Dashboard(lambda: address, light=False)
    async with dashboard.run_test(size=SIZE) as pilot:
        await pilot.press("shift+down", "shift+right")
        await pilot.pause(SECONDS_TO_WATCH)
        while len(dashboard.scene.open_requests) < 2:
            await pilot.pause(0.5)
        return dashboard.export_screenshot(simplify=True)


def main(model: str = "") -> None:
    with spread(Path(model) if model else granite()) as daemon, under_load(daemon):
        (ROOT / "docs/dashboard.svg").write_text(asyncio.run(picture(address_of(daemon))), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
