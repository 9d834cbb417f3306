"""A plan, for people to read."""

from collections.abc import Iterator, Mapping
from typing import Any

from edgeserve.placement.assume import GPU_BYTES_PER_S
from edgeserve.sizes import describe_bytes

Report = Mapping[str, Any]

LIMITS = {
    "weights": "reading weights from memory",
    "context": "attention over the context",
    "compute": "computing",
    "disk": "reading experts from the disk",
}


def describe_plan(report: Report) -> str:
    sections = _summary(report), _places(report), _speeds(report), _remarks(report)
    return "\n\n".join(filter(None, ("\n".join(map(str.rstrip, lines)) for lines in sections)))


def _summary(report: Report) -> Iterator[str]:
    model, machine, reading = report["model"], report["machine"], report["reading"]
    size = ("about " if model["estimated"] else "") + describe_bytes(model["size_bytes"])
    yield f"Model     {model['name']} ({model['architecture']}), {size}{'' if model['path'] else ', not pulled yet'}"
    memory = describe_bytes(report["memory_bytes"] + report["server_bytes"])
    yield f"Memory    up to {memory} of RAM, read at {describe_bytes(machine['cpu']['bytes_per_s'])}/s"
    yield f"Context   {report['context_tokens']:,} tokens, {report['kv_type']} KV cache"
    yield f"Threads   {report['threads']}"
    if report["expert_bytes"]["ssd"]:
        [rate] = [rate["bytes_per_s"] for rate in machine["disk"]["rates"] if rate["reading"] == reading]
        piece = describe_bytes(reading["piece_bytes"])
        yield f"Disk      {describe_bytes(rate)}/s in reads of {piece}, {reading['depth']} at a time"


def _places(report: Report) -> Iterator[str]:
    tiers = ["gpu", "ram", "ssd"] if report["assumed"].get("gpu") else ["ram", "ssd"]
    working = report["working_bytes"]
    rows = {
        "Trunk": report["trunk_bytes"],
        "Look-up tables": report["table_bytes"],
        "Processes and buffers": working | {"ram": working["ram"] + report["server_bytes"]},
        "Context, when full": report["context_bytes"],
        "Experts, with a full context": report["expert_bytes"],
        "Experts, with a short context": report["short"]["expert_bytes"],
    }
    yield " " * 30 + "".join(f"{tier.upper():>11}" for tier in tiers)
    for name, sizes in rows.items():
        if any(sizes.values()):
            yield f"{name:<30}" + "".join(f"{describe_bytes(sizes[t]) if sizes[t] else '-':>11}" for t in tiers)


def _speeds(report: Report) -> Iterator[str]:
    yield f"{'Predicted':<30}{'tok/s':>11}   Limited by"
    for forecast in (report["short"], report["full"]):
        for name, label in (("prompt", "Prompt of"), ("decode", "Decode after")):
            work, speed = f"{label} {forecast['used_tokens']:,} tokens", forecast[name]["tokens_per_s"]
            yield f"{work:<30}{speed:>11,.{0 if speed >= 20 else 1}f}   {LIMITS[forecast[name]['limited_by']]}"


def _remarks(report: Report) -> Iterator[str]:
    if "ram" in (assumed := report["assumed"]):
        yield f"Assumed: {describe_bytes(assumed['ram'])} of RAM, mostly free, with this machine's CPU and disk."
    if assumed.get("gpu"):
        speed = describe_bytes(GPU_BYTES_PER_S)
        yield f"Assumed: a GPU with {describe_bytes(assumed['gpu'])} at a typical {speed}/s, which was not measured."
        yield "This version computes on the CPU only: `edgeserve up` would not use that GPU."
