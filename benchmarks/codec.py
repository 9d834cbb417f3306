"""What `--kv-codec on` saves and costs on several texts, for a model without recurrent or sliding-window state.

    python -m benchmarks.codec GGUF TEXT...

Each page of a text but the first is scored twice: after the exact pages before it, and after those pages have been
packed and unpacked. That scores far more tokens in a given time than `edgeserve verify --lossy` does. Control tokens
that a text spells out count as such. All texts together must be 8 times smaller, for at most 1% of perplexity.
"""

import argparse
import math
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgeserve.engine.core import Core
from edgeserve.engine.llama import Run
from edgeserve.engine.logprobs import kl_divergence, surprise
from edgeserve.engine.records import EngineOptions
from edgeserve.kv.pages import PAGE_TOKENS, Page
from edgeserve.models.verify.statistics import mean_and_error

LEAST_RATIO, MOST_RISE = 8, 0.01
_EXACT, _LOSSY = range(2)


class Trial(NamedTuple):
    """Of one page, and the tokens after it."""

    state_bytes: int
    packed_bytes: int
    kl: list[float]
    added_surprises: list[float]


def _tokens_of(core: Core, path: Path) -> list[int]:
    control, leading = core.facts.control_tokens, core.facts.leading_token
    parts = re.split(f"({'|'.join(map(re.escape, control))})", path.read_text(encoding="utf-8-sig"))
    tokens = core.model.tokenise([control.get(part, part) for part in parts if part])
    return tokens if leading is None else [leading, *tokens]


def _trials(core: Core, tokens: Sequence[int]) -> list[Trial]:
    context, sequences, trials = core.context, core.context.sequences, []
    for slot in (_EXACT, _LOSSY):
        sequences.drop(slot)
    context.decode([Run(_EXACT, 0, tokens[:PAGE_TOKENS], 0)])
    for end in range(PAGE_TOKENS, len(tokens) - PAGE_TOKENS, PAGE_TOKENS):
        state = sequences.get_page(_EXACT, page := Page(end - PAGE_TOKENS, end, b""), bool)
        assert state is not None
        unpacked = core.coder.unpack(packed := core.coder.pack_page(state))
        assert unpacked is not None and sequences.put_page(_LOSSY, page, page.start, end, unpacked)
        following = tokens[end:][:PAGE_TOKENS]
        exact, lossy = (np.stack(context.decode([Run(slot, end, following, PAGE_TOKENS)])) for slot in (_EXACT, _LOSSY))
        sequences.take_back(_LOSSY, end, PAGE_TOKENS)
        scored = zip(exact, lossy, tokens[end + 1 :], strict=False)
        added = [surprise(found, token) - surprise(expected, token) for expected, found, token in scored]
        trials.append(Trial(len(state), len(packed), list(map(kl_divergence, exact, lossy)), added))
    return trials


def _report(name: str, trials: Sequence[Trial]) -> bool:
    sizes, packed, kl, added = zip(*trials, strict=True)
    ratio, (rise, error) = sum(sizes) / sum(packed), mean_and_error(np.concatenate(added))
    print(f"{name}: {ratio:.2f} times smaller, KL {np.mean(kl):.4f}, perplexity {math.expm1(rise):+.2%} ± {error:.2%}")
    return ratio >= LEAST_RATIO and math.expm1(rise) <= MOST_RISE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--pages", type=int, default=4, help="scored in each text")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    length, trials = (options.pages + 1) * PAGE_TOKENS, []
    engine = EngineOptions(options.model.resolve(), 2 * length, options.threads, parallel=2, kv_codec=True)
    with Core(engine, lambda _: None) as core, core.context.with_outputs(PAGE_TOKENS):
        for path in options.texts:
            if len(tokens := _tokens_of(core, path)) <= length:
                parser.error(f"{path} has only {len(tokens)} tokens: give more than {length}")
            _report(path.name, its := _trials(core, tokens[: length + 1]))
            trials += its
    sys.exit(not _report("All", trials))


if __name__ == "__main__":
    main()
