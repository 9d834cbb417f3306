"""Replays Granite's real routing against eviction policies: python -m benchmarks.eviction"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgeserve.engine.llama import Context, Model, Run
from edgeserve.engine.records import EngineOptions, Sampling
from edgeserve.engine.sampling import Sampler
from edgeserve.models.library import obtain
from experts.store.heat import Heat

QUESTIONS = (
    "Write a Python class for a bank account, with tests.",
    "Tell a story about a beekeeper in winter.",
    "Erkläre, wie Ebbe und Flut entstehen.",
    "A train covers 210 km in 84 minutes. How fast is it? Show each step.",
    "List five rivers as a JSON array, each with its length and countries.",
    "Why did the Western Roman Empire fall?",
)
ANSWER_TOKENS = 250
SHARES = (0.1, 0.25, 0.5, 0.75)
Scores = Iterator[NDArray[np.floating]]


class Visit(NamedTuple):
    """One layer in one batch."""

    layer: slice
    counts: NDArray[np.int64]
    tokens: int

    @property
    def keys(self) -> NDArray[np.intp]:
        return np.flatnonzero(self.counts) + self.layer.start


def record() -> list[Visit]:
    path, visits = obtain("granite-1b").path, []
    with Model(path) as model, Context(model, EngineOptions(path)) as context:
        assert context.kernels
        supply, marks, endings = context.kernels.supply, model.facts(0, 0).control_tokens, model.ending_tokens()
        start, end = marks["<|start_of_role|>"], marks["<|end_of_role|>"]
        for seed, question in enumerate(QUESTIONS):
            tokens = model.tokenise(
                [start, "user", end, question, marks["<|end_of_text|>"], "\n", start, "assistant", end]
            )
            sampler, position = Sampler(Sampling(0.7, seed=seed), model.vocabulary_size, [], tokens, []), 0
            while position < ANSWER_TOKENS and tokens[-1] not in endings:
                before = supply.use.copy()
                [logits] = context.decode([Run(0, position, tokens, 1)])
                counts = supply.use - before
                visits += [Visit(layer.keys, counts[layer.keys], len(tokens)) for layer in supply.layers.values()]
                position, tokens = position + len(tokens), [sampler.sample(logits)]
            context.sequences.drop(0)
    return visits


# Each policy gives every expert's score at each visit. The lowest is evicted.
def least_recently_used(visits: list[Visit], experts: int) -> Scores:
    last_use = np.zeros(experts)
    for time, visit in enumerate(visits):
        last_use[visit.keys] = time
        yield last_use


def least_frequently_used(visits: list[Visit], experts: int) -> Scores:
    uses = np.zeros(experts)
    for visit in visits:
        uses[visit.keys] += 1
        yield uses


def ours(visits: list[Visit], experts: int) -> Scores:
    heat = Heat(experts)
    for visit in visits:
        heat.note(*visit)
        yield heat.scores


def optimum(visits: list[Visit], experts: int) -> Scores:
    """Belady's rule, which knows the future: evict what is needed latest."""
    next_use, after = np.full(experts, float(len(visits))), []
    for time, visit in reversed(list(enumerate(visits))):
        after.append(next_use[visit.keys])
        next_use[visit.keys] = time
    for visit in visits:
        next_use[visit.keys] = after.pop()
        yield -next_use


def miss_rate(visits: list[Visit], policy: Scores, experts: int, slots: int) -> float:
    """Of generated tokens, once the cache is full."""
    present, misses, uses = np.zeros(experts, bool), 0, 0
    for visit, scores in zip(visits, policy, strict=True):
        keys = visit.keys
        if visit.tokens == 1 and present.sum() == slots:
            misses, uses = misses + int((~present[keys]).sum()), uses + len(keys)
        present[keys] = False
        others = np.flatnonzero(present)
        if (excess := len(others) + len(keys) - slots) > 0:
            present[others[np.argpartition(scores[others], excess - 1)[:excess]]] = False
        present[keys] = True
    return misses / uses


def main() -> None:
    visits = record()
    experts = visits[-1].layer.stop
    print(f"{sum(visit.tokens == 1 and not visit.layer.start for visit in visits)} tokens; share cached: {SHARES}")
    for policy in (least_recently_used, least_frequently_used, ours, optimum):
        rates = [miss_rate(visits, policy(visits, experts), experts, int(share * experts)) for share in SHARES]
        print(f"{policy.__name__}: {', '.join(f'{rate:.1%}' for rate in rates)}")


if __name__ == "__main__":
    main()
