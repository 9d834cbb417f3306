"""The status's parts on GPUs."""

from dataclasses import asdict
from typing import Any

from edgeserve.daemon.hosting.gpu_account import GpuAccount
from edgeserve.engine.gpu_records import GpuCounts, GpuPlan, GpuReport


def gpu_memory_report(account: GpuAccount) -> dict[str, Any]:
    held = account.held_bytes()
    gpus = [
        asdict(seen) | {"budget_bytes": account.budget_bytes(name), "held_bytes": held[name]}
        for name, seen in sorted(account.seen.items())
    ]
    return {"gpu_bound_bytes": account.bound_bytes, "gpus": gpus}


def gpu_reports(account: GpuAccount, plan: GpuPlan, report: GpuReport) -> list[dict[str, Any]]:
    """For one model: each GPU that it uses, its share, and what it has done."""
    reports = []
    for share in (share for share in plan.shares if share.name in account.seen):
        gpu, seen = account.measured[share.name], account.seen[share.name]
        device = {"description": seen.description, "total_bytes": seen.total_bytes}
        device |= {"budget_bytes": account.budget_bytes(share.name), "needed_bytes": share.needed_bytes}
        rates = {"bytes_per_s": gpu.bytes_per_s, "upload_bytes_per_s": gpu.upload_bytes_per_s}
        cached = {str(layer): report.cached[layer] for layer in share.layers if layer in report.cached}
        counts = asdict(report.counts.get(share.name, GpuCounts()))
        reports.append(asdict(share) | device | rates | counts | {"cached_by_layer": cached})
    return reports
