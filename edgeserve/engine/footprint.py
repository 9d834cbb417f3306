"""How much of the engine's memory is left for experts."""

import sys

import psutil

from edgeserve.engine.records import MemoryLimit
from edgeserve.sizes import describe_bytes
from experts.store.files import StoreFault

# For what Python and llama.cpp allocate between two reviews, such as a long prompt's tokens.
_SLACK_BYTES = 32 << 20


class Footprint:
    """The process is what it holds for good, plus buffers that are touched bit by bit, plus the expert cache."""

    def __init__(self, limit: MemoryLimit) -> None:
        self.limit = limit
        self._process = psutil.Process()
        self._fixed_bytes = 0

    def resident_bytes(self) -> int:
        return self._process.memory_info().rss

    def settle(self) -> None:
        """Call while the buffers and the cache are untouched."""
        self._fixed_bytes = self.resident_bytes()

    def room(self, buffers_so_far: int, buffers_next: int, cache_bytes: int, least_cache_bytes: int) -> int:
        """For the cache. The buffers' figures are upper bounds: until now, and until the next review."""
        fixed = max(self._fixed_bytes, self.resident_bytes() - cache_bytes - buffers_so_far)
        taken, (target, bound) = fixed + buffers_next + _SLACK_BYTES, (self.limit.target_bytes, self.limit.bound_bytes)
        self.require(taken + least_cache_bytes)
        return min(limit for limit in (target, bound, sys.maxsize) if limit is not None) - taken

    def require(self, needed_bytes: int) -> None:
        if self.limit.bound_bytes is not None and (excess := needed_bytes - self.limit.bound_bytes) > 0:
            raise StoreFault(
                f"The model needs {describe_bytes(excess)} more than --memory allows: raise it, or lower --context."
            )
