"""Textual's pilot on two real daemons. Ash serves "first", whose second layer goes to birch once they are paired."""

import asyncio
import copy
import os
import re
import shutil
import signal
import sys
import time
from collections import Counter
from contextlib import asynccontextmanager
from functools import wraps
from types import SimpleNamespace

import openai
import pytest
from textual.events import Paste

from edgeserve.cli.top import locate
from edgeserve.daemon.access.token import TOKEN
from edgeserve.models.progress import shared_step
from tests.api.daemons import Home, eventually, user
from tests.support.pools import on_loopback, until
from tests.support.tiny_models import build
from tests.tui.made_up import vast
from tui.app import PANELS, VIEWS, Dashboard
from tui.atlas import atlas_of, cells_of, lay_out
from tui.limits import measured_parts, verdict
from tui.link import Address
from tui.scene import Cursor, Scene
from tui.text import Room

SMALL, LARGE = (80, 24), (160, 50)
SECOND = "maker/second:Q4_K_M"
SECRET = "the secret recipe " * 10


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("top")
    first = build("qwen3moe", folder / "first.gguf", context=2**16)
    (place := folder / "ash/models/downloads/maker/second").mkdir(parents=True)
    shutil.copy(first, place / "second-Q4_K_M.gguf")
    with on_loopback(Home(folder / "ash"), "ash") as ash, on_loopback(Home(folder / "birch"), "birch") as birch:
        running = SimpleNamespace(ash=ash.up(first, "--split", "birch:1-1"), birch=birch.up())
        for _ in range(2):
            running.ash.post(messages=user(SECRET), max_tokens=20, ignore_eos=True).raise_for_status()
        yield running
        for daemon in (running.ash, running.birch):
            daemon.process.terminate()
            assert "A fault in edgeserve" not in daemon.process.communicate()[1]


@pytest.fixture(autouse=True)
def terminal_with_colours(monkeypatch):
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.delenv("NO_COLOR", raising=False)


def piloted(test):
    @wraps(test)
    def run(*arguments, **options):
        asyncio.run(test(*arguments, **options))

    return run


class Watcher:
    def __init__(self, pilot):
        self.app, self.press = pilot.app, pilot.press

    @property
    def strips(self):
        return self.app.screen._compositor.render_strips()

    @property
    def text(self):
        return "\n".join(strip.text for strip in self.strips)

    async def sees(self, *patterns):
        for pattern in patterns:
            try:
                async with asyncio.timeout(60):
                    while not (found := re.search(pattern, self.text)):
                        await asyncio.sleep(0.1)
            except TimeoutError:
                pytest.fail(f"{pattern} is not in:\n{self.text}")
        return found

    async def enters(self, text):
        self.app.focused.post_message(Paste(text))
        await self.press("enter")

    async def is_back(self):
        await until(lambda: self.app.screen is self.app.board)


@asynccontextmanager
async def watching(daemon, size=LARGE, change=None, **options):
    """`change` alters each status on its way."""
    address = Address(daemon.url, (daemon.home.path / TOKEN).read_text())
    app = Dashboard(lambda: address, **options)
    if change:
        take = app.scene.take
        app.scene.take = lambda status: take(change(copy.deepcopy(status)))
    async with app.run_test(size=size) as pilot:
        await until(lambda: app.scene.status)
        yield Watcher(pilot)


@pytest.mark.parametrize("size", [SMALL, LARGE])
@piloted
async def test_each_view_shows_what_the_daemon_reports(nodes, size):
    status = nodes.ash.status()
    uses, (second, first) = status["experts"]["use_by_layer"], status["requests"][-2:]
    assert first["cached_tokens"] == 0 < second["cached_tokens"] < second["prompt_tokens"]
    # A first token counts only if it came from a batch of one.
    assert 2 * 19 <= status["timesheet"]["tokens"] <= 2 * 20
    cached = f"{second['cached_tokens'] / second['prompt_tokens']:.0%}"
    request = rf"done +■+ +{second['prompt_tokens']} +{cached} +20\b"
    expected = {
        "all": [r"edgeserve  first", r"decode [\d,.]+ tok/s", request, r"measured +■+", r"takes\s+\d+% of"],
        "experts": [rf"layer 0 expert 0 RAM, {uses['0'][0]:,} uses", "RAM 100%"],
        "speed": [r"decode [\d,.]+ tok/s predicted \d", r"first token [\d.]+ m?s predicted", "expert hits 100%"],
        "nodes": [r"RAM +[\d.]+ GB/s", r"trunk [\d.]+ .B ■ experts [\d.]+ .B ■ KV", r"engine .* of 65,536 tokens"],
        "requests": [f"{second['id'][:6]} {request}"],
        "events": [r"\d\d:\d\d:\d\d Loaded first"],
    }
    async with watching(nodes.ash, size) as top:
        for key, view in enumerate(VIEWS, 1):
            await top.press(str(key))
            await top.sees(*expected[view])
        assert "tok/s" not in top.text and "recipe" not in str(top.app.scene.status)
        await top.press("2", "down", "shift+right", "left")
        await top.sees(rf"layer 1 expert {len(uses['1']) - 2} RAM, {uses['1'][-2]:,} uses")
        await top.press("question_mark")
        await top.sees("cancel a request", "cells are even")
        await top.press("escape", "q")
        assert top.app.return_code == 0


