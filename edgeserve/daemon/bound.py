"""Changing --memory on a running daemon, without losing a request."""

from contextlib import suppress

from edgeserve.chat.records import Refusal
from edgeserve.daemon.hosting.host import Host
from edgeserve.daemon.hosting.planning import Survey
from edgeserve.daemon.hosting.tenant import ChatTenant, Tenant
from edgeserve.placement.memory.budget import needed_bytes, to_unload
from edgeserve.placement.memory.machine import server_bytes
from edgeserve.placement.planner import DoesNotFit
from edgeserve.sizes import describe_bytes

# A shorter context than this is worth a reload, once there is room for more.
AMPLE_CONTEXT_TOKENS = 32768


async def change_bound(host: Host, bound_bytes: int | None) -> None:
    """Returns once our processes are within it. After a Refusal nothing has changed."""
    tenants = sorted(host.tenants.values(), key=lambda tenant: -tenant.used_at)
    last_used = next((tenant for tenant in tenants if isinstance(tenant, ChatTenant)), None)
    if bound_bytes is not None:
        _check(tenants, last_used.survey if last_used else host.placer.last_survey, bound_bytes)
    host.account.bound_bytes = bound_bytes
    misfits = [tenant for tenant in tenants if not tenant.busy and _needs_another_plan(host, tenant)]
    for tenant in misfits:
        host.unload(tenant)
    if bound_bytes is not None:
        staying = list(host.tenants.values())
        for index in to_unload([tenant.claim() for tenant in staying], bound_bytes) or []:
            host.unload(staying[index])
        if needed_bytes([tenant.claim() for tenant in host.tenants.values()]) + host.account.lent_bytes > bound_bytes:
            host.account.recall_loans()
    await host.settle()
    # The chat model last used is wanted again. The others come back with their next request.
    if last_used and last_used in misfits and not any(tenant.busy for tenant in host.tenants.values()):
        async with host.use(last_used.model):
            pass


def _check(tenants: list[Tenant], last_used: Survey | None, bound_bytes: int) -> None:
    busy = [tenant for tenant in tenants if tenant.busy]
    if busy and (needed := needed_bytes([tenant.claim() for tenant in busy])) > bound_bytes:
        names = " and ".join(
            f"{tenant.model.name} ({tenant.plan.context_tokens:,} tokens of context)" for tenant in busy
        )
        raise _too_small(f"the requests that are open on {names}", needed, ", or try again when they have ended")
    if not last_used and bound_bytes < server_bytes(models=1):
        raise _too_small("the server itself", server_bytes(models=1))
    if last_used:
        try:
            last_used.plan(bound_bytes - server_bytes(models=1))
        except DoesNotFit as refusal:
            raise _too_small(last_used.model.name, bound_bytes + refusal.lacking_bytes) from None


def _needs_another_plan(host: Host, tenant: Tenant) -> bool:
    bound_bytes = host.account.bound_bytes
    if bound_bytes is not None and server_bytes(models=1) + tenant.plan.floor_bytes > bound_bytes:
        return True
    return context_could_grow(host, tenant, by=1)


def context_could_grow(host: Host, tenant: Tenant, by: float) -> bool:
    """Whether it has a short one, and a new plan would give it more than that many times as much."""
    if not isinstance(tenant, ChatTenant) or not tenant.plan.is_local or host.account.loans:
        return False
    survey, context = tenant.alone, tenant.plan.context_tokens
    if context < min(AMPLE_CONTEXT_TOKENS, survey.wishes.context or survey.shape.trained_context):
        with suppress(DoesNotFit):
            return survey.plan(host.placer.memory_bytes).context_tokens > by * context
    return False


def _too_small(what: str, needed: int, other_way: str = "") -> Refusal:
    least = describe_bytes(needed, round_up=True)
    return Refusal(
        f"That is too little for {what}: give at least {least}{other_way}.", "memory_too_small", "bound_bytes"
    )
