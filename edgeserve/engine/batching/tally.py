"""Counts and times the engine's work."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from operator import sub

from edgeserve.engine.llama import Context, Run
from edgeserve.engine.pace import Pace
from edgeserve.engine.reports import Timesheet, Work

_SHORTEST_TIMED_PROMPT = 64


class Tally:
    def __init__(self, context: Context) -> None:
        self._kernels = context.kernels
        self.decode = self.prompt = self.speculative = Work()
        # The first is for other threads, and has all of a step or none of it.
        self.timesheet, self._open_sheet = Timesheet(), Timesheet()
        self.widest_batch = self.prompt_tokens = self.cached_tokens = 0
        self.last_seconds, self._had_draft, self._is_speculative = 0.0, False, False

    @contextmanager
    def timing(self, runs: Sequence[Run], pace: Pace) -> Iterator[None]:
        self.widest_batch = max(self.widest_batch, len(runs))
        started, missed = time.perf_counter(), self._missed_bytes()
        with self._booking(runs):
            yield
        seconds = time.perf_counter() - started
        spans = [(seen := run.position - run.dropped, seen + len(run.tokens)) for run in runs]
        self.last_seconds, had_draft = seconds, self._had_draft
        self._had_draft = any(run.outputs > 1 for run in runs)
        is_lone_stream = len(runs) == 1 and runs[0].outputs == len(runs[0].tokens)
        self._is_speculative = is_lone_stream and (had_draft or self._had_draft)
        # Neither a draft nor the change of graph after one tells how fast a prompt or a single token is.
        if self._had_draft:
            return
        pace.note(spans, seconds)
        tokens, positions = sum(end - start for start, end in spans), sum(sum(range(*span)) for span in spans)
        work = Work(tokens, positions, seconds, self._missed_bytes() - missed)
        if tokens == 1 and not had_draft:
            self.decode += work
        elif tokens > _SHORTEST_TIMED_PROMPT:
            self.prompt += work

    def end_step(self, accepted_tokens: int, drafting_seconds: float) -> None:
        if self._is_speculative:
            self.speculative += Work(1 + accepted_tokens, seconds=self.last_seconds + drafting_seconds)
        sheet = self._open_sheet
        sheet.tokens += accepted_tokens
        sheet.stream_seconds += drafting_seconds
        sheet.device_seconds += drafting_seconds
        self.timesheet = copy(sheet)

    def count_prompt(self, tokens: int, cached: int) -> None:
        self.prompt_tokens += tokens
        self.cached_tokens += cached

    @contextmanager
    def _booking(self, runs: Sequence[Run]) -> Iterator[None]:
        before = self._clocks()
        yield
        seconds, device, disk, missed = map(sub, self._clocks(), before)
        sheet, streams = self._open_sheet, sum(run.outputs == len(run.tokens) for run in runs)
        sheet.tokens += streams
        if prompt_tokens := sum(len(run.tokens) for run in runs if run.outputs < len(run.tokens)):
            sheet.prompt_tokens += prompt_tokens
            sheet.prompt_seconds += seconds
            sheet.shared_seconds += seconds if streams else 0
        elif streams:
            sheet.stream_seconds += seconds
            sheet.device_seconds += device
            sheet.disk_seconds += disk
            sheet.lone_tokens += sum(run.outputs for run in runs)
            sheet.missed_bytes += missed

    def _clocks(self) -> tuple[float, float, float, int]:
        kernels = self._kernels
        device, disk = (kernels.backend.busy_seconds, kernels.supply.waited_seconds) if kernels else (0, 0)
        return time.perf_counter(), device, disk, self._missed_bytes()

    def _missed_bytes(self) -> int:
        return self._kernels.supply.misses.bytes if self._kernels else 0
