"""The dashboard: its views and its keys."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import aclosing

from rich.console import Console
from textual.app import App, ComposeResult
from textual.binding import Binding
from textual.containers import Grid
from textual.geometry import Size
from textual.screen import Screen

from tui import commands
from tui.dialogs import Notice
from tui.link import Address, Link, Refused
from tui.palette import Palette, is_light_terminal
from tui.panel import Panel
from tui.panels import events, experts, header, nodes, pages, requests, speed, token
from tui.scene import Scene
from tui.text import Line, Picture, Room, apart, width_of

# In the order in which they fill a view's grid.
PANELS = {
    "experts": ("experts", experts.draw),
    "speed": ("speed", speed.draw),
    "token": ("a token's time", token.draw),
    "nodes": ("nodes", nodes.draw),
    "requests": ("requests", requests.draw),
    "pages": ("KV pages", pages.draw),
    "events": ("downloads and events", events.draw),
}
VIEWS = {
    "all": tuple(PANELS),
    "experts": ("experts",),
    "speed": ("speed", "token"),
    "nodes": ("nodes", "pages"),
    "requests": ("requests",),
    "events": ("events",),
}
SMALL_OVERVIEW = "experts", "speed", "token", "requests", "events"
LEAST_LARGE_SIZE = 150, 36
HELP = """\
1-6      views: all, experts, speed, nodes, requests, events
arrows   move the cursor on the map, or scroll a list
         with shift, or page up and down: in larger steps
z        zoom a map that does not fit: each expert, or all layers
m        change the memory bound
s        switch the default model
n        show the next loaded model
c        cancel a request
p        pair a node
t        light or dark colours
q        quit

