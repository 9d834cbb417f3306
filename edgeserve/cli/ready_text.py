"""What `up` prints once it is ready: the URL, the plan in three lines, and a request to paste."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

from edgeserve.cli.plan.text import LIMITS
from edgeserve.cli.terminal import printable
from edgeserve.daemon.access.claim import Running
from edgeserve.home import home
from edgeserve.models.library import LocalModel
from edgeserve.placement.records import Plan
from edgeserve.sizes import describe_bytes

QUESTION = "What is the capital of France?"


def describe_ready(running: Running, model: LocalModel | None, plan: Plan | None) -> str:
    if not model:
        return f"Listening without a model at {running.public_url}/v1\n"
    request = powershell_request if sys.platform == "win32" else shell_request
    path, body = _example(model)
    # The local URL needs no certificate, and is an address even where the public one is 0.0.0.0.
    command = request(running.url + path, body, home() / running.key_file if running.key_file else None)
    lines = [f"Serving {model.name} at {running.public_url}/v1", *(_plan_lines(plan) if plan else ())]
    text = printable("\n".join([*lines, "Try it on this machine:", f"  {command}", ""]))
    # A name that stdout cannot spell must not end the server.
    return text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding)


def _plan_lines(plan: Plan) -> list[str]:
    experts, short = plan.short.expert_bytes, plan.short
    tiers = {"on GPU": experts.gpu, "in RAM": experts.ram, "on SSD": experts.ssd}
    for share in plan.shares:
        tiers[f"on {share.node}"] = tiers.get(f"on {share.node}", 0) + share.expert_bytes
    places = ", ".join(f"{describe_bytes(size)} {place}" for place, size in tiers.items() if size)
    decode, prompt = (f"{s:,.{0 if s >= 20 else 1}f}" for s in (short.decode.tokens_per_s, short.prompt.tokens_per_s))
    return [
        f"  Context  {plan.context_tokens:,} tokens" + (f", with the engine on {plan.host}" if plan.elsewhere else ""),
        f"  Experts  {places or 'none: this is a dense model'}",
        f"  Speed    about {decode} tok/s, limited by {LIMITS[short.decode.limited_by]}; prompts {prompt} tok/s",
    ]


def _example(model: LocalModel) -> tuple[str, str]:
    """The body has no quote or doubled backslash that one shell would read otherwise than the next."""
    chat = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 500}
    body = json.dumps({"model": model.name} | ({"input": "Hello"} if model.embeds else chat))
    return "/v1/embeddings" if model.embeds else "/v1/chat/completions", (
        body.replace("\\\\", "\\u005c").replace("'", "\\u0027")
    )


def shell_request(url: str, body: str, key_file: Path | None) -> str:
    """The key comes through a pipe, which keeps it out of logs, the shell's history and the list of processes."""
    words = ["curl", "-sS", url, "-H", "Content-Type: application/json", "-d", body]
    if any(name.lower() in ("http_proxy", "all_proxy") for name in os.environ):
        words += ["--noproxy", "*"]
    if key_file:
        return f"sed 's/^/x-api-key: /' {shlex.quote(str(key_file))} | {shlex.join([*words, '-H', '@-'])}"
    return shlex.join(words)


def powershell_request(url: str, body: str, key_file: Path | None) -> str:
    key = ""
    if key_file:
        # PowerShell takes curled quotes for plain ones.
        path = re.sub("['‘’]", r"\g<0>\g<0>", str(key_file))
        key = f" -Headers @{{'x-api-key' = (Get-Content -LiteralPath '{path}')}}"
    return f"irm '{url}' -Method Post -ContentType application/json{key} -Body '{body}' | ConvertTo-Json -Depth 9"
