"""OpenAI's embeddings."""

import base64
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field
from pydantic_core import to_json
from starlette.responses import Response

from edgeserve.api.dialect import Caller, Dialect, Route
from edgeserve.api.wire import Body
from edgeserve.chat.records import Refusal
from edgeserve.daemon.directory import HOSTED_EMBEDDING
from edgeserve.engine.embedding.embedder import Embedder
from edgeserve.engine.embedding.records import Input
from edgeserve.engine.supervision.supervisor import EngineFailure

MAX_INPUTS = 2048
# No real text has this many for each token. Beyond it, tokenising would only cost time and memory.
MAX_CHARACTERS_PER_TOKEN = 64
OWN_TOKENS = "send text, or this model's own tokens (in LangChain, set check_embedding_ctx_length=False)"


def _as_inputs(given: object) -> object:
    inputs = given if isinstance(given, list) and not (given and type(given[0]) is int) else [given]
    for item in inputs[:MAX_INPUTS]:
        if not isinstance(item, str) and not (isinstance(item, list) and item and {*map(type, item)} == {int}):
            raise ValueError("it should be a string, a list of tokens, or a list of either")
    return inputs


_Inputs = BeforeValidator(_as_inputs, json_schema_input_type=str | list[int] | list[str | list[int]])


class EmbeddingsBody(Body):
    model: str = ""
    input: Annotated[list[Any], Field(min_length=1, max_length=MAX_INPUTS), _Inputs]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)


async def _embed(body: EmbeddingsBody, caller: Caller) -> Response:
    model = await caller.front.resolve_embedding(body.model)
    if HOSTED_EMBEDDING.fullmatch(body.model.strip()) and not all(isinstance(item, str) for item in body.input):
        raise Refusal(f"Tokens for OpenAI's models mean other words to {model.name}: {OWN_TOKENS}.", param="input")
    # Written as the batches come, since the JSON of thousands of vectors at once would hold up every stream.
    entries: list[bytes] = []
    async with caller.track(model.name) as meter, caller.front.embedder(model) as embedder:
        inputs = await _tokens(body.input, embedder)
        meter.prompt_tokens = sum(map(len, inputs))
        async for rows in embedder.embed(inputs):
            for row in _normalised(rows, body.dimensions):
                vector = base64.b64encode(row.astype("<f4")) if body.encoding_format == "base64" else row.tolist()
                entries.append(to_json({"object": "embedding", "index": len(entries), "embedding": vector}))
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), meter.prompt_tokens)
    head = to_json({"object": "list", "model": model.name, "usage": usage})
    return Response(b'%b,"data":[%b]}' % (head[:-1], b",".join(entries)), media_type="application/json")


async def _tokens(inputs: Sequence[Input], embedder: Embedder) -> list[Sequence[int]]:
    """All are checked before any is computed."""
    most, vocabulary = embedder.facts.context_tokens, embedder.facts.vocabulary_size
    for index, given in enumerate(inputs):
        is_text = isinstance(given, str)
        if len(given) > most * (MAX_CHARACTERS_PER_TOKEN if is_text else 1):
            raise _too_long(index, f"{len(given)} {'characters' if is_text else 'tokens'}", most)
        if not isinstance(given, str) and not 0 <= min(given) <= max(given) < vocabulary:
            raise Refusal(f"input[{index}] has a token that this model lacks: {OWN_TOKENS}.", param=f"input[{index}]")
    framed: list[Sequence[int]] = []
    async for tokens in embedder.tokenise(inputs):
        if len(tokens) > most:
            raise _too_long(len(framed), f"{len(tokens)} tokens", most)
        if not tokens:
            raise Refusal(f"input[{len(framed)}] is empty: leave it out.", param=f"input[{len(framed)}]")
        framed.append(tokens)
    return framed


def _too_long(index: int, size: str, most_tokens: int) -> Refusal:
    message = f"input[{index}] has {size}, and this model reads at most {most_tokens} tokens: split it into pieces."
    return Refusal(message, "context_length_exceeded", f"input[{index}]")


def _normalised(rows: NDArray[np.float32], dimensions: int | None) -> NDArray[np.float32]:
    if dimensions and dimensions > rows.shape[1]:
        raise Refusal(f"dimensions: this model's vectors have {rows.shape[1]}, so ask for no more.", param="dimensions")
    if not np.isfinite(rows).all():
        raise EngineFailure("The model gave numbers that are not finite: use another quantisation of it.")
    kept = rows[:, :dimensions]
    return kept / np.maximum(np.linalg.norm(kept, axis=1, keepdims=True), np.finfo(np.float32).tiny)


EMBEDDINGS = Dialect([Route("/v1/embeddings", EmbeddingsBody, _embed)])
