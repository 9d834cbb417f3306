"""An engine on this node whose workers are on peers. It ends with the first of them that is lost."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Self

from edgeserve.daemon.team.setbacks import Setbacks
from edgeserve.engine.messages import Command, Reply
from edgeserve.engine.records import EngineOptions, Remote
from edgeserve.engine.supervision.process import HUNG, EngineProcess
from edgeserve.errors import UserError
from edgeserve.placement.records import Share
from edgeserve.pool.compute.borrower import Lease, lease
from edgeserve.pool.pool import Pool
from edgeserve.pool.records import Peer


class SplitEngine:
    def __init__(self, process: EngineProcess, leases: Sequence[Lease], setbacks: Setbacks) -> None:
        self.facts, self.pid = process.facts, process.pid
        self._process, self._leases, self._setbacks = process, leases, setbacks
        # An idle engine would notice only at its next batch.
        self._watches = [asyncio.create_task(self._end_with(held)) for held in leases]

    @classmethod
    async def start(
        cls, pool: Pool, setbacks: Setbacks, options: EngineOptions, shares: Sequence[Share], peers: Mapping[str, Peer]
    ) -> Self:
        """`peers` are by name. Raises `Interrupted` if any of them may be why it does not start."""
        leases: dict[str, Lease] = {}
        async with AsyncExitStack() as cleanup:
            for name in dict.fromkeys(share.node for share in shares):
                own = [share for share in shares if share.node == name]
                try:
                    held = await lease(pool, peers[name], sum(share.needed_bytes for share in own), own[0].threads)
                except UserError as error:
                    raise setbacks.blame([peers[name]], str(error)) from None
                cleanup.push_async_callback(held.close)
                leases[name] = held
            remotes = [Remote(leases[each.node].endpoint, each.layers, each.experts_only, each.node) for each in shares]
            try:
                process = await EngineProcess.start(
                    replace(options, remotes=tuple(remotes)), lambda: all(held.is_still for held in leases.values())
                )
            except UserError as error:
                # If the fault is this node's, the next plan will show that.
                suspects = [held for held in leases.values() if held.loss] or list(leases.values())
                raise setbacks.blame([held.peer for held in suspects], suspects[0].loss or str(error)) from None
            cleanup.pop_all()
        return cls(process, list(leases.values()), setbacks)

    def send(self, request_id: int, command: Command) -> None:
        self._process.send(request_id, command)

    async def receive(self) -> Sequence[tuple[int, Reply]]:
        try:
            return await self._process.receive()
        except EOFError:
            if lost := [held for held in self._leases if held.loss]:
                raise self._setbacks.blame([held.peer for held in lost], str(lost[0].loss)) from None
            if self._process.stall == HUNG:
                # Nothing tells which of them. If it was the engine, the next plan will show that.
                peers = [held.peer for held in self._leases]
                names = " or ".join(peer.name for peer in peers)
                raise self._setbacks.blame(peers, f"The engine or the worker on {names} hung.") from None
            raise

    async def stop(self) -> None:
        for watch in self._watches:
            watch.cancel()
        try:
            await self._process.stop()
        finally:
            await asyncio.gather(*(held.close() for held in self._leases))

    async def _end_with(self, held: Lease) -> None:
        await held.lost()
        self._process.kill()
