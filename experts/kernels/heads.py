"""What both forms of attention share. Scores are kept as powers of two, which saves a product in each exponential."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from experts.kernels.jobs import AttentionJob
from experts.kernels.simd.ops import LOG2_E, load_scalar, tanh
from experts.kernels.simd.tracing import floats, int32s, jit, record_at, traced
from experts.kernels.simd.values import F16, F32, Value

# Stands for the largest score before any key is seen. Unlike -inf, it can be subtracted from itself.
NO_SCORE = -1e30
job_at = record_at(AttentionJob)
mask_value = traced(lambda at: load_scalar(at, F16).to(F32) * LOG2_E)


@dataclass(frozen=True)
class HeadShape:
    key_type: str
    key_size: int
    value_type: str
    value_size: int


@traced
def capped(scores: Value, softcap: Value) -> Value:
    cap = softcap * LOG2_E
    return tanh(scores / cap) * cap


@jit
def query_at(job: Any, part: int, token: int, head: int) -> int:
    return job.queries + part * job.query_slice_stride + token * job.query_token_stride + head * job.query_head_stride


@jit
def mask_at(job: Any, part: int, token: int) -> int:
    return job.mask + part * job.mask_slice_stride + token * job.mask_stride


@jit
def cell_of(job: Any, part: int, column: int) -> int:
    """The cache row behind a column of the mask. Padding is negative and masked, so the list's first row serves."""
    if not job.cells:
        return column
    cells = int32s(job.cells + 4 * part * job.columns)
    return cells[column] if cells[column] >= 0 else max(0, cells[0])


@jit
def sink_score(job: Any, head: int) -> np.float32:
    """A sink is a key with no value: it only takes its share of the softmax."""
    return np.float32(floats(job.sinks)[head] * LOG2_E if job.sinks else NO_SCORE)
