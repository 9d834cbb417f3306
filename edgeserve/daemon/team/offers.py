"""What a node tells its peers that it can do for their plans."""

import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from edgeserve.daemon.hosting.host import Host
from edgeserve.daemon.hosting.tenant import ChatTenant, Tenant
from edgeserve.engine.records import KvType
from edgeserve.home import home
from edgeserve.models.library import LocalModel
from edgeserve.placement.memory.machine import TEMPLATE_BYTES, server_bytes, system_memory
from edgeserve.placement.nodes import Node
from edgeserve.pool.pool import Pool
from edgeserve.pool.records import NodeId, Section

# A model's memory is not offered until it has rested this long.
SECONDS_IN_USE = 60.0
# Of the free memory, since a worker cannot shrink when the owner's programs take a little more.
LENDABLE_SHARE = 0.95
# Each change makes every peer plan again, so a figure stays until it is off by this share.
DRIFT = 0.02
Size = Annotated[int, Field(ge=0, lt=2**60)]


@dataclass(frozen=True)
class Loaded:
    # None until it is known.
    digest: Annotated[str, Field(max_length=128)] | None
    # As in its plan: the one that runs the engine comes first.
    nodes: Annotated[tuple[NodeId, ...], Field(min_length=1, max_length=64)]
    context_tokens: Size
    # What it would like to hold on this node, and what its workers hold.
    wanted_bytes: Size
    borrowed_bytes: Size
    in_use: bool


@dataclass(frozen=True)
class Offer:
    # Its links lead to ids. Its memory is all that it has for engines and workers.
    node: Node
    # By the borrower.
    loans: Annotated[dict[NodeId, Size], Field(max_length=256)]
    loaded: Annotated[tuple[Loaded, ...], Field(max_length=256)]
    # Its own settings, which hold for whatever it runs whole.
    context: Size | None = None
    kv_type: KvType = "f16"
    caches_on_disk: bool = False
    kv_codec: bool = False
    sparse: bool = False


OFFER = Section("offer", Offer)


def is_in_use(tenant: Tenant) -> bool:
    unused = tenant.unused_seconds
    return unused is None or (tenant.was_asked and unused < SECONDS_IN_USE)


def steady(shown: int | None, now: int) -> int:
    """A little under `now`, and the same as before if possible."""
    return shown if shown is not None and now * (1 - DRIFT) <= shown <= now else int(now * (1 - DRIFT / 2))


def offer_of(
    host: Host, pool: Pool, measured: Node, digest_of: Callable[[LocalModel], str | None], last: Offer | None
) -> Offer:
    wishes, loans = host.placer.wishes, Counter[str]()
    for loan in host.account.loans:
        loans[loan.borrower] += loan.size_bytes
    rates = tuple(rate for rate in measured.cpu.rates if rate.threads <= (wishes.threads or rate.threads))
    memory = steady(last.node.cpu.memory_bytes if last else None, _memory_bytes(host))
    node = replace(
        measured,
        cpu=replace(measured.cpu, rates=rates, memory_bytes=memory),
        links=(*measured.links, *(replace(peer.link, to=peer.id) for peer in pool.peers() if peer.link)),
        free_disk_bytes=steady(last.node.free_disk_bytes if last else None, _free_disk_bytes()),
    )
    ids = {peer.name: peer.id for peer in pool.peers()}
    loaded = [_loaded(tenant, digest_of(tenant.model), pool.id, ids) for tenant in host.tenants.values()]
    settings = wishes.context, wishes.kv_type, bool(wishes.cache_bytes), wishes.kv_codec, wishes.sparse
    return Offer(node, dict(loans), tuple(loaded), *settings)


def _loaded(tenant: Tenant, digest: str | None, own_id: str, ids: dict[str, str]) -> Loaded:
    names: tuple[str, ...] = ()
    borrowed = 0
    if isinstance(tenant, ChatTenant):
        names, borrowed = tenant.plan.nodes, sum(share.needed_bytes for share in tenant.plan.shares)
    nodes = tuple(ids.get(name, own_id) for name in names) or (own_id,)
    wanted = tenant.claim().wanted_bytes
    return Loaded(digest, nodes, tenant.plan.context_tokens, wanted, borrowed, is_in_use(tenant))


def _memory_bytes(host: Host) -> int:
    account = host.account
    room = int(system_memory().room_bytes(account.held_bytes()) * LENDABLE_SHARE)
    server = max(server_bytes(models=1), account.server_bytes() + (0 if host.chatting() else TEMPLATE_BYTES))
    return max(0, (room if account.bound_bytes is None else min(room, account.bound_bytes)) - server)


def _free_disk_bytes() -> int:
    with suppress(OSError):
        return shutil.disk_usage(home()).free
    return 0