@piloted
async def test_a_long_prompt_shows_its_progress_and_can_be_cancelled(nodes):
    body = {"model": "", "prompt": [7] * 60_000, "max_tokens": 1}
    async with watching(nodes.ash) as top:
        asking = asyncio.create_task(asyncio.to_thread(nodes.ash.sdk.completions.create, **body))
        await top.sees(r"prefill +■+·+ +60,000")
        await top.press("c")
        await top.sees(r"prefill, \d+ s, 60,000 tokens in")
        await top.press("enter")
        with pytest.raises(openai.BadRequestError, match="owner has cancelled"):
            await asking
        await top.sees("cancelled", "idle")
        await top.press("c")
        await top.sees("No request of this node's clients is open")
    eventually(lambda: not nodes.ash.status()["engine"]["running"])


@piloted
async def test_the_memory_bound_is_changed_or_the_refusal_shown(nodes):
    async with watching(nodes.ash, SMALL) as top:
        for typed, refusal in (("[b]lots", r"'\[b\]lots' is not valid"), ("1mb", "too little for first")):
            await top.press("m")
            await top.enters(typed)
            await top.sees(refusal)
            await top.press("escape")
        for typed, bound in (("3 gb", 3 * 10**9), ("Auto", None)):
            await top.press("m")
            await top.enters(typed)
            await top.is_back()
            assert nodes.ash.status()["memory"]["bound_bytes"] == bound
        await top.sees("The memory bound is now auto")


@piloted
async def test_a_node_is_paired_and_its_share_appears(nodes):
    async with watching(nodes.ash) as ash, watching(nodes.birch, SMALL) as birch:
        await ash.press("p", "enter")
        line = (await ash.sees(r"edgeserve join [\w-]+"))[0]
        address = (await ash.sees(r"127\.0\.0\.1:\d+"))[0]
        await ash.press("escape")
        await birch.press("p")
        await birch.enters(f"{line} --address {address}")
        await birch.is_back()
        await ash.sees("The peer birch is here", "New plan for first", "RAM 50% ■ birch 50%", r"birch .* Mbit/s")
        await asyncio.to_thread(nodes.ash.post, max_tokens=20, ignore_eos=True)
        await ash.press("down")
        await ash.sees("layer 1 expert 0 birch, use not reported", r"measured +■", r"■ peers [\d.]+ m?s")
        await birch.press("4")
        await birch.sees(r"ash .* borrows \d")


@piloted
async def test_the_default_model_is_switched(nodes):
    async with watching(nodes.ash) as top:
        await top.press("s")
        await top.sees(r"first  \(loaded\)", SECOND)
        await top.press("down", "enter")
        await top.sees(rf"edgeserve  {SECOND} .*\+1")
        assert nodes.ash.post(model="gpt-4o").json()["model"] == nodes.ash.status()["default_model"] == SECOND
        await top.press("n")
        await top.sees(r"edgeserve  first \+1")


@piloted
async def test_another_commands_download_is_shown_while_it_lasts(nodes, monkeypatch):
    monkeypatch.setenv("EDGESERVE_HOME", str(nodes.birch.home.path))
    async with watching(nodes.birch) as top:
        with shared_step("from maker/third", "Downloading", 8 * 10**9, lambda: 2 * 10**9):
            await top.sees("Downloading from maker/third", r"■+·+ 2\.0 GB of 8\.0 GB", "No chat model is loaded")
        assert not nodes.birch.status()["downloads"]


@piloted
async def test_a_vast_model_fits_and_zooms_and_names_stay_text(nodes):
    name = "[red]\x1b[2J\u202e"
    async with watching(nodes.ash, SMALL, lambda status: vast(status, peers=(name, "cedar"))) as top:
        await top.sees(r"layers 0-\d: 100% GPU", "70.0 GB of 200 GB")
        await top.press("2", "right", "pagedown", "pagedown", "shift+right")
        await top.sees(r"layer 16 expert 8 (GPU|RAM|SSD), \d+ uses")
        await top.press("z")
        await top.sees(r"layers? [\d-]+: \d+% GPU \d+% RAM \d+% SSD")
        await top.press("4")
        await top.sees(re.escape("[red]\ufffd[2J\ufffd"), "A made-up GPU", r"GPU +900 GB/s")


