"""Pages outside the engine's KV cache: in RAM and on SSD, within the memory that they are given. For one thread."""

import logging
import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import wait
from contextlib import AbstractContextManager, suppress
from typing import Protocol

from edgeserve.kv.disk import Disk
from edgeserve.kv.index import Index, Tier
from edgeserve.kv.reuse import History
from edgeserve.kv.vault import Bytes

_MOST_RAM_BYTES = 8 * 10**9
# From a disk this fast, a copy in RAM saves too little to be worth its memory.
_FAST_BYTES_PER_S = 500e6
_FIRST_RATES = {Tier.RAM: 4e9, Tier.SSD: 1e9}
_log = logging.getLogger(__name__)


class Memory(Protocol):
    """The engine's budget, which pages share with the experts."""

    def spare_bytes(self) -> int: ...
    def set_aside(self, size_bytes: int) -> bool: ...


class Tiers(AbstractContextManager["Tiers"]):
    def __init__(self, quota_bytes: int, transit_bytes: int, memory: Memory) -> None:
        self._transit_bytes, self._memory = transit_bytes, memory
        self.index, self._rates = Index(), dict(_FIRST_RATES)
        self._in_ram: dict[bytes, Bytes] = {}
        # The page last restored from disk. The next is read over it, since fresh memory is slow to get.
        self._spent: Bytes | None = None
        self._aside_bytes = self._reserved_bytes = 0
        self._disk: Disk | None = None
        try:
            self._disk = Disk(self.index, quota_bytes) if quota_bytes else None
        except OSError as error:
            _log.warning("Pages are not saved to disk: %s", error)
        self.naming_key = self._disk.vault.naming_key if self._disk else secrets.token_bytes(32)

    def __exit__(self, *_: object) -> None:
        if self._disk:
            self._disk.close()

    def restore_seconds(self, name: bytes) -> float | None:
        return next((sizes[name] / self._rates[t] for t, sizes in self.index.sizes.items() if name in sizes), None)

    def touch(self, worths: Mapping[bytes, float]) -> None:
        """A request has the text of the pages with these names."""
        for name, worth in worths.items():
            self.index.touch(name, time.time(), worth)
        if self._disk:
            self._disk.mark_used(worths)
        # A disk that was once slow would else never be read, and so never be timed, again.
        self._rates[Tier.SSD] *= 1.05 if self._rates[Tier.SSD] < _FIRST_RATES[Tier.SSD] else 1

    def can_take(self, size: int) -> bool:
        """Waits for writes if need be. False if a page of this size has nowhere to go."""
        if not self._disk and size > self._ram_limit():
            return False
        self._trim(size)
        while self._disk and self._disk.writes and self._held_bytes() + size > self._ram_limit() + self._transit_bytes:
            wait(list(self._disk.writes.values())[:1])
            self._trim(size)
        return self._set_aside(size)

    def put(self, name: bytes, page: Bytes, worth: float, history: History) -> None:
        """After `can_take`."""
        self.index.describe(name, worth, history, time.time())
        self._in_ram[name] = page
        self.index.add(Tier.RAM, name, len(page))
        if self._disk:
            self._disk.write(name, page)

    def restore(
        self, names: Sequence[bytes], into_engine: Callable[[Bytes], bool], needed_bytes: Callable[[Bytes], int]
    ) -> bool:
        """Hands the first page over, and reads ahead for the others. One that is damaged or refused is dropped.

        One is only passed over if there is not the memory that `into_engine` needs for it.
        """
        name, start, page, disk = names[0], time.perf_counter(), self._in_ram.get(names[0]), self._disk
        tier = Tier.SSD if page is None else Tier.RAM
        if disk:
            self._read_ahead(disk, names)
        if disk and name in disk.reads:
            with suppress(OSError):
                page = self._spent = disk.reads.pop(name)[1].result()
        elif page is None:
            return False
        if page is not None and (size := needed_bytes(page)) and not self._set_aside(size):
            return False
        if page is None or not into_engine(page):
            self._drop_from_ram([name])
            if disk:
                disk.evict(name)
            return False
        # A small page says little about the rate.
        weight, seconds = min(len(page) / self._transit_bytes, 0.5), time.perf_counter() - start
        self._rates[tier] = 1 / ((1 - weight) / self._rates[tier] + weight * seconds / len(page))
        return True

    def in_ram(self, name: bytes) -> Bytes | None:
        return self._in_ram.get(name)

    def has_room(self, size: int) -> bool:
        return self._set_aside(size)

    def reserve(self, size: int) -> bool:
        """Memory for pages on their way to or from a peer, until it is released."""
        if granted := self._set_aside(size):
            self._reserved_bytes += size
        return granted

    def release(self, size: int) -> None:
        self._reserved_bytes -= size

    def is_writing(self) -> bool:
        self._trim(0)
        return bool(self._disk and self._disk.writes)

    def finish_writing(self) -> None:
        if self._disk:
            self._disk.finish_writing()

    def settle(self) -> None:
        """Between batches: gives up the pages in RAM that are written, or whose memory the experts need."""
        self._spent = None
        if self._in_ram:
            self._trim(0)
        self._give_back_beyond(self._held_bytes() + self._transit_bytes)

    def rest(self) -> None:
        """Also gives up the room that was set aside for pages in transit."""
        if self._disk:
            self._disk.drop_reads()
        self.settle()
        self._give_back_beyond(self._held_bytes())

    def clear(self) -> None:
        """Forgets every page. The files are for the daemon to remove, once all engines have done so."""
        self.finish_writing()
        self.rest()
        self._in_ram.clear()
        self.index.clear()

    def _trim(self, incoming_bytes: int) -> None:
        written, writing = (self._disk.collect_written(), self._disk.writes) if self._disk else ([], {})
        if self._rates[Tier.SSD] >= _FAST_BYTES_PER_S:
            self._drop_from_ram(written)
        if len(self._in_ram) > len(writing):
            self._drop_from_ram(self.index.victims(Tier.RAM, self._ram_limit() - incoming_bytes, time.time(), writing))

    def _drop_from_ram(self, names: Iterable[bytes]) -> None:
        for name in names:
            self._in_ram.pop(name, None)
            self.index.remove(Tier.RAM, name)

    def _read_ahead(self, disk: Disk, names: Sequence[bytes]) -> None:
        disk.drop_reads(but=names)
        for name in names:
            if (size := disk.sizes.get(name)) and name not in self._in_ram and name not in disk.reads:
                if (name != names[0] and disk.reading_bytes() + size > self._transit_bytes) or not self._set_aside(
                    size
                ):
                    break
                disk.start_reading(name, self._spent)
                self._spent = None
        self._spent = None

    def _set_aside(self, more_bytes: int) -> bool:
        """It only grows while there is work, or each page would resize the expert cache twice."""
        if (size := self._held_bytes() + more_bytes) > self._aside_bytes and self._memory.set_aside(size):
            self._aside_bytes = size
        return size <= self._aside_bytes

    def _give_back_beyond(self, size_bytes: int) -> None:
        if self._aside_bytes > size_bytes:
            self._aside_bytes = size_bytes
            self._memory.set_aside(size_bytes)

    def _ram_limit(self) -> int:
        return min(self._memory.spare_bytes() // 4, _MOST_RAM_BYTES)

    def _held_bytes(self) -> int:
        return self.index.bytes[Tier.RAM] + self._reserved_bytes + (self._disk.reading_bytes() if self._disk else 0)
