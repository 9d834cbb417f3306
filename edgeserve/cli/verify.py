"""The command `verify`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from edgeserve.cli.models import Model
from edgeserve.errors import UserError

if TYPE_CHECKING:
    from edgeserve.models.verify.lossy import LossyReport
    from edgeserve.models.verify.run import Report


def verify(
    model: Model,
    reference: Annotated[
        str | None, typer.Option(metavar="CHECKPOINT", help="The repository or folder that MODEL was made from.")
    ] = None,
    text: Annotated[Path | None, typer.Option(metavar="FILE", help="Your own text, in UTF-8.")] = None,
    tokens: Annotated[str, typer.Option(metavar="COUNT", help="How many tokens to compare.")] = "4k",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    lossy: Annotated[bool, typer.Option("--lossy", help="Measure what each lossy option costs instead.")] = False,
) -> None:
    """Compare a model's predictions with those of its original checkpoint, or measure the lossy options."""
    from edgeserve.models.verify import run
    from edgeserve.settings import load_settings
    from edgeserve.spellings import token_count

    try:
        count = token_count(tokens)
    except ValueError as error:
        raise UserError(f"{tokens!r} is not valid for --tokens: {error}.") from None
    if lossy:
        from edgeserve.models.verify.lossy import verify_lossy

        if reference:
            raise UserError("--lossy compares the model with itself: leave out --reference.")
        costs = verify_lossy(model, text, count, load_settings())
        print(json.dumps(asdict(costs), indent=2) if as_json else _describe_costs(costs))
        return
    report = run.verify(model, reference, text, count, load_settings())
    print(json.dumps({**asdict(report), "passed": not report.failure}, indent=2) if as_json else _describe(report))
    if report.failure:
        raise UserError(report.failure)


def _describe_costs(report: "LossyReport") -> str:
    depths = "".join(f"{depth:>5}" for depth in report.options["exact"].facts_found)
    lines = [
        f"{report.tokens} tokens, each after a text from the prompt cache. "
        f"{report.facts_at_each_depth} facts were planted at each depth.",
        "",
        f"{'':16}{'SMALLER':>8}{'MEAN KL':>9}{'PERPLEXITY':>12}{'':19}FOUND AT{depths}",
    ]
    for name, cost in report.options.items():
        rise = "" if name == "exact" else f"{cost.perplexity_rise:+.2%} +/- {cost.perplexity_rise_standard_error:.2%}"
        found = "".join(f"{count:5}" for count in cost.facts_found.values())
        lines.append(f"{name:16}{cost.times_smaller:7.1f}x{cost.mean_kl:9.4f}{cost.perplexity:12.3f} {rise:26}{found}")
    return "\n".join(lines)


def _describe(report: "Report") -> str:
    from edgeserve.models.verify.statistics import BOUND

    verdicts = {
        "within": f"within {BOUND}",
        "unclear": f"above {BOUND}, but within the noise: raise --tokens",
        "worse": f"clearly above {BOUND}",
    }
    lines = [
        f"{report.tokens} tokens, against torch and transformers in float32.",
        "",
        f"{'':20}{'MEAN KL':>8}{'TOP-1':>8}  KL RATIO",
    ]
    for name, mode in report.modes.items():
        ratio = f"  {mode.kl_ratio:.3f} +/- {mode.kl_ratio_standard_error:.3f}, {verdicts[mode.verdict]}"
        for engine, summary, ending in (("llama.cpp", mode.llama_cpp, ""), ("edgeserve", mode.edgeserve, ratio)):
            lines.append(f"{name:8}{engine:12}{summary.mean_kl:8.5f}{summary.top1_agreement:8.1%}{ending}")
    lines += ["", f"Tokenised as by transformers: {report.texts_tokenised_alike} of {report.texts} texts."]
    if not report.experts_on_own_kernels:
        lines.append("edgeserve left this model's experts, if it has any, to llama.cpp's kernels.")
    return "\n".join(lines)
