"""Starts the pool when that no longer slows `up`, or when it is needed. If it cannot start, local serving goes on."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import TYPE_CHECKING

from edgeserve import collector
from edgeserve.daemon.hosting.journal import Journal
from edgeserve.errors import UserError
from edgeserve.home import unwritable

if TYPE_CHECKING:
    from edgeserve.pool.pool import Pool

# A load that takes longer than this does not notice the imports.
SECONDS_TO_HOLD_BACK = 3
OFF = "The pool is off: start `edgeserve up` without `--interfaces none`."
RunPool = Callable[[], AbstractAsyncContextManager["Pool"]]


class Pooling:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.pool: Pool | None = None
        # Why there is none.
        self.problem = OFF
        self._wanted, self._settled = asyncio.Event(), asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def begin(self, run_pool: RunPool) -> None:
        self._task = asyncio.create_task(self._run(run_pool))

    def hurry(self) -> None:
        self._wanted.set()

    async def started(self) -> "Pool | None":
        """None if it is off or could not start. Its peers come alive a moment later."""
        if self._task:
            self.hurry()
            await self._settled.wait()
        return self.pool

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _run(self, run_pool: RunPool) -> None:
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wanted.wait(), SECONDS_TO_HOLD_BACK)
            async with run_pool() as self.pool:
                collector.settle()
                self._settled.set()
                await self._journal.follow(self.pool)
        except UserError as error:
            self._fail(str(error))
        except OSError as error:
            self._fail(str(unwritable(error)) if error.filename else f"The network is not usable ({error.strerror}).")
        except Exception:
            logging.exception("")
            self._fail("It has had a fault, which is in the server's log.")
        finally:
            self.pool = None
            self._settled.set()

    def _fail(self, reason: str) -> None:
        self.problem = f"This node serves alone, without its pool. {reason}"
        logging.warning(self.problem)
