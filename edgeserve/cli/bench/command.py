"""`bench`: prompt and decode speed over HTTP."""

import json
from typing import Annotated, Any

import typer

from edgeserve.cli.terminal import printable
from edgeserve.errors import UserError

MAX_PROMPT_TOKENS = 2**20


def bench(
    url: Annotated[str | None, typer.Option(metavar="URL", help="Default: the running edgeserve.")] = None,
    against: Annotated[
        str | None, typer.Option(metavar="URL", help="Interleave runs with this OpenAI-compatible server.")
    ] = None,
    prompt: Annotated[
        list[str] | None,
        typer.Option(metavar="TOKENS", help="Prompt size, such as 8k; 0 is the shortest. Repeatable. Default: 512."),
    ] = None,
    tokens: Annotated[int, typer.Option(min=2, metavar="N", help="Tokens to generate after each prompt.")] = 128,
    runs: Annotated[int, typer.Option(min=1, metavar="N", help="Runs for each size and server.")] = 5,
    clients: Annotated[int, typer.Option(min=1, max=256, metavar="N", help="Requests sent at once.")] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print every run as JSON.")] = False,
) -> None:
    """Measure a server's prompt and decode speed."""
    from edgeserve.cli.bench.measure import Plan, measure
    from edgeserve.daemon.access.client import daemon_url
    from edgeserve.spellings import token_count

    try:
        sizes = [token_count(size) for size in prompt or ["512"]]
        if max(sizes) > MAX_PROMPT_TOKENS:
            raise ValueError(f"give at most {MAX_PROMPT_TOKENS} tokens")
    except ValueError as error:
        raise UserError(f"--prompt is not valid: {error}.") from None
    urls = [url or daemon_url(), *([against] if against else [])]
    report = measure(urls, Plan(sizes, tokens, runs, clients))
    print(json.dumps(report) if as_json else printable(describe_report(report)))


def describe_report(report: dict[str, Any]) -> str:
    plan, urls = report["plan"], [server["url"] for server in report["servers"]]
    rows = [["tok/s", *urls, *(["ratio"] if len(urls) == 2 else [])]]
    for result in report["results"]:
        size = result["runs"][0][0]["prompt_tokens"]
        for label, speed in (
            (f"prompt of {size}", result["prompt_speed"]),
            (f"decode after {size}", result["decode_speed"]),
        ):
            ratio = ["{median:.2f}x ({min:.2f}-{max:.2f})".format(**speed["ratio"])] if speed["ratio"] else []
            rows.append([label, *("{median:.1f} ({min:.1f}-{max:.1f})".format(**s) for s in speed["servers"]), *ratio])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    note = f"Median (range). Runs: {plan['runs']}, clients: {plan['clients']}, tokens: {plan['generated_tokens']}."
    return "\n".join([*table, note])
