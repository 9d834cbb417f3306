"""An engine that uses GPUs, as the daemon starts and follows it."""

import logging
import time
from collections.abc import Awaitable, Sequence
from typing import Self

from edgeserve.daemon.hosting.tenant import ChatTenant
from edgeserve.engine.messages import Command, Reply
from edgeserve.engine.supervision.process import Interrupted, Runner
from edgeserve.errors import UserError
from edgeserve.placement.memory.gpus import after_failure


class GpuEngine:
    """Its end is laid to the GPUs and not to a request: llama.cpp aborts on a lost GPU, and on a full one."""

    def __init__(self, runner: Runner, tenant: ChatTenant) -> None:
        self.facts, self.pid = runner.facts, runner.pid
        self._runner, self._tenant = runner, tenant

    @classmethod
    async def start(cls, starting: Awaitable[Runner], tenant: ChatTenant) -> Self:
        """Raises `Interrupted` if it does not start. If that is no GPU's fault, a plan without any will show it."""
        try:
            return cls(await starting, tenant)
        except UserError as error:
            logging.warning("%s", error)
            raise _setback(tenant, "The engine did not start") from None

    def send(self, request_id: int, command: Command) -> None:
        self._runner.send(request_id, command)

    async def receive(self) -> Sequence[tuple[int, Reply | Exception]]:
        try:
            return await self._runner.receive()
        except EOFError:
            raise _setback(self._tenant, "The engine ended") from None

    async def stop(self) -> None:
        await self._runner.stop()


def _setback(tenant: ChatTenant, event: str) -> Interrupted:
    tenant.gpu_setback = after_failure(tenant.gpu_setback, tenant.gpu_plan, time.monotonic())
    return Interrupted(f"{event} on {' and '.join(tenant.gpu_plan.names)}.")
