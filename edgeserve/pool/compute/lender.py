"""The workers that this node runs for its peers, each for as long as its lease lasts."""

import asyncio
import os
import ssl
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Annotated, Any, Protocol

from cachetools import LRUCache
from fastapi import APIRouter, Query, Request

from edgeserve.engine.records import WORKER_BYTES
from edgeserve.engine.supervision import vitals
from edgeserve.errors import UserError
from edgeserve.pool.compute.terms import SECONDS_PER_HOLD, STREAM, Ask, Attach, Ending, Grant, LeaseId, State
from edgeserve.pool.net.relay import relay
from edgeserve.pool.net.wire import read_record
from edgeserve.pool.pool import Pool, caller
from edgeserve.pool.records import own_versions
from edgeserve.pool.worker.handle import KEPT_BYTES, Worker

# The pool notices a lost borrower much sooner, unless a firewall keeps this node from calling it.
SECONDS_UNHELD = 15.0
ENDINGS_KEPT = 64


class Loan(Protocol):
    pid: int | None
    recalled: asyncio.Event


# Sets that many bytes aside for that member, or raises a UserError.
Lend = Callable[[str, int], AbstractAsyncContextManager[Loan]]


@asynccontextmanager
async def lending(pool: Pool, lend: Lend) -> AsyncIterator[None]:
    lender, router = _Lender(pool, lend), APIRouter(prefix="/leases/{lease}")
    router.put("")(lender.grant)
    router.post("")(lender.hold)
    router.delete("")(lender.take_back)
    pool.add_routes(router)
    pool.serve_stream(STREAM, lender.attach)
    try:
        yield
    finally:
        await lender.close()


class _Lent:
    """One lease, from the request for it until its memory is free."""

    def __init__(self, loan: AbstractAsyncContextManager[Loan], ask: Ask) -> None:
        loop = asyncio.get_running_loop()
        self.granted: asyncio.Future[Grant] = loop.create_future()
        self.ending: asyncio.Future[Ending] = loop.create_future()
        self.worker: Worker | None = None
        self.is_still = False
        self.held_at = time.monotonic()
        self.life = asyncio.create_task(self._live(loan, ask))

    def end(self, ending: Ending) -> None:
        if not self.ending.done():
            self.ending.set_result(ending)

    async def wait(self, awaited: asyncio.Future[Any], request: Request, seconds: float | None) -> None:
        """A borrower that hangs up has died, or has given up."""
        self.held_at = time.monotonic()
        hung_up = asyncio.create_task(_hung_up(request))
        await asyncio.wait([awaited, hung_up], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if not hung_up.cancel():
            self.end("abandoned")

    async def _live(self, lent: AbstractAsyncContextManager[Loan], ask: Ask) -> None:
        refusal = "It has had a fault, which is in its log."
        try:
            async with lent as loan:
                threads = min(ask.threads, os.cpu_count() or 1)
                self.worker = await Worker.start(ask.size_bytes, threads, KEPT_BYTES if ask.keep_tensors else 0)
                try:
                    loan.pid, self.held_at = self.worker.pid, time.monotonic()
                    self.granted.set_result(Grant())
                    await self._until_ended(self.worker, loan)
                finally:
                    await self.worker.stop()
        except UserError as error:
            refusal = str(error)
        finally:
            self.end("died")
            if not self.granted.done():
                self.granted.set_result(Grant(refusal=refusal))

    async def _until_ended(self, worker: Worker, loan: Loan) -> None:
        causes: dict[asyncio.Future[Any], Ending] = {
            asyncio.create_task(loan.recalled.wait()): "recalled",
            asyncio.create_task(worker.wait()): "died",
        }
        signs = vitals.Vitals(worker.pid)
        while not self.ending.done():
            awaited, seconds = [self.ending, *causes], vitals.SECONDS_BETWEEN_LOOKS
            done, _ = await asyncio.wait(awaited, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            for cause in causes.keys() & done:
                self.end(causes[cause])
            signs.look()
            self.is_still = signs.is_still
            if signs.is_suspended:
                self.end("frozen")
            if time.monotonic() - self.held_at > SECONDS_UNHELD:
                self.end("abandoned")
        for cause in causes:
            cause.cancel()


class _Lender:
    def __init__(self, pool: Pool, lend: Lend) -> None:
        self._pool, self._lend, self._closed = pool, lend, False
        # By borrower and id, so that no member reaches another's.
        self._leases: dict[tuple[str, str], _Lent] = {}
        # A lease may end between two holds, and its borrower is still to hear why.
        self._endings: LRUCache[tuple[str, str], Ending] = LRUCache(ENDINGS_KEPT)

    async def grant(self, lease: LeaseId, ask: Annotated[Ask, Query()], request: Request) -> Grant:
        if ask.engine != (own := own_versions().engine):
            return Grant(refusal=f"Its engine is {own} and this one is {ask.engine}: install one edgeserve on both.")
        if self._closed:
            return Grant(refusal="It is shutting down.")
        if not (lent := self._leases.get(key := (caller(request), lease))):
            # The process takes that much, however little is asked for.
            lent = self._leases[key] = _Lent(self._lend(key[0], max(ask.size_bytes, WORKER_BYTES)), ask)
            lent.life.add_done_callback(lambda _: self._forget(key))
            if (borrower := self._pool.peer(key[0])) and borrower.alive:
                lost = asyncio.create_task(self._pool.lost(borrower))
                lost.add_done_callback(lambda _: lent.end("abandoned"))
                lent.life.add_done_callback(lambda _: lost.cancel())
        await lent.wait(lent.granted, request, None)
        return lent.granted.result() if lent.granted.done() else Grant(refusal="The request was cut.")

    async def hold(self, lease: LeaseId, request: Request) -> State:
        if not (lent := self._leases.get(key := (caller(request), lease))):
            return State(ending=self._endings.get(key, "abandoned"))
        await lent.wait(lent.ending, request, SECONDS_PER_HOLD)
        return State(ending=lent.ending.result() if lent.ending.done() else None, is_still=lent.is_still)

    async def take_back(self, lease: LeaseId, request: Request) -> None:
        if lent := self._leases.get((caller(request), lease)):
            lent.end("returned")
            await asyncio.wait([lent.life])

    def attach(self, member: str, stream: ssl.SSLSocket) -> None:
        stream.settimeout(SECONDS_UNHELD)
        lent = self._leases.get((member, read_record(stream, Attach).lease))
        if lent and lent.worker:
            with lent.worker.connect() as worker:
                relay(stream, worker)

    def _forget(self, key: tuple[str, str]) -> None:
        self._endings[key] = self._leases.pop(key).ending.result()

    async def close(self) -> None:
        self._closed = True
        for lent in self._leases.values():
            lent.end("closing")
        await asyncio.gather(*(lent.life for lent in self._leases.values()), return_exceptions=True)


async def _hung_up(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
