"""The memory that an engine needs beside the weights."""

from edgeserve.engine.records import KvType
from edgeserve.placement.records import Attention, Shape, Wishes

BATCH_TOKENS = 1024
# Python, llama.cpp and the kernels, before any model.
PROCESS_BYTES = 150 * 10**6
# llama.cpp's tables for the tokeniser, for each token of the vocabulary.
TOKENISER_BYTES = 400
KV_VALUE_BYTES: dict[KvType, float] = {"f16": 2, "q8_0": 34 / 32}
# llama.cpp makes and uses its caches in multiples of this many tokens.
CELL_STEP = 256
HUGE_PAGE_BYTES = 2 << 20


def kv_bytes(shape: Shape, wishes: Wishes, tokens: int) -> int:
    """With this many tokens in the context, over all requests."""
    values = sum(
        group.kv_values * _cells(group, wishes, tokens) * (wishes.parallel if group.cache_per_request else 1)
        for group in shape.attention
    )
    return round(values * KV_VALUE_BYTES[wishes.kv_type]) + shape.state_bytes * wishes.parallel


def buffer_bytes(shape: Shape, wishes: Wishes, tokens: int) -> int:
    """For computing the largest batch that this many tokens of context can make."""
    scores = sum(group.score_bytes * _cells(group, wishes, tokens) for group in shape.attention)
    # Each request's logits are computed in one buffer and copied to another. So is a recurrent layer's state.
    per_request = 2 * 4 * shape.vocabulary + 4 * shape.state_bytes // shape.layers
    return min(tokens, BATCH_TOKENS) * (shape.work_bytes_per_token + scores) + per_request * wishes.parallel


def process_bytes(shape: Shape) -> int:
    # A layer's keys and its values each end inside a huge page, which is resident as a whole.
    return PROCESS_BYTES + TOKENISER_BYTES * shape.vocabulary + 2 * shape.layers * HUGE_PAGE_BYTES


def _cells(group: Attention, wishes: Wishes, tokens: int) -> int:
    sharing = 1 if group.cache_per_request else wishes.parallel
    cells = min(tokens, group.window * sharing + BATCH_TOKENS) if group.window else tokens
    return -(-cells // CELL_STEP) * CELL_STEP
