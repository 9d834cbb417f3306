"""What a node says to the peer that runs a model for it. Each answer is lines of JSON.

It is all in tokens, so that a stream can go on anywhere from those already sent.
"""

from collections.abc import Iterator, Sequence
from dataclasses import astuple
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from edgeserve.engine.messages import Generate
from edgeserve.engine.records import MOST_LENGTH_PENALTY, Cached, Finish, ModelFacts, Output, Sampling, Token
from edgeserve.engine.reports import Activity
from edgeserve.engine.sliding import SHORTEST_WINDOW
from edgeserve.placement.shape.records import Shape

# Of a request's body, and of one line of an answer.
MAX_BYTES = 64 * 2**20
MAX_TOP_LOGPROBS, MAX_LAYERS, MAX_SIZE = 100, 1024, 2**50


class _Terms(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants")

    def encoded(self) -> bytes:
        return self.model_dump_json(exclude_defaults=True).encode() + b"\n"


class Text(_Terms):
    parts: list[str | int]


class Order(_Terms):
    prompt: Annotated[list[int], Field(min_length=1)]
    generated: list[int]
    sampling: Sampling
    max_tokens: Annotated[int, Field(ge=1)]
    owner: Annotated[bytes, Field(max_length=2**18)]
    output: Output

    @classmethod
    def of(cls, order: Generate) -> Self:
        return cls(
            prompt=list(order.prompt),
            generated=list(order.generated),
            sampling=order.sampling,
            max_tokens=order.max_tokens,
            owner=order.owner,
            output=order.output,
        )

    def as_command(self) -> Generate:
        return Generate(self.prompt, self.sampling, self.max_tokens, self.owner, self.generated, output=self.output)

    def suits(self, facts: ModelFacts) -> bool:
        """The engine trusts its orders, and would die of any other."""
        sampling, constraint, beams = self.sampling, self.output.constraint, self.output.beams
        window = self.output.window
        named = [*sampling.logit_bias, *self.output.spelled, *(constraint.markers if constraint else ())]
        return (
            all(are_tokens(ids, facts) for ids in (self.prompt, self.generated, named))
            and 0 <= (self.output.top_logprobs or 0) <= MAX_TOP_LOGPROBS
            and (not beams or (beams.width >= 1 and abs(beams.length_penalty) <= MOST_LENGTH_PENALTY))
            and (window is None or (window >= SHORTEST_WINDOW and facts.sliding_tokens > 0 and not beams))
            and sampling.repeat_penalty > 0
            and 0 <= sampling.top_p <= 1
        )


class Trouble(_Terms):
    # The request has failed; the queue is full; the context is not what it was; or this node cannot serve the model.
    kind: Literal["failed", "full", "changed", "unable"]
    message: str


class Line(_Terms):
    """It has one of these."""

    shape: Shape | None = None
    facts: ModelFacts | None = None
    tokens: list[int] | None = None
    events: list[Token | Cached | Finish] = []
    activity: Activity | None = None
    trouble: Trouble | None = None


def is_sound(shape: Shape) -> bool:
    """The planner trusts a shape, and would overflow or divide by zero on any other."""
    return (
        0 < shape.layers == len(shape.by_layer) <= MAX_LAYERS
        and all(0 <= size < MAX_SIZE for size in _numbers(astuple(shape)))
        and shape.trained_context > 0
        and shape.trunk_bytes >= shape.embedding_bytes + sum(layer.trunk_bytes for layer in shape.by_layer)
        and shape.layer_expert_bytes == tuple(layer.expert_bytes for layer in shape.by_layer if layer.expert_bytes)
        and (0 < shape.experts_used <= shape.experts or not shape.expert_bytes)
    )


def _numbers(fields: tuple[object, ...]) -> Iterator[int]:
    for field in fields:
        yield from _numbers(field) if isinstance(field, tuple) else [field] if isinstance(field, int) else []


def are_tokens(ids: Sequence[int], facts: ModelFacts) -> bool:
    return not ids or (min(ids) >= 0 and max(ids) < facts.vocabulary_size)