On the map, colour is where an expert is, and strength is its recent use.
Where it does not fit, each strip has its experts sorted by both.
Use is not reported for layers on a peer or whole on a GPU: cells are even."""
_STEPS = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
_LARGE_STEP = 8
# While requests are open.
_STATUSES_PER_DRAWING, _STATUSES_PER_MAP = 2, 4


class Board(Screen[None]):
    BINDINGS = [  # noqa: RUF012
        *(Binding(str(number), f"view('{view}')") for number, view in enumerate(VIEWS, 1)),
        *(Binding(key, f"move{step}") for key, step in _STEPS.items()),
        *(Binding(f"shift+{key}", f"move{(*step, _LARGE_STEP)}") for key, step in _STEPS.items()),
        Binding("pageup", f"move(-1, 0, {_LARGE_STEP})"),
        Binding("pagedown", f"move(1, 0, {_LARGE_STEP})"),
        Binding("z", "zoom"),
        Binding("m", "ask('memory')"),
        Binding("c", "ask('cancel')"),
        Binding("p", "ask('pair')"),
        Binding("s", "switch_model"),
        Binding("n", "next_model"),
        Binding("t", "other_colours"),
        Binding("question_mark,h,f1", "help"),
        Binding("q", "app.quit"),
    ]

    def __init__(self, link: Link, scene: Scene, palette: Palette) -> None:
        super().__init__()
        self._link, self._scene, self._palette, self._view = link, scene, palette, "all"
        drawn = PANELS | {"header": ("", header.draw), "footer": ("", self._draw_footer)}
        self._panels = {name: Panel(name, title, draw, scene, palette) for name, (title, draw) in drawn.items()}
        self._arranged_for, self._busy_statuses = Size(), -1
        self._grid = Grid(*(self._panels[name] for name in PANELS))

    def compose(self) -> ComposeResult:
        yield from (self._panels["header"], self._grid, self._panels["footer"])

    def on_resize(self) -> None:
        # Arranging the panels brings another such event.
        if self._arranged_for != self.size:
            self._arranged_for = self.size
            self.action_view(self._view)

    def redraw(self) -> None:
        for panel in self._panels.values():
            panel.redraw()

    def show_news(self) -> None:
        """While a model decodes, whatever time is spent here is taken from it. The map is the slowest to draw."""
        self._busy_statuses = self._busy_statuses + 1 if self._scene.open_requests and not self._scene.problem else -1
        for name, panel in self._panels.items():
            if max(0, self._busy_statuses) % (_STATUSES_PER_MAP if name == "experts" else _STATUSES_PER_DRAWING) == 0:
                panel.redraw()

    def action_view(self, view: str) -> None:
        is_small = view == "all" and any(has < least for has, least in zip(self.size, LEAST_LARGE_SIZE, strict=True))
        self._view, shown = view, SMALL_OVERVIEW if is_small else VIEWS[view]
        self._grid.set_classes("small" if is_small else view)
        for name in PANELS:
            self._panels[name].display, self._panels[name].skipped = name in shown, 0
        requests, token = self._panels["requests"], self._panels["token"]
        self._grid.move_child(requests, before=token if is_small else self._panels["pages"])
        self.call_after_refresh(self.redraw)

    def action_move(self, down: int, right: int, step: int = 1) -> None:
        panel = self._panels[VIEWS[self._view][0]]
        if panel.id == "experts":
            experts.move_cursor(self._scene, panel.room, down * step, right * step)
        else:
            panel.skipped += down * step
        panel.redraw()

    def action_zoom(self) -> None:
        self._scene.cursor.is_zoomed ^= True
        self.redraw()

    def action_next_model(self) -> None:
        self._scene.show_next_model()
        self.redraw()

    def action_other_colours(self) -> None:
        if self._palette.has_shades:
            self._palette = self._palette._replace(is_light=not self._palette.is_light)
            self.app.theme = self._palette.theme.name
            for panel in self._panels.values():
                panel.use(self._palette)

    def action_help(self) -> None:
        self.app.push_screen(Notice("keys", HELP))

    def action_ask(self, command: str) -> None:
        if self._scene.status:
            self.app.push_screen(getattr(commands, command)(self._link, self._scene))

    async def action_switch_model(self) -> None:
        self.app.push_screen(await commands.switch_model(self._link, self._scene))

    def _draw_footer(self, _: Scene, room: Room) -> Picture:
        def keys(names: dict[str, str]) -> Line:
            return [piece for key, name in names.items() for piece in ((key, "key"), (f" {name}  ", "dim"))]

        views: Line = []
        for number, view in enumerate(VIEWS, 1):
            is_shown = view == self._view
            views += (
                [(f" {number} {view} ", "paper/dim")] if is_shown else [(f" {number}", "key"), (f" {view} ", "dim")]
            )
        few = keys({"?": "keys", "q": "quit"})
        many = keys({"m": "memory", "s": "switch model", "c": "cancel", "p": "pair", "t": "colours"}) + few
        return Picture([apart(views, many if width_of(views + many) < room.width else few, room.width)])


class Dashboard(App[None]):
    CSS_PATH = "dashboard.tcss"
    TITLE = "edgeserve top"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS = [Binding("ctrl+c", "quit", priority=True)]  # noqa: RUF012

    def __init__(self, locate: Callable[[], Address | None], light: bool | None = None) -> None:
        has_shades = "NO_COLOR" not in os.environ and Console(force_terminal=True).color_system in ("256", "truecolor")
        # Without its own ANSI colours, Textual would answer NO_COLOR with shades of grey.
        super().__init__(ansi_color=not has_shades)
        palette = Palette(is_light_terminal(os.environ.get("COLORFGBG", "")) if light is None else light, has_shades)
        for is_light in (False, True):
            self.register_theme(Palette(is_light).theme)
        self.theme = palette.theme.name if has_shades else "ansi-dark"
        self.scene, self._link = Scene(), Link(locate)
        self._palette = palette

    def get_default_screen(self) -> Board:
        self.board = Board(self._link, self.scene, self._palette)
        return self.board

    def on_mount(self) -> None:
        if sys.platform != "win32":
            # After a SIGSTOP, Textual would start a second reader of the keyboard, and could then no longer quit.
            for job_control in (signal.SIGTSTP, signal.SIGCONT):
                signal.signal(job_control, signal.SIG_DFL)
        self.run_worker(self._follow())

    async def _follow(self) -> None:
        try:
            async with aclosing(self._link.statuses()) as statuses:
                async for status in statuses:
                    if isinstance(status, Refused):
                        self.scene.problem = str(status)
                    else:
                        self.scene.take(status)
                    self.board.show_news()
        finally:
            await self._link.close()
