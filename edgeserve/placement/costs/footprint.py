"""The memory that an engine needs beside the weights."""

from collections.abc import Sequence
from dataclasses import replace

from edgeserve.engine.records import LONGEST_DRAFT, PAGE_TRANSIT_BYTES, KvType
from edgeserve.kv.codec import MEMORY_BYTES_PER_VALUE
from edgeserve.placement.records import Wishes
from edgeserve.placement.shape.records import Attention, Shape
from experts.kernels.jobs import BLOCK_CELLS, INDEX_BYTES
from experts.pages import LARGE_PAGE
from experts.store.blocks import CAN_SPILL, least_resident_bytes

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
    unused = _growing_bytes(shape.attention, wishes, context) - _growing_bytes(
        shape.attention, wishes, used + CELL_STEP
    )
    # The used part of each layer's keys, and of its values, ends inside a large page that is resident as a whole.
    return kv_bytes(shape, wishes, context) - max(0, unused - 2 * shape.layers * LARGE_PAGE)


def key_index_bytes(shape: Shape, wishes: Wishes, used: int) -> int:
    """Sparse attention's. Keys are taken to be half of the KV."""
    keys = _growing_bytes(shape.attention, replace(wishes, kv_type="f16"), used) / KV_VALUE_BYTES["f16"] / 2
    return round(keys * INDEX_BYTES / BLOCK_CELLS) if wishes.sparse else 0


def spillable_kv_bytes(shape: Shape, wishes: Wishes, context: int, used: int) -> int:
    """What sparse attention can leave on disk. A user who keeps prompts off the disk does not want their KV there."""
    if not (wishes.sparse and wishes.cache_bytes and CAN_SPILL):
        return 0
    widest = max((_growing_bytes(layer.attention, wishes, context) for layer in set(shape.by_layer)), default=0)
    least = least_resident_bytes(_growing_bytes(shape.attention, wishes, context), widest)
    return max(0, _growing_bytes(shape.attention, wishes, used) - least)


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


def _growing_bytes(groups: Sequence[Attention], wishes: Wishes, tokens: int) -> int:
    return sum(_kv_bytes(group, wishes, tokens) for group in groups if not (group.window or group.cache_per_request))


def _kv_bytes(group: Attention, wishes: Wishes, tokens: int) -> int:
    caches = wishes.sequences if group.cache_per_request else 1
    return round(caches * _cells(group, wishes, tokens) * group.kv_values * KV_VALUE_BYTES[wishes.kv_type])


def _cells(group: Attention, wishes: Wishes, tokens: int) -> int:
    sharing = 1 if group.cache_per_request else wishes.sequences
    cells = min(tokens, group.window * sharing + wishes.batch_tokens) if group.window else tokens
    return -(-cells // CELL_STEP) * CELL_STEP
