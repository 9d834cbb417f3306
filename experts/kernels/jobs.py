"""What a kernel is told: records that Python fills in and compiled code reads. Strides are in bytes."""

import ctypes
from enum import IntEnum
from itertools import accumulate
from typing import Any, NamedTuple

QUANTISED_TYPES = ("Q8_0", "Q4_0", "Q5_0", "Q5_1", "MXFP4", "IQ4_NL", "IQ4_XS", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")
FLOAT_TYPES = ("F32", "F16", "BF16")
CACHE_TYPES = ("F16", "Q8_0")

# Products walk along a row in slabs of this many values.
SLAB = 256
QUANTISED_SLAB_BYTES = 384
FLOAT_SLAB_BYTES = 4 * SLAB
# The most tokens for which a tile of weights is unpacked once: their sums must stay in the L1 cache.
BUNDLE_TOKENS = 192
PANEL_BYTES_PER_ROW = 2 * SLAB
COUNTER_BYTES = 128

# Up to this many tokens of a sequence are attended one by one, which gives each the result that it has alone.
DECODE_TOKENS = 16
DECODE_CHUNK = 256
# Floats after each list, row of scores and partial result: room for padding or for two statistics.
DECODE_ROW_PADDING = 16
PREFILL_KEYS = 64
# The most queries that share one pass over the keys.
PREFILL_QUERIES = 512

# Sparse attention indexes blocks of this many cells. It reads all of a short text, and the last few of any.
BLOCK_CELLS, EXACT_BLOCKS, RECENT_BLOCKS = 32, 64, 4
# A prompt reads a tile whose share of attention, times the gain, is an average block's: of at least this many.
WORTH_BLOCKS = 256
PROMPT_GAIN = 0.8
# A decoded token is sure to read a key for a share of one in this many, as the root mean square over its heads.
DECODE_GAIN = 1400
# Of a prompt's batch, the last tokens read everything: they may be the question.
EXACT_PROMPT_TOKENS = 32
# The index's bytes for each dimension of a block: two bounds, and two bits for each key.
INDEX_BYTES = 4 + BLOCK_CELLS // 4
# What a decoded token notes for each head and block, and the most queries that are scored at once.
NOTE_BYTES, SCORED_QUERIES = 4 + BLOCK_CELLS, 4
# An index has a multiple of this many blocks, which fills whole vectors on every instruction set.
BLOCK_STEP = 16


class Activation(IntEnum):
    NONE = 0
    # gate * sigmoid(alpha * gate) * (up + up_shift), with gate and up clamped to the limit
    SWISH = 1
    GELU = 2
    RELU = 3


def _fields(integers: str, floats: str = "") -> list[tuple[str, Any]]:
    return [(name, ctypes.c_int64) for name in integers.split()] + [(name, ctypes.c_float) for name in floats.split()]


class Bundle(ctypes.Structure):
    """Consecutive entries of the routing order that use one expert."""

    _fields_ = _fields("expert first count")


class ProductJob(ctypes.Structure):
    """Each token has `slots` slots, and `ids` names an expert for each. A dense product has one slot and no ids."""

    _fields_ = _fields(
        """
        encode multiply row_by_row slab_bytes slab_stride
        weights weight_table gates gate_table rows columns row_stride expert_stride experts
        bias gate_bias bias_stride activation
        inputs input_slot_stride input_token_stride tokens slots
        ids ids_stride shares shares_stride out
        wait routed look_ahead always tables table_count layer use
        encoded order origins sources sorted_shares expert_ends bundles bundle_count bundle_tokens task_tiles bands
        threads counters private private_stride
        """,
        "alpha limit up_shift",
    )


class AttentionJob(ctypes.Structure):
    """Each of the `slices` has its own tokens, its own mask, and its own list of cells: the cache rows it may see."""

    _fields_ = _fields(
        """
        queries query_token_stride query_head_stride query_slice_stride tokens slices heads
        keys key_stride key_head_stride values value_stride value_head_stride kv_heads
        mask mask_stride mask_slice_stride columns cells sinks out
        scaled visible biases visible_counts padded_group partials task_rows task_queries summaries
        key_index blocks written measured layer worth factors notes partial_sums key_biases
        threads counters private private_stride
        """,
        "scale softcap gain",
    )


class SoloJob(ctypes.Structure):
    _fields_ = _fields("function first_argument second_argument condition")


class RowsJob(ctypes.Structure):
    _fields_ = _fields(
        "inputs inner_rows inner_stride outer_stride rows columns weights out threads counters private private_stride",
        "epsilon",
    )


class PrefillMemory(NamedTuple):
    """Where each table of a prefill task starts in a thread's private memory."""

    queries: int
    keys: int
    values: int
    sums: int
    scores: int
    key_scales: int
    query_scales: int
    largest: int
    totals: int
    sources: int
    masks: int
    targets: int
    end: int


def prefill_memory(key_size: int, value_size: int) -> PrefillMemory:
    queries, keys = PREFILL_QUERIES, PREFILL_KEYS
    shorts, addresses = [queries * key_size, keys * key_size, keys * value_size], [queries] * 3
    floats = [queries * value_size, keys * queries, keys, queries, queries, queries]
    sizes = [width * count for width, counts in ((2, shorts), (4, floats), (8, addresses)) for count in counts]
    return PrefillMemory(*accumulate(sizes, initial=0))
