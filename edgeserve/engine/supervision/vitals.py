"""Tells from outside whether a child process has stopped working, however long its work takes.

A deadline could not: a healthy batch or load may take minutes. But all that while it computes, or wakes for its reads.
"""

from contextlib import suppress
from typing import NamedTuple

import psutil

# Time is counted in looks, so that a sleep of the machine or a pause of the daemon counts as one.
SECONDS_BETWEEN_LOOKS = 0.4
LOOKS_SUSPENDED = 2
# 30 s, which outlasts a disk that must spin up.
LOOKS_STILL = 75
# More than its other threads need in that time to answer for the status.
_CPU_SECONDS_OF_WORK = 0.3


class Signs(NamedTuple):
    is_stopped: bool
    # How often it has left a core. Linux counts the main thread alone.
    switches: int
    cpu_seconds: float


class Record(NamedTuple):
    # As of when it last stirred.
    signs: Signs = Signs(False, -1, 0)
    still_looks: int = 0
    stopped_looks: int = 0

    def after(self, now: Signs) -> "Record":
        if now.switches != self.signs.switches or now.cpu_seconds > self.signs.cpu_seconds + _CPU_SECONDS_OF_WORK:
            return Record(now)
        return Record(self.signs, self.still_looks + 1, self.stopped_looks + 1 if now.is_stopped else 0)


class Vitals:
    def __init__(self, pid: int) -> None:
        self._pid, self._record = pid, Record()

    def look(self) -> None:
        """Call it every SECONDS_BETWEEN_LOOKS."""
        with suppress(psutil.Error):
            process = psutil.Process(self._pid)
            with process.oneshot():
                is_stopped = process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
                signs = Signs(is_stopped, sum(process.num_ctx_switches()), sum(process.cpu_times()[:2]))
            record = self._record.after(signs)
            # It waits for the compiler of a kernel. To find children takes a walk through all processes.
            is_waiting = record.still_looks == LOOKS_STILL and process.children()
            self._record = record._replace(still_looks=0) if is_waiting else record

    @property
    def is_suspended(self) -> bool:
        """Not one that a tracer or a limiter of CPU lets run in between."""
        return self._record.stopped_looks >= LOOKS_SUSPENDED

    @property
    def is_still(self) -> bool:
        """It has long done nothing. If it has work, and waits for no other process, it hangs."""
        return self._record.still_looks >= LOOKS_STILL
