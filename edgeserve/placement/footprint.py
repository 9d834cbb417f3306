"""The memory that an engine needs beside the weights."""

from edgeserve.engine.records import KvType
from edgeserve.placement.records import Attention, Shape, Wishes

BATCH_TOKENS = 1024
# Python, llama.cpp and the kernels, before any model.
PROCESS_BYTES = 170 * 10**6
# llama.cpp's tables for the tokeniser, for each token of the vocabulary.
TOKENISER_BYTES = 400
KV_VALUE_BYTES: dict[KvType, float] = {"f16": 2, "q8_0": 34 / 32}
# llama.cpp makes and uses its caches in multiples of this many tokens.
CELL_STEP = 256
MASK_VALUE_BYTES = 2


def kv_bytes(shape: Shape, wishes: Wishes, tokens: int) -> int:
    """With this many tokens in the context, over all requests."""
    values = sum(group.kv_values * _cells(group, wishes, tokens) for group in shape.attention)
    return round(values * KV_VALUE_BYTES[wishes.kv_type]) + shape.state_bytes * wishes.parallel


def buffer_bytes(shape: Shape, wishes: Wishes, tokens: int) -> int:
    """For computing a whole batch, with this many tokens in the context."""
    masks = MASK_VALUE_BYTES * sum(_cells(group, wishes, tokens) for group in shape.attention)
    # Logits are computed in one buffer, and copied to another.
    logits = 2 * 4 * shape.vocabulary * wishes.parallel
    return BATCH_TOKENS * (shape.work_bytes_per_token + masks) + logits


def process_bytes(shape: Shape) -> int:
    return PROCESS_BYTES + TOKENISER_BYTES * shape.vocabulary


def _cells(group: Attention, wishes: Wishes, tokens: int) -> int:
    cells = min(tokens, group.window * wishes.parallel + BATCH_TOKENS) if group.window else tokens
    return -(-cells // CELL_STEP) * CELL_STEP
