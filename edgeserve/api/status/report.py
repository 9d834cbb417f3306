"""The body of /edgeserve/status."""

import asyncio
import os
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from typing import Any

from edgeserve.api.status.gpus import gpu_memory_report, gpu_reports
from edgeserve.api.status.places import layer_places, node_reports
from edgeserve.api.status.requests import requests_report
from edgeserve.api.status.unmet import unmet_wishes
from edgeserve.daemon.front import Front
from edgeserve.daemon.hosting.host import Host
from edgeserve.daemon.hosting.tenant import ChatTenant, Tenant
from edgeserve.engine.embedding.embedder import Embedder
from edgeserve.engine.records import ModelFacts
from edgeserve.engine.reports import EngineStatus, KernelReport, Work
from edgeserve.engine.sliding import Window
from edgeserve.models import progress
from edgeserve.placement.records import Plan, Wishes
from edgeserve.placement.shape.records import Shape

_KEYS = "model context_tokens engine experts kernels plan replans unmet"
_KEYS += " store pages speed drafts gpus nodes timesheet token"
NO_MODEL = dict.fromkeys(_KEYS.split())
# Each look reads the disk.
_version = cache(version)


async def report(front: Front) -> dict[str, Any]:
    """The keys of the chat model last used are repeated at the top."""
    brief = await brief_report(front)
    return brief | (brief["models"][0] if brief["models"] else NO_MODEL)


async def brief_report(front: Front) -> dict[str, Any]:
    memory, team, tenants = memory_report(front.host), front.host.placer.team, front.host.chatting()
    engines = await asyncio.gather(*(tenant.engine.status() for tenant in tenants if tenant.engine))
    loaded = list(zip(tenants, engines, strict=True))
    daemon: dict[str, Any] = {"state": front.state, "version": _version("edgeserve"), "pid": os.getpid()}
    default = front.default and front.default.name
    daemon |= {"memory": memory, "default_model": default, "waiting_for_models": front.host.waiting_requests()}
    daemon["embedding_models"] = [_embedding_report(tenant) for tenant in front.host.loaded() if tenant.model.embeds]
    daemon["lossy"] = _lossy_options(front.host.placer.wishes)
    daemon["pool"] = team.describe() if team else None
    daemon["loading_models"] = [tenant.model.name for tenant in front.host.tenants.values() if not tenant.ready]
    daemon["requests"] = requests_report(front.requests, [(t.model.name, engine.progress) for t, engine in loaded])
    daemon["downloads"] = progress.under_way()
    daemon["events"] = list(map(vars, front.host.journal.entries))
    return daemon | {"models": [_model_report(tenant, engine, front.host) for tenant, engine in loaded]}


def _lossy_options(wishes: Wishes) -> dict[str, Any]:
    """Those that are on, named as for `up`."""
    options: dict[str, Any] = {"attention": "sliding", "window": wishes.window} if wishes.window else {}
    if wishes.sparse:
        options["attention"] = "sparse"
    if wishes.kv_type != "f16":
        options["kv_type"] = wishes.kv_type
    if wishes.kv_codec:
        options["kv_codec"] = "on"
    return options


def memory_report(host: Host) -> dict[str, Any]:
    account = host.account
    account.balance()
    return {
        "bound_bytes": account.bound_bytes,
        "budget_bytes": account.budget_bytes,
        "resident_bytes": account.held_bytes(),
        **gpu_memory_report(host.placer.gpus),
    }


def _embedding_report(tenant: Tenant) -> dict[str, Any]:
    assert isinstance(tenant.engine, Embedder)
    return {
        "name": tenant.model.name,
        "path": str(tenant.model.path),
        "context_tokens": tenant.plan.context_tokens,
        "pid": tenant.engine.pid,
        "restarts": tenant.engine.restarts,
        "resident_bytes": tenant.resident_bytes(),
        "needed_bytes": tenant.plan.floor_bytes,
        "unused_seconds": tenant.unused_seconds,
    }


