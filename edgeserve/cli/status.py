"""`status` and `memory`."""

import json
import time
from typing import Annotated, Any

import typer

from edgeserve.cli.options import text_option
from edgeserve.cli.terminal import printable
from edgeserve.errors import UserError

AsJson = Annotated[bool, typer.Option("--json", help="Print all of it as JSON.")]


def status(as_json: AsJson = False) -> None:
    """Show what the server is doing."""
    report = _ask_status()
    print(json.dumps(report) if as_json else printable(describe_status(report)))


def memory(
    size: Annotated[
        str | None, typer.Argument(metavar="[SIZE|auto]", help="A new bound, such as 8GB. auto lifts it.")
    ] = None,
    gpu: Annotated[str | None, text_option("SIZE|auto", "A new bound on each GPU's memory. 0 frees the GPUs.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show or change the bounds on the running server's memory."""
    from edgeserve.daemon.access.client import post_as_owner
    from edgeserve.sizes import gpu_bound, memory_bound

    bounds: dict[str, int | None] = {}
    for route, text, read in (("memory", size, memory_bound), ("gpu-memory", gpu, gpu_bound)):
        try:
            bounds |= {} if text is None else {route: read(text)}
        except ValueError as error:
            raise UserError(f"{text!r} is not valid as a bound: {error}.") from None
    reports = [post_as_owner(f"/edgeserve/{route}", {"bound_bytes": bound}) for route, bound in bounds.items()]
    report = reports[-1] if reports else _ask_status()["memory"]
    print(json.dumps(report) if as_json else printable("\n".join(_memory_lines(report))))


def _ask_status() -> dict[str, Any]:
    from edgeserve.daemon.access.client import get_json, running_daemon

    daemon = running_daemon()
    access = {"url": daemon.public_url, "local_url": daemon.url, "needs_key": bool(daemon.key_file)}
    return access | get_json(f"{daemon.url}/edgeserve/status", daemon.api_key())


def describe_status(report: dict[str, Any]) -> str:
    rows = {
        "State": f"{report['state']} (pid {report['pid']})",
        "URL": f"{report['url']}/v1" + (", with the key that `edgeserve key` shows" if report["needs_key"] else ""),
        "Memory": f"\n{'':<10}".join(_memory_lines(report["memory"])),
    }
    if lossy := report["lossy"]:
        options = (f"--{name.replace('_', '-')} {value}" for name, value in lossy.items())
        rows["Lossy"] = f"{' '.join(options)}: answers may differ from the model's exact ones"
    if report["state"] == "ready" and not (report["models"] or report["embedding_models"]):
        rows["Model"] = f"none loaded: a request loads {report['default_model'] or 'the one that it names'}"
    if waiting := report["waiting_for_models"]:
        rows["Queue"] = f"{waiting} waiting for room for a model"
    if peers := report["pool"] and report["pool"]["peers"]:
        rows["Peers"] = f"\n{'':<10}".join(map(_describe_peer, peers))
    blocks = [rows, *map(_model_rows, report["models"]), *map(_embedding_rows, report["embedding_models"])]
    return "\n\n".join("\n".join(f"{name:<9} {value}" for name, value in block.items()) for block in blocks)


def _memory_lines(memory: dict[str, Any]) -> list[str]:
    from edgeserve.sizes import describe_bytes

    def line(used: str, budget_bytes: int, bound_bytes: int | None) -> str:
        bound = "auto" if bound_bytes is None else describe_bytes(bound_bytes)
        return f"{used}, of a budget of {describe_bytes(budget_bytes)} (bound: {bound})"

    lines = [
        line(f"{describe_bytes(memory['resident_bytes'])} resident", memory["budget_bytes"], memory["bound_bytes"])
    ]
    for gpu in memory["gpus"]:
        used = f"{describe_bytes(gpu['held_bytes'])} on {gpu['name']} ({gpu['description']})"
        lines.append(line(used, gpu["budget_bytes"], memory["gpu_bound_bytes"]))
    return lines


def _describe_gpu(gpu: dict[str, Any]) -> str:
    from edgeserve.cli.plan.text import describe_gpu_share

    counts = f"; {gpu['hits']:,} hits, {gpu['uploads']:,} uploads, {gpu['cpu_misses']:,} misses on the CPU"
    return f"{gpu['name']}: {describe_gpu_share(gpu)}{counts if gpu['uploads'] else ''}"


def _describe_peer(peer: dict[str, Any]) -> str:
    from edgeserve.sizes import describe_bytes

    if not peer["alive"]:
        state = "away"
    elif not peer["same_engine"]:
        state = "has another engine version, so shares no compute"
    elif peer["left_out"]:
        state = f"left out for a while. {peer['left_out']}"
    elif peer["memory_bytes"] is None or not peer["link"]:
        state = "being measured"
    else:
        state = f"has {describe_bytes(peer['memory_bytes'])} for models"
    lent = f"; this node lends it {describe_bytes(peer['lent_bytes'])}" if peer["lent_bytes"] else ""
    return f"{peer['name']}: {state}{lent}"


def _plan_rows(report: dict[str, Any]) -> dict[str, str]:
    plan, rows = report["plan"], {}
    host, *workers = plan["nodes"]
    if workers or plan["elsewhere"] or report["replans"]:
        parts = [
            f"{'experts of ' * share['experts_only']}layers {share['start']}-{share['stop'] - 1} on {share['node']}"
            for share in plan["shares"]
        ]
        parts = [f"a worker on {name}" for name in workers] if plan["elsewhere"] else parts
        rows["Nodes"] = ", ".join([f"the engine on {host}", *parts])
        rows["Nodes"] += "" if report["engine"]["is_running"] else " (not running yet)"
    if report["replans"]:
        last = report["replans"][-1]
        rows["Replan"] = f"at {time.strftime('%X', time.localtime(last['at']))}. {last['reason']}"
    return rows | ({"Note": " ".join(notes)} if (notes := plan["remarks"] + report["unmet"]) else {})


def _embedding_rows(report: dict[str, Any]) -> dict[str, str]:
    from edgeserve.sizes import describe_bytes

    return {
        "Embedding": f"{report['name']}, {report['path']}",
        "Inputs": f"up to {report['context_tokens']:,} tokens",
        "Engine": f"restarts {report['restarts']}, {describe_bytes(report['resident_bytes'])} resident",
    }


def _model_rows(report: dict[str, Any]) -> dict[str, str]:
    from edgeserve.sizes import describe_bytes

    model, engine, store = report["model"], report["engine"], report["store"]
    rows = {
        "Model": f"{model['name']} ({model['architecture']}), {model['path']}",
        "Context": f"{report['context_tokens']:,} tokens, {engine['kv_type']} KV cache",
        "Engine": f"threads {engine['threads']}, restarts {engine['restarts']}, "
        f"{describe_bytes(engine['resident_bytes'])} resident",
        "Requests": f"{engine['running']} running, {engine['waiting']} waiting",
        **_plan_rows(report),
    }
    if engine["kv_codec"]:
        rows["Codec"] = "on: cached prompts are lossy"
    if engine["sparse_layers"]:
        spilled = describe_bytes(report["pages"]["spilled_bytes"])
        rows["Sparse"] = f"layers {engine['sparse_layers']}, with {spilled} of their KV on SSD only"
    if not engine["is_running"]:
        return rows
    if report["gpus"]:
        rows["GPU"] = f"\n{'':<10}".join(map(_describe_gpu, report["gpus"]))
    if not report["gpus"] or report["experts"]["layers_on_own_kernels"]:
        rows["Experts"] = _describe_experts(report["experts"])
    if store["ram_bytes"] or store["ssd_bytes"]:
        uses = store["hits"] + store["misses"]
        places = f"{describe_bytes(store['ram_bytes'])} in RAM, {describe_bytes(store['ssd_bytes'])} on SSD"
        rows["Store"] = places + (f"; hit rate {store['hits'] / uses:.1%}" if uses else "")
    for name, speed in report["speed"].items():
        measured = "not measured yet" if speed["measured"] is None else f"{speed['measured']:.1f} measured"
        if speed.get("without_drafts", speed["measured"]) != speed["measured"]:
            plain = speed["without_drafts"]
            measured += " with drafts" + (f" and {plain:.1f} without" if plain else "")
        rows[name.title()] = f"{speed['predicted']:.1f} tok/s predicted, {measured}"
    rows["Drafts"] = _describe_drafts(report["drafts"])
    pages = report["pages"]
    rows["Cache"] = (
        f"{pages['engine_tokens']:,} tokens in the engine, {describe_bytes(pages['ram_bytes'])} in RAM, "
        f"{describe_bytes(pages['ssd_bytes'])} on SSD"
    ) + (f"; {pages['cached_tokens'] / pages['prompt_tokens']:.0%} were cached" if pages["prompt_tokens"] else "")
    return rows


def _describe_drafts(drafts: dict[str, Any]) -> str:
    if not drafts["sources"]:
        return "off"
    tokens = f"{drafts['accepted']:,} of {drafts['drafted']:,} tokens accepted"
    return f"{tokens}; up to {drafts['longest']} at a time, by {' and '.join(drafts['sources'])}"


def _describe_experts(experts: dict[str, Any]) -> str:
    layers, own = len(experts["use_by_layer"]), experts["layers_on_own_kernels"]
    if not experts["instruction_set"]:
        return "edgeserve's kernels are off: llama.cpp's compute everything"
    if not layers:
        return "none: this is a dense model"
    by = f"edgeserve's kernels ({experts['instruction_set']}) in {own} of" if own else "llama.cpp's kernels in"
    return f"computed by {by} {layers} layers: {experts['uses']:,} uses"