def test_every_panel_draws_in_any_room_and_keeps_the_shares_of_places(nodes):
    scene = Scene()
    scene.take(vast(nodes.ash.status()))
    for room in (Room(1, 1), Room(5, 2, False), Room(38, 13), Room(78, 6), Room(600, 200)):
        for scene.cursor.is_zoomed in (False, True):
            for name, (_, draw) in PANELS.items():
                lines = draw(scene, room).lines
                assert lines and (name not in ("experts", "speed") or len(lines) <= max(2, room.height))
    atlas = atlas_of(scene.model, scene.history.heat)
    layout = lay_out(atlas, Room(104, 10), Cursor())
    for strip in layout.strips:
        drawn = [place for place, _ in cells_of(atlas, layout, strip)]
        assert all(abs(drawn.count(at) - 100 * (atlas.places[strip] == at).mean()) <= 1 for at in range(6))


@pytest.mark.parametrize(
    ("seconds", "sentence"),
    [
        ({"device_seconds": 10, "disk_seconds": 6}, r"Waiting for the SSD takes 60% of the time: .* more free RAM"),
        ({"device_seconds": 2}, "Waiting for birch takes 80% of the time: a faster link"),
        ({"device_seconds": 9, "shared_seconds": 30}, "Computing other requests' prompts takes 75%"),
        ({"device_seconds": 7}, "Computing, mostly reading weights, takes 70%"),
        ({"device_seconds": 10}, "Computing, 2.5 times as slow as predicted, takes 100%"),
    ],
)
def test_the_sentence_names_the_largest_part_of_a_tokens_time(nodes, seconds, sentence):
    model = nodes.ash.status()
    model["plan"]["nodes"] = ["ash", "birch"]
    model["token"]["seconds"] = {"weights": 0.3, "context": 0.1, "disk": 0, "workers": 0.1, "network": 0.2}
    measured = measured_parts(model, Counter(tokens=10, stream_seconds=10, **seconds))
    assert re.match(sentence, verdict(model, model["memory"], measured))


@piloted
async def test_colours_are_dark_or_light_or_none(nodes, monkeypatch):
    def colours(top):
        styles = [segment.style for strip in top.strips for segment in strip if segment.style]
        return {colour.name for style in styles for colour in (style.color, style.bgcolor) if colour}

    monkeypatch.setenv("COLORFGBG", "0;15")
    async with watching(nodes.ash, SMALL) as top:
        await until(lambda: "#fbfbf8" in colours(top))
        await top.press("t")
        await until(lambda: "#11151c" in colours(top) and "#fbfbf8" not in colours(top))
    monkeypatch.setenv("NO_COLOR", "1")
    async with watching(nodes.ash, SMALL, vast) as top:
        await top.sees("G{30}", r"[█▓▒░]+[*+:.]+", "1{30}", "2{30}")
        assert colours(top) == {"default"}


@pytest.mark.skipif(sys.platform == "win32", reason="It needs a pseudo-terminal.")
def test_the_command_runs_in_a_terminal_only(nodes):
    assert "needs a terminal" in nodes.ash.home.run("top").stderr
    screen, terminal = os.openpty()
    with nodes.ash.home.start("top", stdin=terminal, stdout=terminal, stderr=terminal) as top:
        os.close(terminal)
        shown = b""
        while b"RAM" not in shown:
            shown += os.read(screen, 2**16)
            assert len(shown) < 10**6, "it draws without end"
        for job_control in (signal.SIGSTOP, signal.SIGCONT) * 3:
            top.send_signal(job_control)
            time.sleep(0.05)
        os.write(screen, b"q")
        while b"\x1b[?1049l" not in shown:
            shown += os.read(screen, 2**16)
    os.close(screen)
    assert top.returncode == 0


@piloted
async def test_it_follows_a_daemon_to_its_new_port_and_token(nodes, monkeypatch):
    monkeypatch.setenv("EDGESERVE_HOME", str(nodes.birch.home.path))
    async with Dashboard(locate).run_test(size=SMALL) as pilot:
        top = Watcher(pilot)
        await top.sees("RAM")
        nodes.birch.process.kill()
        await top.sees("The server is not running. Trying again.")
        nodes.birch = await asyncio.to_thread(nodes.birch.home.up)
        await until(lambda: top.app.scene.status["pid"] == nodes.birch.process.pid)
        await top.press("m")
        await top.enters("2GB")
        await top.sees(r"RAM .* of 2\.0 GB")
