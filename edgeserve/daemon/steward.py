"""The one loop that runs while a model is loaded: it follows the machine's memory, and unloads what is not wanted."""

import asyncio
import time

from edgeserve.daemon.bound import context_could_grow
from edgeserve.daemon.hosting.host import Host
from edgeserve.daemon.hosting.tenant import ChatTenant
from edgeserve.placement.memory.budget import needed_bytes

# The end of every request wakes the loop, and a look at the memory takes as long as a short embedding.
SECONDS_BETWEEN_LOOKS = 0.05


async def look_after(host: Host, unload_after_seconds: float) -> None:
    """Runs until it is cancelled. With no model or loan it sleeps, and never wakes by itself."""
    while True:
        pause = host.account.balance()
        loaded = host.loaded()
        for tenant in loaded:
            unused = -1 if tenant.busy else time.monotonic() - tenant.used_at
            # One that was loaded while memory was short comes back with a longer context.
            if unused >= unload_after_seconds or (unused > 1 and context_could_grow(host, tenant, by=1.5)):
                host.unload(tenant)
            elif isinstance(tenant, ChatTenant) and tenant.take_lesson():
                host.spawn(tenant.learn())
        # The model last used stays, however little is left: once unloaded, it might be refused.
        spare = [tenant for tenant in loaded[1:] if not tenant.busy]
        if needed_bytes([tenant.claim() for tenant in host.tenants.values()]) > host.account.room_bytes:
            if spare:
                host.unload(spare[-1])
            elif len(host.tenants) == len(host.account.tenants):
                host.account.recall_loans()
        await asyncio.sleep(SECONDS_BETWEEN_LOOKS)
        await host.changed(pause - SECONDS_BETWEEN_LOOKS if host.account.tenants or host.account.loans else None)
