"""Attention for a few tokens, where reading the cache sets the pace.

`prepare` lists the cells that each token sees, or a sample of them. `attend` takes a chunk of a list at a time, and
reads each row once for all the query heads that share it. `merge` joins the chunks in order. Chunks are cut from the
token's own list, so its result depends neither on the rest of the batch, nor on where the listed cells lie, nor on the
number of threads.
"""

from collections.abc import Sequence
from typing import Any

from experts.kernels.decode_blocks import BLOCK, SCORES_STRIDE, block_scorer, block_weigher, softmax
from experts.kernels.heads import HeadShape, cell_of, job_at, mask_at, mask_value, query_at, sink_score
from experts.kernels.jobs import DECODE_CHUNK, DECODE_ROW_PADDING
from experts.kernels.sampling import list_drawn
from experts.kernels.simd.ops import (
    LANES,
    LOG2_E,
    VECTOR,
    clear_vector,
    exp2,
    filled,
    fma,
    load,
    load_scalar,
    maximum,
    reduce_each,
    store,
)
from experts.kernels.simd.tracing import floats, int32s, int64s, jit, traced
from experts.kernels.simd.values import F16, F32, I32, Value, where
from experts.kernels.tasks import STEP_SIGNATURE, Step, balanced, reset_counters, share, split

_AHEAD = 32  # keys between a prefetch and its use
_MINUS_INFINITY = float("-inf")

_scale_vector = traced(lambda source, target, scale: store(target, load(source) * scale * LOG2_E))


@traced
def _mask_range(at: Value) -> Sequence[Value]:
    biases = load(at, F16).to(F32)
    extremes = reduce_each([-biases, biases], maximum)
    return -extremes[0], extremes[1]


@traced
def _list_vector(cells: Value, biases: Value, source: Value) -> None:
    store(cells, load(source, I32))
    store(biases, filled(0))


@jit
def _list_offset(job: Any, token: int) -> int:
    return 4 * token * (job.columns + DECODE_ROW_PADDING)


@jit
def _list_seen(job: Any, token: int, cells: Any, biases: Any) -> int:
    part, count = token // job.tokens, 0
    mask = mask_at(job, part, token % job.tokens)
    for first in range(0, job.columns, LANES):
        smallest, largest = _mask_range(mask + 2 * first)
        if job.cells and smallest == largest == 0:
            place = _list_offset(job, token) + 4 * count
            _list_vector(job.visible + place, job.biases + place, job.cells + 4 * (part * job.columns + first))
            count += LANES
        elif largest > _MINUS_INFINITY:
            for column in range(first, first + LANES):
                bias = mask_value(mask + 2 * column)
                cells[count], biases[count] = cell_of(job, part, column), bias
                count += bias > _MINUS_INFINITY
    return count


@jit
def _list_visible(job: Any, token: int) -> None:
    """Pads the list to whole blocks, with a cell that the token does see but that gets no weight."""
    cells, biases = int32s(job.visible + _list_offset(job, token)), floats(job.biases + _list_offset(job, token))
    count = list_drawn(job, token, cells, biases) if job.worth else _list_seen(job, token, cells, biases)
    while count % BLOCK:
        cells[count], biases[count] = cells[0], _MINUS_INFINITY
        count += 1
    int64s(job.visible_counts)[token] = count


@jit
def _chunks(keys: int) -> int:
    return (keys + DECODE_CHUNK - 1) // DECODE_CHUNK


@jit
def _most_chunks(job: Any) -> int:
    longest = 0
    for token in range(job.slices * job.tokens):
        longest = max(longest, int64s(job.visible_counts)[token])
    return _chunks(longest)


