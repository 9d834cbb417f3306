"""Measures what each lossy option costs, against the same file without it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from edgeserve import progress
from edgeserve.engine import isolated
from edgeserve.engine.records import EngineOptions, MemoryLimit
from edgeserve.errors import UserError
from edgeserve.models import library, store
from edgeserve.models.convert.scratch import scratch_folder
from edgeserve.models.verify import needles
from edgeserve.models.verify.lossy_records import Reading, Work
from edgeserve.models.verify.run import check_count, read_text
from edgeserve.models.verify.statistics import mean_and_error
from edgeserve.placement.costs.footprint import KV_VALUE_BYTES
from edgeserve.placement.shape.reading import read_shape
from edgeserve.settings import Settings

# By the flag of `up` that turns each on.
OPTIONS: dict[str, Callable[[EngineOptions], EngineOptions]] = {
    "--kv-type q8_0": lambda exact: replace(exact, kv_type="q8_0"),
    "--kv-codec on": lambda exact: replace(exact, kv_codec=True),
}
_CONTEXT_TOKENS, _LEAST_CONTEXT_TOKENS, _TOKENS_PER_HAYSTACK = 4096, 2048, 2048
_MOST_HAYSTACKS = 4


@dataclass(frozen=True)
class Cost:
    times_smaller: float
    mean_kl: float
    perplexity: float
    # As shares of the exact perplexity.
    perplexity_rise: float
    perplexity_rise_standard_error: float
    facts_found: dict[str, int]


@dataclass(frozen=True)
class LossyReport:
    model: str
    tokens: int
    facts_at_each_depth: int
    # "exact" comes first.
    options: dict[str, Cost]


@store.explained()
def verify_lossy(spec: str, text_file: Path | None, tokens: int, settings: Settings) -> LossyReport:
    check_count(tokens)
    haystacks = min(-(-tokens // _TOKENS_PER_HAYSTACK), _MOST_HAYSTACKS)
    work = Work(read_text(text_file, 4 * tokens + _LEAST_CONTEXT_TOKENS) if text_file else None, tokens, haystacks)
    model = library.obtain(spec)
    shape = read_shape(model.path)
    if shape.trained_context < _LEAST_CONTEXT_TOKENS:
        raise UserError(f"This model's context is under the {_LEAST_CONTEXT_TOKENS} tokens that --lossy needs.")
    context = min(_CONTEXT_TOKENS, shape.trained_context)
    memory = MemoryLimit(settings.memory or psutil.virtual_memory().available * 3 // 4)
    exact = EngineOptions(model.path, context, settings.threads, parallel=1, memory=memory)
    costs = {}
    with scratch_folder("verification", 4 * tokens * shape.vocabulary) as scratch:
        for name, options in {"exact": exact, **{flag: turn_on(exact) for flag, turn_on in OPTIONS.items()}}.items():
            with progress.step(f"Reading: {name}", may_compile=True):
                reading = isolated.call(_read, options, work, scratch / "logits", options is exact)
            if options is exact:
                reference = reading
            costs[name] = _cost(reading, reference, KV_VALUE_BYTES["f16"] / KV_VALUE_BYTES[options.kv_type])
    facts = haystacks * needles.FACTS_PER_TEXT // len(needles.DEPTHS)
    return LossyReport(model.spec, len(reference.surprises), facts, costs)


def _read(options: EngineOptions, work: Work, reference: Path, is_reference: bool) -> Reading:
    """Only a child may import llama.cpp."""
    from edgeserve.models.verify import recall

    return recall.read(options, work, reference, is_reference)


def _cost(reading: Reading, exact: Reading, type_ratio: float) -> Cost:
    rise, error = mean_and_error(reading.surprises - exact.surprises)
    return Cost(
        times_smaller=type_ratio * reading.packing_ratio,
        mean_kl=float(reading.kl.sum() / len(reading.surprises)),
        perplexity=math.exp(reading.surprises.mean()),
        perplexity_rise=math.expm1(rise),
        perplexity_rise_standard_error=error * math.exp(rise),
        facts_found={f"{depth:.0%}": count for depth, count in reading.found.items()},
    )
