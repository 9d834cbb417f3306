"""Runs a stretch of light work on one thread: a barrier after each of its parts would cost more than the part."""

from typing import Any

from experts.kernels.jobs import SoloJob
from experts.kernels.simd.ops import call_address
from experts.kernels.simd.tracing import int64s, record_at
from experts.kernels.tasks import STEP_SIGNATURE

_job_at = record_at(SoloJob)


def _solo(_: int, thread: int, threads: int, address: int) -> None:
    job = _job_at(address)
    if thread == 0 and (not job.condition or int64s(job.condition)[0]):
        call_address(job.function, job.first_argument, job.second_argument)


def kernels() -> dict[str, tuple[str, Any]]:
    return {"solo": (STEP_SIGNATURE, _solo)}
