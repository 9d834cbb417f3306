"""The small operations on single rows that still show in a profile: the RMS norm, and a router's sort."""

from typing import Any

from experts.kernels.jobs import RowsJob
from experts.kernels.simd.ops import (
    LANES,
    VECTOR,
    filled,
    fma,
    load,
    load_scalar,
    maximum,
    reduce_each,
    square_root,
    store,
    zero_vector,
)
from experts.kernels.simd.tracing import int32s, jit, record_at, traced
from experts.kernels.simd.values import F32, I32, Value, constant, where
from experts.kernels.tasks import STEP_SIGNATURE, share, split

_job_at = record_at(RowsJob)
_no_ranks = traced(lambda: filled(0, I32))
_add_squares = traced(lambda total, at: fma(load(at), load(at), total))
_scale = traced(lambda target, source, weights, factor: store(target, load(source) * factor * load(weights)))
_store = traced(lambda at, vector: store(at, vector))


@jit
def _row(job: Any, index: int) -> int:
    outer, inner = split(index, job.inner_rows)
    return job.inputs + outer * job.outer_stride + inner * job.inner_stride


@traced
def _inverse_root_mean(squares: Value, count: Value, epsilon: Value) -> Value:
    return 1 / square_root(reduce_each([squares]) / count.to(F32) + epsilon)


def _normalise(_: int, thread: int, threads: int, address: int) -> None:
    """out = row / sqrt(mean of its squares + epsilon) * weights"""
    job = _job_at(address)
    for index in share(job.rows, thread, threads):
        row, out, squares = _row(job, index), job.out + 4 * job.columns * index, zero_vector()
        for at in range(0, 4 * job.columns, VECTOR):
            squares = _add_squares(squares, row + at)
        factor = _inverse_root_mean(squares, job.columns, job.epsilon)
        for at in range(0, 4 * job.columns, VECTOR):
            _scale(out + at, row + at, job.weights + at, factor)


@traced
def _make_keys(target: Value, source: Value) -> None:
    """Integers in the order of the floats. Even NaNs get a place, so the ranks are always a permutation."""
    bits = load(source, I32)
    store(target, maximum(where(bits < 0, bits ^ 0x7FFFFFFF, bits), -0x7FFFFFFF))


@traced
def _count_larger(ranks: Value, keys: Value, other: Value, ties: Value) -> Value:
    """A tie counts as larger in the lanes from `ties` on, where the other value comes earlier in the row."""
    bar = load(keys, I32) - where(constant(I32, range(LANES)) < ties.to(I32), filled(0, I32), 1)
    return where(load_scalar(other, I32) > bar, ranks + 1, ranks)


def _sort(_: int, thread: int, threads: int, address: int) -> None:
    """Lists the indices by falling value. Counting the larger values has no branch to mispredict."""
    job = _job_at(address)
    keys, columns = job.private + thread * job.private_stride, job.columns
    places = keys + 4 * columns
    for index in share(job.rows, thread, threads):
        for at in range(0, 4 * columns, VECTOR):
            _make_keys(keys + at, _row(job, index) + at)
        for first in range(0, columns, LANES):
            ranks, own = _no_ranks(), keys + 4 * first
            for other in range(first):
                ranks = _count_larger(ranks, own, keys + 4 * other, 0)
            for lane in range(LANES):
                ranks = _count_larger(ranks, own, own + 4 * lane, lane + 1)
            for other in range(first + LANES, columns):
                ranks = _count_larger(ranks, own, keys + 4 * other, LANES)
            _store(places, ranks)
            for lane in range(LANES):
                int32s(job.out)[index * columns + int32s(places)[lane]] = first + lane


def kernels() -> dict[str, tuple[str, Any]]:
    return {"normalise": (STEP_SIGNATURE, _normalise), "sort": (STEP_SIGNATURE, _sort)}
