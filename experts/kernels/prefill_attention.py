"""Attention for a prompt, where arithmetic sets the pace.

A task takes some queries of one KV head through the cache, a tile of keys at a time, with a running softmax. It
skips the tiles that the mask hides, and those that sparse attention leaves out.
"""

from collections.abc import Callable
from typing import Any

from experts.kernels import masks
from experts.kernels import prefill_tiles as tiles
from experts.kernels.elements import prefetch_row
from experts.kernels.heads import NO_SCORE, HeadShape, cell_of, job_at, mask_at, query_at, sink_score
from experts.kernels.jobs import PREFILL_KEYS, PrefillMemory, prefill_memory
from experts.kernels.prefill_tiles import LINE, LINE_QUERIES, TILE_LINES
from experts.kernels.selection import is_worth_reading
from experts.kernels.simd.ops import LANES, zero_vector
from experts.kernels.simd.tracing import floats, int64s, jit, traced
from experts.kernels.simd.values import Value
from experts.kernels.tasks import STEP_SIGNATURE, Step, balanced, reset_counters, split

# The slice, the KV head and the first key.
_Tile = tuple[int, int, int]


@jit
def _blocks(job: Any) -> int:
    return (job.tokens * (job.heads // job.kv_heads) + job.task_queries - 1) // job.task_queries


@jit
def _tasks(job: Any) -> int:
    return job.slices * job.kv_heads * _blocks(job)


@jit
def _place(query: int, lines: int) -> int:
    """Where a query lies in the first line of its table, given that each table has this many lines."""
    return query // LINE_QUERIES * LINE * lines + 4 * (query % LINE_QUERIES)


def _begin(shape: HeadShape, memory: PrefillMemory) -> Callable[..., None]:
    key_size, value_size = shape.key_size, shape.value_size

    @jit
    def begin(job: Any, part: int, kv_head: int, first: int, count: int, private: int) -> None:
        """Lanes past the last query repeat it, and so write the same output again."""
        group, padded = job.heads // job.kv_heads, (count + LINE_QUERIES - 1) // LINE_QUERIES * LINE_QUERIES
        for i in range(padded):
            token, member = split(first + min(i, count - 1), group)
            head = kv_head * group + member
            out = job.out + 4 * value_size * ((part * job.tokens + token) * job.heads + head)
            int64s(private + memory.sources)[i] = query_at(job, part, token, head)
            int64s(private + memory.masks)[i] = mask_at(job, part, token)
            int64s(private + memory.targets)[i] = out
            floats(private + memory.largest)[i] = sink_score(job, head)
            floats(private + memory.totals)[i] = sink_score(job, head) > NO_SCORE / 2
        for i in range(0, padded, LANES):
            lines, scales = private + memory.queries + _place(i, key_size // 2), private + memory.query_scales + 4 * i
            tiles.encode_queries(lines, scales, private + memory.sources + 8 * i, key_size, job.scale)
        for at in range(0, 4 * padded * value_size, LINE):
            tiles.store_line(private + memory.sums + at, tiles.zero_line())

    return begin


@jit
def _key_row(job: Any, part: int, kv_head: int, column: int) -> int:
    return job.keys + kv_head * job.key_head_stride + cell_of(job, part, column) * job.key_stride


@jit
def _value_row(job: Any, part: int, kv_head: int, column: int) -> int:
    return job.values + kv_head * job.value_head_stride + cell_of(job, part, column) * job.value_stride


def _encode_tile(shape: HeadShape, memory: PrefillMemory) -> Callable[..., Value]:
    key_size, value_size = shape.key_size, shape.value_size
    encode_key = tiles.key_encoder(shape.key_type, key_size)
    raise_to_value, encode_values = tiles.value_encoders(shape.value_type, value_size)

    @jit
    def encode_tile(job: Any, part: int, kv_head: int, first_key: int, private: int) -> Value:
        """Returns the size of the largest value."""
        largest = zero_vector()
        for key in range(PREFILL_KEYS):
            row = _key_row(job, part, kv_head, first_key + key)
            encode_key(private + memory.keys + 2 * key_size * key, private + memory.key_scales + 4 * key, row)
            largest = raise_to_value(largest, _value_row(job, part, kv_head, first_key + key))
        largest = tiles.largest_lane(largest)
        factor = tiles.to_full_scale(largest)
        for key in range(0, PREFILL_KEYS, 2):
            low, high = (
                _value_row(job, part, kv_head, first_key + key),
                _value_row(job, part, kv_head, first_key + key + 1),
            )
            encode_values(private + memory.values + 2 * value_size * key, low, high, factor)
        return largest

    return encode_tile


@jit
def _adjust_scores(job: Any, scores: int, mask_rows: int, first_key: int) -> None:
    if job.softcap:
        for key in range(PREFILL_KEYS):
            tiles.cap_line(scores + LINE * key, job.softcap)
    if mask_rows:
        for query in range(0, LINE_QUERIES, LANES):
            for key in range(0, PREFILL_KEYS, 8):
                tiles.add_mask(scores + LINE * key + 4 * query, mask_rows + 8 * query, 2 * (first_key + key))


def _add_tile(shape: HeadShape, memory: PrefillMemory) -> Callable[..., None]:
    key_size, value_size = shape.key_size, shape.value_size
    score = tiles.tile_product(2 * key_size, 4, key_size // 2)
    weigh = tiles.tile_product(4, 4 * value_size, PREFILL_KEYS // 2)
    prefetch_key = traced(lambda row: prefetch_row(shape.key_type, row, key_size))
    prefetch_value = traced(lambda row: prefetch_row(shape.value_type, row, value_size))

    @jit
    def add_tile(
        job: Any, where: _Tile, query: int, masked: int, fetch: bool, largest_value: Value, private: int
    ) -> None:
        """For one line of queries. With `fetch`, the next tile's rows are prefetched meanwhile."""
        part, kv_head, first_key = where
        scores, next_key = private + memory.scores, min(first_key + PREFILL_KEYS, job.columns - PREFILL_KEYS)
        queries, query_scales = (
            private + memory.queries + 2 * query * key_size,
            private + memory.query_scales + 4 * query,
        )
        for key in range(0, PREFILL_KEYS, TILE_LINES):
            for i in range(TILE_LINES if fetch else 0):
                prefetch_key(_key_row(job, part, kv_head, next_key + key + i))
                prefetch_value(_value_row(job, part, kv_head, next_key + key + i))
            dots = score(private + memory.keys + 2 * key_size * key, queries)
            tiles.store_scores(scores + LINE * key, dots, private + memory.key_scales + 4 * key, query_scales)
        _adjust_scores(job, scores, private + memory.masks + 8 * query if masked else 0, first_key)
        largest, totals = private + memory.largest + 4 * query, private + memory.totals + 4 * query
        fading, gain = tiles.softmax(scores, largest, totals, largest_value)
        sums = private + memory.sums + 4 * query * value_size
        for d in range(0, value_size, TILE_LINES):
            tiles.add_values(sums + LINE * d, weigh(private + memory.values + 4 * d, scores), fading, gain)

    return add_tile


def _attend(shape: HeadShape) -> Step:
    value_size, memory = shape.value_size, prefill_memory(shape.key_size, shape.value_size)
    begin, encode_tile, add_tile = _begin(shape, memory), _encode_tile(shape, memory), _add_tile(shape, memory)

    @jit
    def attend(job: Any, task: int, _: int, private: int) -> None:
        task, block = split(task, _blocks(job))
        part, kv_head = split(task, job.kv_heads)
        group, first = job.heads // job.kv_heads, block * job.task_queries
        count = min(job.task_queries, job.tokens * group - first)
        begin(job, part, kv_head, first, count, private)
        for first_key in range(0, job.columns, PREFILL_KEYS):
            encoded, largest_value = False, zero_vector()
            for query in range(0, count, LINE_QUERIES):
                last = min(count, query + LINE_QUERIES) - 1
                summary = masks.summary(job, part, first_key, (first + query) // group, (first + last) // group)
                if not summary & masks.VISIBLE:
                    continue
                masked = summary & masks.BIASED
                if job.worth and not (masked or is_worth_reading(job, part, kv_head, first + query, first_key)):
                    continue
                fetch = not encoded if job.worth else last == count - 1
                if not encoded:
                    encoded, largest_value = True, encode_tile(job, part, kv_head, first_key, private)
                add_tile(job, (part, kv_head, first_key), query, masked, fetch, largest_value, private)
        for i in range(0, count, 4):
            lines, targets = private + memory.sums + _place(i, value_size), private + memory.targets + 8 * i
            for d in range(0, value_size, LANES):
                tiles.write_outputs(lines + LINE * d, targets, private + memory.totals + 4 * i, 4 * d)

    return balanced(job_at, _tasks, attend)


def _prepare(_: int, thread: int, threads: int, address: int) -> None:
    job = job_at(address)
    reset_counters(job, thread, threads)
    masks.summarise(job, thread, threads)


def kernels(key_type: str, key_size: str, value_type: str, value_size: str) -> dict[str, tuple[str, Any]]:
    shape = HeadShape(key_type, int(key_size), value_type, int(value_size))
    return {"prepare": (STEP_SIGNATURE, _prepare), "attend": (STEP_SIGNATURE, _attend(shape))}
