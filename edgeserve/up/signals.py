"""The signals that mean "stop"."""

import signal
from collections.abc import Callable
from typing import Any, NoReturn


class Terminated(KeyboardInterrupt):
    """Cleaned up after like Ctrl-C, but never meant for just the step at hand."""


def interrupt(number: int, _frame: object) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else Terminated


def on_stop_signals(handler: Callable[[int, Any], object] | signal.Handlers) -> None:
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        # Under nohup a hang-up is ignored, and stays so.
        if number and not (name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN):
            signal.signal(number, handler)