def _model_report(tenant: ChatTenant, engine: EngineStatus, host: Host) -> dict[str, Any]:
    assert tenant.engine
    facts, claim, shape = tenant.engine.facts, tenant.claim(), tenant.survey.shape
    team = host.placer.team
    plan = tenant.survey.reassess(tenant.plan, tenant.limit.target_bytes or 0) or tenant.plan
    nodes = team.nodes_at_work(tenant) if team else plan.nodes
    return {
        "model": {"name": tenant.model.name, "path": str(tenant.model.path), "architecture": facts.architecture},
        "context_tokens": facts.context_tokens,
        "engine": {
            "pid": engine.pid,
            "is_running": tenant.is_running,
            "threads": facts.threads,
            "kv_type": facts.kv_type,
            "kv_codec": facts.kv_codec,
            "sparse_layers": facts.sparse_layers,
            "parallel": facts.parallel,
            "running": engine.running,
            "waiting": engine.waiting,
            "widest_batch": engine.widest_batch,
            "restarts": engine.restarts,
            "resident_bytes": claim.resident_bytes,
            "target_bytes": tenant.limit.target_bytes,
            "unused_seconds": claim.unused_seconds,
        },
        "experts": _experts(engine.kernels, shape) | {"layers": layer_places(shape, plan, nodes, engine.kernels)},
        "kernels": engine.kernels.trials,
        "plan": plan.as_json() | {"nodes": nodes},
        "replans": list(map(asdict, tenant.replans)),
        "unmet": _unmet(tenant, facts, host) if tenant.is_running else [],
        "store": asdict(engine.store),
        "pages": asdict(engine.pages),
        "drafts": asdict(engine.drafts),
        "speed": _speeds(tenant, plan, engine),
        "gpus": gpu_reports(host.placer.gpus, tenant.gpu_plan, engine.gpus),
        "nodes": node_reports(tenant.survey, plan, nodes[0], engine),
        "timesheet": vars(engine.timesheet),
        "token": _token(tenant, plan, engine),
    }


def _unmet(tenant: ChatTenant, facts: ModelFacts, host: Host) -> list[str]:
    is_named_by_up, plan = host.default is not None and host.default.path == tenant.model.path, tenant.plan
    return unmet_wishes(host.placer.wishes, is_named_by_up, facts, plan.host if plan.elsewhere else None)


def _experts(kernels: KernelReport, shape: Shape) -> dict[str, Any]:
    use = {str(layer): list(counts) for layer, counts in sorted(kernels.expert_use.items())}
    return {
        "own_kernels": bool(kernels.own_layers),
        "layers_on_own_kernels": len(kernels.own_layers),
        "instruction_set": kernels.instruction_set,
        "uses": sum(map(sum, use.values())),
        "use_by_layer": use,
        "per_layer": shape.experts,
        "per_token": shape.experts_used,
        "bytes_per_token": shape.used_expert_bytes,
    }


def _token(tenant: ChatTenant, plan: Plan, engine: EngineStatus) -> dict[str, Any]:
    """What is predicted for a token of the streams that run now, or else for one like those so far."""
    window, streams = tenant.survey.wishes.window, [one for one in engine.progress if one.generated_tokens]
    lengths = [Window(one.prompt_tokens, window).seen_at(one.prompt_tokens + one.generated_tokens) for one in streams]
    usual = engine.decode.positions // engine.decode.tokens if engine.decode.tokens else plan.short.used_tokens
    position = min(max(1, sum(lengths) // len(lengths) if lengths else usual), plan.context_tokens)
    seconds, miss_share = tenant.survey.token_seconds(plan, position), tenant.survey.forecast(plan, position).miss_share
    return {"position": position, "seconds": seconds, "miss_share": miss_share}


def _speeds(tenant: ChatTenant, plan: Plan, engine: EngineStatus) -> dict[str, dict[str, float | None]]:
    """Predicted for as much context as the measured tokens had, so that the two can be compared."""

    def rate(work: Work) -> float | None:
        return work.tokens / work.seconds if work.seconds else None

    decode, prompt = engine.decode, engine.prompt
    after = tenant.survey.forecast(plan, decode.positions / decode.tokens) if decode.tokens else plan.short
    # A prompt is twice as long as its average position.
    of = tenant.survey.forecast(plan, 2 * prompt.positions / prompt.tokens) if prompt.tokens else plan.short
    measured = {"measured": rate(decode + engine.speculative), "without_drafts": rate(decode)}
    return {
        "decode": {"predicted": after.decode.tokens_per_s, **measured},
        "prompt": {"predicted": of.prompt.tokens_per_s, "measured": rate(prompt)},
    }
