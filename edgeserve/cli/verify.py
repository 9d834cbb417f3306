"""The command `verify`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from edgeserve.cli.models import Model
from edgeserve.cli.options import text_option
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
    tokens: Annotated[
        str | None, text_option("COUNT", "How many tokens to compare. Default: 4k, or with --lossy 1k.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    lossy: Annotated[bool, typer.Option("--lossy", help="Measure what each lossy option costs instead.")] = False,
    context: Annotated[
        str | None, text_option("TOKENS", "With --lossy: the length of the text before those. Default: 8k.")
    ] = None,
    only: Annotated[str | None, text_option("LIST", "With --lossy: which options, such as codec,sliding.")] = None,
    window: Annotated[str | None, text_option("TOKENS", "With --lossy: as for `up`.")] = None,
) -> None:
    """Compare a model's predictions with those of its original checkpoint, or measure the lossy options."""
    from edgeserve.models.verify import run
    from edgeserve.settings import load_settings

    count = _count("--tokens", tokens or ("1k" if lossy else "4k"))
    if lossy:
        from edgeserve.models.verify.lossy import verify_lossy

        if reference:
            raise UserError("--lossy compares the model with itself: leave out --reference.")
        length, names = _count("--context", context) if context else None, (only or "").lower().replace(",", " ")
        costs = verify_lossy(model, text, count, length, names.split(), load_settings(window=window))
        print(json.dumps(asdict(costs), indent=2) if as_json else _describe_costs(costs))
        return
    if context or only or window:
        raise UserError("--context, --only and --window are for the lossy options: add --lossy.")
    report = run.verify(model, reference, text, count, load_settings())
    print(json.dumps({**asdict(report), "passed": not report.failure}, indent=2) if as_json else _describe(report))
    if report.failure:
        raise UserError(report.failure)


def _count(flag: str, text: str) -> int:
    from edgeserve.spellings import token_count

    try:
        return token_count(text)
    except ValueError as error:
        raise UserError(f"{text!r} is not valid for {flag}: {error}.") from None


def _describe_costs(report: "LossyReport") -> str:
    from edgeserve.models.verify.needles import DEPTHS

    texts = "a text" if report.texts == 1 else f"{report.texts} texts"
    depths = "".join(f"{depth:5.0%}" for depth in DEPTHS)
    lines = [
        f"{report.tokens:,} tokens after {texts} of {report.context_tokens:,}. "
        f"Facts planted at each depth: {report.facts_at_each_depth}. Sliding keeps {report.window:,} tokens.",
        "",
        f"{'':20}{'SMALLER':>8}{'MEAN KL':>9}{'PERPLEXITY':>12}{'':19}FOUND AT{depths}  LOST",
    ]
    for name, cost in report.options.items():
        if not cost:
            lines.append(f"{name:20} This model cannot have it.")
            continue
        rise = "" if name == "exact" else f"{cost.perplexity_rise:+.2%} +/- {cost.perplexity_rise_standard_error:.2%}"
        figures = f"{cost.times_smaller:7.1f}x{cost.mean_kl:9.4f}{cost.perplexity:12.3f} {rise:26}"
        found = "".join(f"{count:5}" for count in cost.facts_found.values())
        lines.append(f"{name:20}{figures}{found}{cost.facts_lost:6}")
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
