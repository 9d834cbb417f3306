"""Keeps a measured `Link` on each living peer, without getting in the way of requests."""

import asyncio
import random
import ssl
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace

import psutil
from cachetools import LRUCache
from pydantic import BaseModel

from edgeserve.placement.nodes import Link
from edgeserve.pool.links import probe
from edgeserve.pool.links.history import SECONDS_OF_FIRST_GAP, History, Sample, with_sample
from edgeserve.pool.net.threads import in_thread, post
from edgeserve.pool.net.wire import read_record, send_record, within
from edgeserve.pool.pool import Pool
from edgeserve.pool.records import Peer

STREAM = "link"
SECONDS_TO_MEASURE, SECONDS_TO_WATCH, BUSY_CORES = 30.0, 0.2, 0.08
SECONDS_OF_FIRST_RETRY, SECONDS_OF_LONGEST_RETRY, SECONDS_BETWEEN_CHECKS = 0.1, 60.0, 1.0
MAX_REMEMBERED = 256


class Offer(BaseModel):
    may_disturb: bool
    at_work: bool


class Consent(BaseModel):
    rough: bool


@asynccontextmanager
async def measuring(pool: Pool, serving: Callable[[], bool]) -> AsyncIterator[None]:
    """`serving` says, in any thread, whether a request is open on this node."""
    links = _Links(pool, serving)
    pool.serve_stream(STREAM, links.answer)
    task = asyncio.create_task(links.run())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


class _Links:
    def __init__(self, pool: Pool, serving: Callable[[], bool]) -> None:
        self._pool, self._serving, self._loop = pool, serving, asyncio.get_running_loop()
        # By node and its IP address, so that one that returns is of use at once.
        self._histories: LRUCache[tuple[str, str], History] = LRUCache(MAX_REMEMBERED)
        # Two measurements at once would share the cable.
        self._turn = threading.Lock()

    async def run(self) -> None:
        visits: dict[tuple[str, int], asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            async for peers in self._pool.changes():
                alive = {(peer.id, peer.visit): peer for peer in peers if peer.alive}
                for visit in visits.keys() - alive.keys():
                    visits.pop(visit).cancel()
                for visit, peer in alive.items():
                    if visit not in visits:
                        visits[visit] = tasks.create_task(self._attend(peer))
                    self._show(peer.id)

    async def _attend(self, peer: Peer) -> None:
        key, retry_seconds = _key(peer), SECONDS_OF_FIRST_RETRY
        # It may have been away because a cable was changed.
        if known := self._histories.get(key):
            self._histories[key] = replace(known, due_at=0, gap_seconds=SECONDS_OF_FIRST_GAP, surprised=False)
        while True:
            history = self._histories.get(key, History())
            if (early := history.due_at - time.monotonic()) > 0:
                await asyncio.sleep(early)
            elif self._serving() and not history.may_disturb:
                await asyncio.sleep(SECONDS_BETWEEN_CHECKS)
            else:
                try:
                    self._record(key, await in_thread(self._ask, key[0], history.may_disturb))
                    retry_seconds = SECONDS_OF_FIRST_RETRY
                except (OSError, ValueError):
                    # At random, since both ends often ask at the same moment.
                    await asyncio.sleep(retry_seconds * random.uniform(0.2, 1))
                    longest = SECONDS_OF_LONGEST_RETRY if history.figure else SECONDS_OF_FIRST_GAP
                    retry_seconds = min(2 * retry_seconds, longest)

    def _ask(self, node: str, may_disturb: bool) -> Sample:
        at_work = self._is_at_work()
        if at_work and not may_disturb:
            raise probe.Disturbing
        with self._alone(), self._pool.open_stream(node, STREAM) as stream, within(SECONDS_TO_MEASURE, stream):
            send_record(stream, Offer(may_disturb=may_disturb, at_work=at_work))
            if read_record(stream, Consent).rough:
                return probe.measure(stream, probe.ROUGH, lambda: False)
            return probe.measure(stream, probe.FULL, self._serving)

    def answer(self, node: str, stream: ssl.SSLSocket) -> None:
        """To close the stream is to decline."""
        with self._alone(), within(SECONDS_TO_MEASURE, stream):
            offer, host = read_record(stream, Offer), stream.getpeername()[0]
            rough = offer.at_work or self._is_at_work()
            if offer.may_disturb or not rough:
                send_record(stream, Consent(rough=rough))
                sample = probe.answer(stream, lambda: not rough and self._serving())
                post(self._loop, self._record, (node, host), sample)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        if not self._turn.acquire(blocking=False):
            raise probe.Disturbing
        try:
            yield
        finally:
            self._turn.release()

    def _is_at_work(self) -> bool:
        return self._serving() or _children_are_busy()

    def _record(self, key: tuple[str, str], sample: Sample) -> None:
        self._histories[key] = with_sample(self._histories.get(key, History()), sample, time.monotonic())
        self._show(key[0])

    def _show(self, node: str) -> None:
        if (peer := self._pool.peer(node)) and (figure := self._histories.get(_key(peer), History()).figure):
            link = Link(peer.name, figure.bytes_per_s, figure.round_trip_s)
            if link != peer.link:
                self._pool.set_link(node, link)


def _key(peer: Peer) -> tuple[str, str]:
    return peer.id, peer.address.host if peer.address else ""


def _children_are_busy() -> bool:
    """A worker computes for a peer's stream, of which this daemon knows nothing. Blocks while it watches."""

    def used_seconds() -> float:
        return sum(sum(child.cpu_times()[:2]) for child in children)

    with suppress(psutil.Error):
        if children := psutil.Process().children():
            before = used_seconds()
            time.sleep(SECONDS_TO_WATCH)
            return used_seconds() - before > BUSY_CORES * SECONDS_TO_WATCH
    return False
