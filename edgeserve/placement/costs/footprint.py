"""The memory that an engine needs beside the weights."""

from edgeserve.engine.records import LONGEST_DRAFT, PAGE_TRANSIT_BYTES, KvType
from edgeserve.kv.codec import MEMORY_BYTES_PER_VALUE
from edgeserve.placement.records import Wishes
from edgeserve.placement.shape.records import Attention, Shape
from experts.pages import LARGE_PAGE

# Python, llama.cpp and the kernels before any model, and what the engine keeps free for small allocations.
PROCESS_BYTES = 160 * 10**6
# llama.cpp's tables for the tokeniser, for each token of the vocabulary.
TOKENISER_BYTES = 400
KV_VALUE_BYTES: dict[KvType, float] = {"f16": 2, "q8_0": 34 / 32}
# llama.cpp makes and uses its caches in multiples of this many tokens.
CELL_STEP = 256


def kv_bytes(shape: Shape, wishes: Wishes, context: int) -> int:
    """For all requests together, when the context is full."""
    return sum(_kv_bytes(group, wishes, context) for group in shape.attention) + _state_bytes(shape, wishes)


def touched_kv_bytes(shape: Shape, wishes: Wishes, context: int, used: int) -> int:
    """What the engine sets aside while only part of the context is in use."""
    growing = [group for group in shape.attention if not group.window and not group.cache_per_request]
    unused = sum(_kv_bytes(g, wishes, context) - _kv_bytes(g, wishes, used + CELL_STEP) for g in growing)
    # The used part of each layer's keys, and of its values, ends inside a large page that is resident as a whole.
    return kv_bytes(shape, wishes, context) - max(0, unused - 2 * shape.layers * LARGE_PAGE)


def buffer_bytes(shape: Shape, wishes: Wishes, context: int) -> int:
    """For computing the largest batch, at the end of the context."""
    scores = sum(group.score_bytes * _cells(group, wishes, context) for group in shape.attention)
    # Logits are computed in one buffer and copied to another. So is a recurrent layer's state.
    logits = 2 * 4 * shape.vocabulary * max(wishes.sequences, LONGEST_DRAFT + 1 if wishes.speculation.tokens else 0)
    state = 4 * _state_bytes(shape, wishes) // max(1, shape.layers)
    return min(context, wishes.batch_tokens) * (shape.work_bytes_per_token + scores) + logits + state


def process_bytes(shape: Shape) -> int:
    """With room for pages on their way to the disk, and a checkpoint among them."""
    return PROCESS_BYTES + TOKENISER_BYTES * shape.vocabulary + PAGE_TRANSIT_BYTES + shape.state_bytes


def codec_bytes(shape: Shape, wishes: Wishes) -> int:
    """For its codebooks, and for a page or a checkpoint that is being unpacked."""
    paged_values = sum(group.kv_values for group in shape.attention if not group.window)
    return MEMORY_BYTES_PER_VALUE * paged_values + shape.state_bytes if wishes.kv_codec else 0


def _state_bytes(shape: Shape, wishes: Wishes) -> int:
    """With a copy for each token of a draft, to go back to."""
    return shape.state_bytes * wishes.sequences * (1 + wishes.speculation.tokens)


def _kv_bytes(group: Attention, wishes: Wishes, tokens: int) -> int:
    caches = wishes.sequences if group.cache_per_request else 1
    return round(caches * _cells(group, wishes, tokens) * group.kv_values * KV_VALUE_BYTES[wishes.kv_type])


def _cells(group: Attention, wishes: Wishes, tokens: int) -> int:
    sharing = 1 if group.cache_per_request else wishes.sequences
    cells = min(tokens, group.window * sharing + wishes.batch_tokens) if group.window else tokens
    return -(-cells // CELL_STEP) * CELL_STEP
