"""Measures what each lossy option costs, against the same file without it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from edgeserve import progress
from edgeserve.engine import isolated
from edgeserve.engine.records import EngineOptions, MemoryLimit
from edgeserve.errors import UserError
from edgeserve.models import library, store
from edgeserve.models.convert.scratch import scratch_folder
from edgeserve.models.verify.haystacks import LEAST_CONTEXT_TOKENS, Wanted
from edgeserve.models.verify.lossy_records import Reading, Setup
from edgeserve.models.verify.needles import DEPTHS
from edgeserve.models.verify.run import check_count, read_text
from edgeserve.models.verify.statistics import mean_and_error
from edgeserve.placement.costs.footprint import KV_VALUE_BYTES
from edgeserve.placement.shape.reading import read_shape
from edgeserve.settings import Settings


class Option(NamedTuple):
    # As for `up`.
    flag: str
    turn_on: Callable[[EngineOptions], EngineOptions] = lambda exact: exact
    slides: bool = False


# By their names for --only.
OPTIONS = {
    "q8_0": Option("--kv-type q8_0", lambda exact: replace(exact, kv_type="q8_0")),
    "codec": Option("--kv-codec on", lambda exact: replace(exact, kv_codec=True)),
    "sparse": Option("--attention sparse", lambda exact: replace(exact, sparse=True)),
    "sliding": Option("--attention sliding", slides=True),
}
_USUAL_CONTEXT_TOKENS = 8192
# The codec is calibrated in the same engine.
_LEAST_ENGINE_TOKENS = 2048


@dataclass(frozen=True)
class Cost:
    times_smaller: float
    mean_kl: float
    perplexity: float
    # As shares of the exact perplexity.
    perplexity_rise: float
    perplexity_rise_standard_error: float
    facts_found: dict[str, int]
    # Those that are found without the option, and not with it.
    facts_lost: int


@dataclass(frozen=True)
class LossyReport:
    model: str
    texts: int
    context_tokens: int
    tokens: int
    facts_at_each_depth: int
    window: int
    # "exact" comes first. None for an option that this model cannot have.
    options: dict[str, Cost | None]


@store.explained()
def verify_lossy(
    spec: str, text_file: Path | None, tokens: int, context: int | None, only: Sequence[str], settings: Settings
) -> LossyReport:
    check_count(tokens)
    if unknown := [name for name in only if name not in OPTIONS]:
        raise UserError(f"{unknown[0]!r} is not valid for --only: give some of {', '.join(OPTIONS)}.")
    if context is not None and context < LEAST_CONTEXT_TOKENS:
        raise UserError(f"--context is {context}: give {LEAST_CONTEXT_TOKENS} or more.")
    text = read_text(text_file, 4 * tokens + (context or _USUAL_CONTEXT_TOKENS)) if text_file else None
    model = library.obtain(spec)
    shape = read_shape(model.path)
    if (trained := shape.trained_context) < _LEAST_ENGINE_TOKENS:
        raise UserError(f"This model's context is under the {_LEAST_ENGINE_TOKENS} tokens that --lossy needs.")
    if context and context > trained:
        raise UserError(f"This model was trained for {trained} tokens of context: set --context to that or less.")
    with progress.step("Tokenising"):
        wanted = Wanted(context or _USUAL_CONTEXT_TOKENS, tokens, trained)
        haystacks = isolated.call(_in_child, "choose_haystacks", model.path, text, wanted)

    context, cells = haystacks[0].scored.start, max(_LEAST_ENGINE_TOKENS, *(len(one.tokens) for one in haystacks))
    window = settings.window if settings.window < context else context // 2
    memory = MemoryLimit(settings.memory or psutil.virtual_memory().available * 3 // 4)
    exact = EngineOptions(model.path, cells, settings.threads, parallel=1, memory=memory)
    readings, costs = {}, {}
    with scratch_folder("verification", 4 * tokens * shape.vocabulary) as scratch:
        for flag, turn_on, slides in (Option("exact"), *map(OPTIONS.__getitem__, dict.fromkeys(only or OPTIONS))):
            setup = Setup(turn_on(exact), window if slides else None)
            with progress.step(f"Reading: {flag}", may_compile=True):
                reading = readings[flag] = isolated.call(_in_child, "read", setup, haystacks, scratch / "logits")
            costs[flag] = reading and _cost(reading, readings["exact"], setup.engine)
    scored, facts = len(readings["exact"].surprises), len(readings["exact"].found)
    return LossyReport(model.spec, len(haystacks), context, scored, facts // len(DEPTHS), window, costs)


def _in_child(function: str, *arguments: Any) -> Any:
    """Only a child may import llama.cpp."""
    from edgeserve.models.verify import recall

    return getattr(recall, function)(*arguments)


def _cost(reading: Reading, exact: Reading, engine: EngineOptions) -> Cost:
    rise, error = mean_and_error(reading.surprises - exact.surprises)
    return Cost(
        times_smaller=KV_VALUE_BYTES["f16"] / KV_VALUE_BYTES[engine.kv_type] * reading.times_smaller,
        mean_kl=float(reading.kl.mean()),
        perplexity=math.exp(reading.surprises.mean()),
        perplexity_rise=math.expm1(rise),
        perplexity_rise_standard_error=error * math.exp(rise),
        facts_found={f"{depth:.0%}": reading.found.count((depth, True)) for depth in DEPTHS},
        facts_lost=sum(was and not now for (_, was), (_, now) in zip(exact.found, reading.found, strict=True)),
    )
