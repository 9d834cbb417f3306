"""A plan, for people to read."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from edgeserve.sizes import describe_bytes

Report = Mapping[str, Any]

LIMITS = {
    "weights": "reading weights from memory",
    "context": "attention over the context",
    "compute": "computing",
    "disk": "reading experts from the disk",
    "network": "the links to peers",
    "gpu_misses": "the weights that the GPU lacks",
}


def describe_plan(report: Report) -> str:
    sections = _summary(report), _places(report), _gpus(report), _pool(report), _speeds(report), _remarks(report)
    return "\n\n".join(filter(None, ("\n".join(map(str.rstrip, lines)) for lines in sections)))


def _summary(report: Report) -> Iterator[str]:
    model, machine, reading = report["model"], report["machine"], report["reading"]
    size = ("about " if model["estimated"] else "") + describe_bytes(model["size_bytes"])
    yield f"Model     {model['name']} ({model['architecture']}), {size}{'' if model['path'] else ', not pulled yet'}"
    if len(report["pool"]) > 1:
        yield f"Engine    on {report['nodes'][0]}{', which gets whole requests' if report['elsewhere'] else ''}"
    memory = describe_bytes(report["memory_bytes"] + report["server_bytes"])
    yield f"Memory    up to {memory} of RAM, read at {describe_bytes(machine['cpu']['bytes_per_s'])}/s"
    yield f"Context   {report['context_tokens']:,} tokens, {report['kv_type']} KV cache"
    yield f"Threads   {report['threads']}"
    if report["expert_bytes"]["ssd"]:
        [rate] = [rate["bytes_per_s"] for rate in machine["disk"]["rates"] if rate["reading"] == reading]
        piece = describe_bytes(reading["piece_bytes"])
        yield f"Disk      {describe_bytes(rate)}/s in reads of {piece}, {reading['depth']} at a time"


def _places(report: Report) -> Iterator[str]:
    tiers = ["gpu", "ram", "ssd"] if report["gpu"]["shares"] else ["ram", "ssd"]
    working = report["working_bytes"]
    rows = {
        "Trunk": report["trunk_bytes"],
        "Look-up tables": report["table_bytes"],
        "Processes and buffers": working | {"ram": working["ram"] + report["server_bytes"]},
        "Context, when full": report["context_bytes"],
        "Experts, with a full context": report["expert_bytes"],
        "Experts, with a short context": report["short"]["expert_bytes"],
        "Copies of the GPU's weights": {"gpu": 0, "ram": report["copy_bytes"], "ssd": 0},
    }
    title = f"On {report['nodes'][0]:.26}" if len(report["pool"]) > 1 else ""
    yield f"{title:<30}" + "".join(f"{tier.upper():>11}" for tier in tiers)
    for name, sizes in rows.items():
        if any(sizes.values()):
            yield f"{name:<30}" + "".join(f"{describe_bytes(sizes[t]) if sizes[t] else '-':>11}" for t in tiers)


def describe_gpu_share(share: Report) -> str:
    parts = [f"{len(share['layers'])} layers"]
    parts += [f"all experts of {len(share['expert_layers'])}"] * bool(share["expert_layers"])
    parts += [f"a cache of {describe_bytes(share['cache_bytes'])} for experts"] * bool(share["cache_bytes"])
    return ", ".join(parts)


def _gpus(report: Report) -> Iterator[str]:
    plan, shares = report["gpu"], {share["name"]: share for share in report["gpu"]["shares"]}
    for gpu in report["machine"]["gpus"]:
        memory, read, upload = (
            describe_bytes(gpu[key]) for key in ("memory_bytes", "bytes_per_s", "upload_bytes_per_s")
        )
        feeding = "which is part of the RAM" if gpu["unified"] else f"uploaded to at {upload}/s"
        yield f"{gpu['name']} ({gpu['description']}): up to {memory}, read at {read}/s, {feeding}"
        unused = "not used: it has too little room, or is not predicted to be faster"
        yield f"  {describe_gpu_share(shares[gpu['name']]) if gpu['name'] in shares else unused}"
    if plan["cpu_share"]:
        yield f"The CPU computes {plan['cpu_share']:.0%} of the experts that the cache lacks. The others are uploaded."
    if plan["stream_tokens"]:
        yield f"From {plan['stream_tokens']:,} tokens on, a prompt's weights are streamed to the GPU."


def _pool(report: Report) -> Iterator[str]:
    if len(report["pool"]) == 1:
        return
    width = max(len(node["name"]) for node in report["pool"]) + 3
    yield f"{'Node':<{width}}{'Offers':>9}{'Takes':>11}   {'Link':<24}Does"
    for node in report["pool"]:
        shares = [share for share in report["shares"] if share["node"] == node["name"]]
        taken, work = sum(share["needed_bytes"] for share in shares), ", ".join(map(_work, shares)) or "nothing"
        if node["name"] == report["nodes"][0]:
            taken = sum(report[f"{part}_bytes"]["ram"] for part in ("trunk", "table", "context", "working", "expert"))
            work = "the rest" if report["shares"] else "everything"
            work += "" if node["has_model"] else ", from a copy of the model"
        sizes = f"{describe_bytes(max(0, node['memory_bytes'])):>9}{describe_bytes(taken) if taken else '-':>11}"
        yield f"{node['name']:<{width}}{sizes}   {_link(node['link']) if node['link'] else '-':<24}{work}"
    if seconds := report["sending_seconds"]:
        time = f"{seconds / 60:,.0f} minutes" if seconds > 100 else f"{math.ceil(seconds)} s"
        yield f"Sending the weights takes about {time}, before the first request."


def _work(share: Report) -> str:
    first, last = share["start"], share["stop"] - 1
    layers = f"layer {first}" if first == last else f"layers {first}-{last}"
    return f"the experts of {layers}" if share["experts_only"] else layers


def _link(link: Report) -> str:
    return f"{link['bytes_per_s'] * 8 / 1e6:,.0f} Mbit/s, {link['round_trip_s'] * 1000:.1f} ms"


def _speeds(report: Report) -> Iterator[str]:
    yield f"{'Predicted':<30}{'tok/s':>11}   Limited by"
    for forecast in (report["short"], report["full"]):
        for name, label in (("prompt", "Prompt of"), ("decode", "Decode after")):
            work, speed = f"{label} {forecast['used_tokens']:,} tokens", forecast[name]["tokens_per_s"]
            yield f"{work:<30}{speed:>11,.{0 if speed >= 20 else 1}f}   {LIMITS[forecast[name]['limited_by']]}"


def _remarks(report: Report) -> Iterator[str]:
    yield from report["remarks"]
    if len(report["pool"]) > 1 and not (report["elsewhere"] or report["shares"] or report["forced"]):
        yield "No peer is predicted to make it clearly faster, counting the time to send weights."
    if "ram" in (assumed := report["assumed"]):
        yield f"Assumed: {describe_bytes(assumed['ram'])} of RAM, mostly free, with this machine's CPU and disk."
    if "peers" in assumed:
        yield "Assumed peers have their RAM mostly free, and this machine's CPU and disk."
    if any(gpu["description"] == "assumed" for gpu in report["machine"]["gpus"]):
        yield "An assumed GPU has the speeds of a mid-range card. They were not measured."