@jit
def _tasks(job: Any) -> int:
    return job.slices * _most_chunks(job) * job.tokens * (job.kv_heads * job.padded_group // job.task_rows)


@jit
def _key_rows(job: Any, head: int, cells: int, key: int) -> tuple[int, int, int]:
    return job.keys + head * job.key_head_stride, job.key_stride, cells + 4 * key


@jit
def _value_rows(job: Any, head: int, cells: int, key: int) -> tuple[int, int, int]:
    return job.values + head * job.value_head_stride, job.value_stride, cells + 4 * key


def _prepare(shape: HeadShape) -> Step:
    key_size = shape.key_size

    def prepare(_: int, thread: int, threads: int, address: int) -> None:
        job = job_at(address)
        reset_counters(job, thread, threads)
        group = job.heads // job.kv_heads
        for token in share(job.slices * job.tokens, thread, threads):
            _list_visible(job, token)
            for row in range(job.kv_heads * job.padded_group):
                head = row // job.padded_group * group + min(row % job.padded_group, group - 1)
                source = query_at(job, token // job.tokens, token % job.tokens, head)
                target = job.scaled + 4 * key_size * (token * job.kv_heads * job.padded_group + row)
                for at in range(0, 4 * key_size, VECTOR):
                    _scale_vector(source + at, target + at, job.scale)

    return prepare


def _attend(shape: HeadShape, queries: int) -> Step:
    key_size, value_size = shape.key_size, shape.value_size
    partial_stride = 4 * (value_size + DECODE_ROW_PADDING)
    score_block, weigh_block = block_scorer(shape, queries), block_weigher(shape, queries)

    @jit
    def attend(job: Any, task: int, _: int, scores: int) -> None:
        task, rows_index = split(task, job.kv_heads * job.padded_group // job.task_rows)
        task, token = split(task, job.tokens)
        part, chunk = split(task, _most_chunks(job))
        token += part * job.tokens
        remaining = int64s(job.visible_counts)[token] - chunk * DECODE_CHUNK
        if remaining <= 0:
            return
        keys, start = min(DECODE_CHUNK, remaining), _list_offset(job, token) + 4 * chunk * DECODE_CHUNK
        first, last = rows_index * job.task_rows, (rows_index + 1) * job.task_rows
        group, cells = job.padded_group, job.visible + start
        scaled = job.scaled + 4 * key_size * token * job.kv_heads * group
        partials = job.partials + partial_stride * (token * _chunks(job.columns) + chunk) * job.kv_heads * group
        # Prefetching runs on from this chunk's keys to its values, and from those to the next chunk's keys.
        for key in range(0, keys, BLOCK):
            next_key = key + min(_AHEAD, keys)
            for row in range(first, last, queries):
                head = row // group
                cache, ahead = _key_rows(job, head, cells, key), _key_rows(job, head, cells, next_key)
                if next_key >= keys:
                    ahead = _value_rows(job, head, cells, next_key - keys)
                score_block(scores + SCORES_STRIDE * row + 4 * key, scaled + 4 * key_size * row, cache, ahead)
        for row in range(first, last):
            partial = partials + partial_stride * row
            softmax(job, scores + SCORES_STRIDE * row, job.biases + start, keys, partial + 4 * value_size)
            for at in range(partial, partial + 4 * value_size, VECTOR):
                clear_vector(at)
        for key in range(0, keys, BLOCK):
            next_key = min(key + _AHEAD, remaining - BLOCK)
            for row in range(first, last, queries):
                head = row // group
                cache, ahead = _value_rows(job, head, cells, key), _value_rows(job, head, cells, next_key)
                if next_key >= keys:
                    ahead = _key_rows(job, head, cells, next_key)
                weigh_block(partials + partial_stride * row, scores + SCORES_STRIDE * row + 4 * key, cache, ahead)

    return balanced(job_at, _tasks, attend)


def _merge(shape: HeadShape) -> Step:
    value_size, partial_stride = shape.value_size, 4 * (shape.value_size + DECODE_ROW_PADDING)

    @traced
    def start(sink: Value, largest: Value) -> Sequence[Value]:
        """The values' sums, then the weights'."""
        return [*[filled(0)] * (value_size // LANES), exp2((sink - largest).splat(LANES))]

    @traced
    def add(sums: Sequence[Value], partial: Value, largest: Value) -> Sequence[Value]:
        share = exp2((load_scalar(partial + 4 * value_size) - largest).splat(LANES))
        parts = [
            *(load(partial + at) for at in range(0, 4 * value_size, VECTOR)),
            load_scalar(partial + 4 * value_size + 4),
        ]
        return [fma(share, *pair) for pair in zip(parts, sums, strict=True)]

    @traced
    def finish(out: Value, sums: Sequence[Value]) -> None:
        inverse = where(sums[-1] > 0, 1 / sums[-1], 0)
        for i, total in enumerate(sums[:-1]):
            store(out + VECTOR * i, total * inverse)

    def merge(_: int, thread: int, threads: int, address: int) -> None:
        job = job_at(address)
        group, chunk_stride = job.heads // job.kv_heads, partial_stride * job.kv_heads * job.padded_group
        for index in share(job.slices * job.tokens * job.heads, thread, threads):
            token, head = split(index, job.heads)
            row = head // group * job.padded_group + head % group
            first = job.partials + token * _chunks(job.columns) * chunk_stride + partial_stride * row
            chunks = range(_chunks(int64s(job.visible_counts)[token]))
            largest = sink = sink_score(job, head)
            for chunk in chunks:
                largest = max(largest, floats(first + chunk * chunk_stride)[value_size])
            sums = start(sink, largest)
            for chunk in chunks:
                sums = add(sums, first + chunk * chunk_stride, largest)
            finish(job.out + 4 * value_size * index, sums)

    return merge


def kernels(key_type: str, key_size: str, value_type: str, value_size: str, queries: str) -> dict[str, tuple[str, Any]]:
    """`queries` query heads share a register tile. The job's `padded_group` is a multiple of it."""
    shape = HeadShape(key_type, int(key_size), value_type, int(value_size))
    steps = {"prepare": _prepare(shape), "attend": _attend(shape, int(queries)), "merge": _merge(shape)}
    return {name: (STEP_SIGNATURE, step) for name, step in steps.items()}
