"""Memory that this node lends to its peers' plans. Its own requests come first, and get it back."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from edgeserve.daemon.hosting.account import Loan as Loan
from edgeserve.daemon.hosting.host import Host
from edgeserve.errors import UserError
from edgeserve.sizes import describe_bytes

# A peer that changes its plan asks for the new loan while the old one is still on its way back.
SECONDS_FOR_RETURNS, CHECK_EVERY_SECONDS = 3.0, 0.1


@asynccontextmanager
async def lend(host: Host, borrower: str, size_bytes: int) -> AsyncIterator[Loan]:
    """Idle models make way for it. A UserError if that is not enough. Leave only when the worker has ended."""
    account, deadline = host.account, time.monotonic() + SECONDS_FOR_RETURNS
    while size_bytes > (spare := _spare_bytes(host)):
        if not account.loans or time.monotonic() > deadline:
            asked = describe_bytes(size_bytes, round_up=True)
            raise UserError(f"It can lend {describe_bytes(max(0, spare))} of memory, and not {asked}.")
        await host.changed(CHECK_EVERY_SECONDS)
    account.loans.append(loan := Loan(borrower, size_bytes))
    try:
        await host.make_way()
        yield loan
    finally:
        account.loans.remove(loan)
        host.announce()


def _spare_bytes(host: Host) -> int:
    account = host.account
    busy = sum(tenant.plan.floor_bytes for tenant in account.tenants if tenant.busy)
    return account.plannable_bytes(account.bound_bytes) - account.lent_bytes - busy
