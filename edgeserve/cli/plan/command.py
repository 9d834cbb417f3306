"""The command `plan`."""

import json
from typing import Annotated

import typer

from edgeserve.cli.options import text_option
from edgeserve.cli.terminal import printable


def plan(
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="A catalog name, org/repo[:quant], a GGUF file or a folder.")
    ] = None,
    memory: Annotated[str | None, text_option("SIZE", "As for `up`. Default: what is available now.")] = None,
    gpu_memory: Annotated[str | None, text_option("SIZE", "As for `up`.")] = None,
    gpus: Annotated[str | None, text_option("LIST|none", "As for `up`.")] = None,
    context: Annotated[str | None, text_option("TOKENS", "As for `up`. Default: as much as fits, up to 64k.")] = None,
    kv_type: Annotated[str | None, text_option("f16|q8_0", "As for `up`.")] = None,
    threads: Annotated[str | None, text_option("N", "As for `up`.")] = None,
    parallel: Annotated[str | None, text_option("N", "As for `up`.")] = None,
    speculate: Annotated[str | None, text_option("auto|off", "As for `up`.")] = None,
    draft_model: Annotated[str | None, text_option("FILE", "As for `up`.")] = None,
    attention: Annotated[str | None, text_option("exact|sparse|sliding", "As for `up`.")] = None,
    split: Annotated[list[str] | None, text_option("PARTS", "As for `up`.")] = None,
    assume: Annotated[
        list[str] | None,
        text_option("WHAT", "Plan for hardware that is not there: gpu=8GB, ram=32GB, unified=16GB, peer=64GB@1Gbit."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show where a model would go and how fast it would run, without downloading it.

    While the server runs, its peers count too. Like `up`, it also reads EDGESERVE_<OPTION> and config.toml.
    """
    from edgeserve.cli.plan.report import plan_report
    from edgeserve.cli.plan.text import describe_plan
    from edgeserve.placement.assume import parse_assumptions
    from edgeserve.settings import load_settings

    settings = load_settings(
        model=model,
        memory=memory,
        gpu_memory=gpu_memory,
        gpus=gpus,
        context=context,
        kv_type=kv_type,
        threads=threads,
        parallel=parallel,
        speculate=speculate,
        draft_model=draft_model,
        attention=attention,
        split=split or None,
    )
    report = plan_report(settings, parse_assumptions(assume or []))
    print(json.dumps(report, indent=2) if as_json else printable(describe_plan(report)))
