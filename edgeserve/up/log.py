"""The daemon's messages. Prompts and keys stay out of them, even when it has a fault."""

import asyncio
import logging
import os
import stat
import sys
import time
import traceback
from typing import TextIO

from edgeserve import progress
from edgeserve.daemon.hosting.host import Host
from edgeserve.logs import rotate_logs

SECONDS_BETWEEN_ROTATIONS = 2


class _WithoutValues(logging.Formatter):
    """An exception's text, and a library's report of it, may quote a request. Its type and place cannot."""

    def format(self, record: logging.LogRecord) -> str:
        if not (error := record.exc_info and record.exc_info[1]):
            return record.getMessage()
        places = "".join(traceback.format_tb(error.__traceback__))
        return f"A fault in edgeserve:\n{places}{type(error).__name__} (its text may quote a request, and is left out)"


class _Handler(logging.StreamHandler[TextIO]):
    is_dated = False

    def format(self, record: logging.LogRecord) -> str:
        return (time.strftime("%Y-%m-%d %H:%M:%S ") if self.is_dated else "") + super().format(record)

    def emit(self, record: logging.LogRecord) -> None:
        rotate_logs()
        with progress.cleared():
            super().emit(record)


def start_logging() -> None:
    handler = _Handler()
    handler.setFormatter(_WithoutValues())
    logging.basicConfig(handlers=[handler])


def date_messages() -> None:
    """From when nobody watches any more. Only in a file: a service manager that reads a pipe adds its own dates."""
    _Handler.is_dated = stat.S_ISREG(os.fstat(sys.stderr.fileno()).st_mode)


async def keep_logs_short(host: Host) -> None:
    """For what child processes write. While there are none, it sleeps."""
    while True:
        rotate_logs()
        await asyncio.sleep(SECONDS_BETWEEN_ROTATIONS)
        if not (host.account.tenants or host.account.loans):
            rotate_logs()
            await host.changed(None)
