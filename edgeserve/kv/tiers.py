"""Pages outside the engine's KV cache: in RAM and on SSD. One thread calls it; others do the reading and writing."""

import logging
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, suppress
from typing import Protocol

from edgeserve.kv import vault
from edgeserve.kv.index import Index, Tier
from edgeserve.kv.reuse import History
from edgeserve.kv.vault import Bytes, Vault

FREE_SPACE_FLOOR_BYTES = 5 * 10**9
_MOST_RAM_BYTES = 8 * 10**9
_READERS = 3
# From a disk this fast, a copy in RAM saves too little to be worth its memory.
_FAST_BYTES_PER_S = 500e6
_FIRST_RATES = {Tier.RAM: 4e9, Tier.SSD: 1e9}
_SECONDS_BETWEEN_SCANS = 30
_log = logging.getLogger(__name__)


class Memory(Protocol):
    """The engine's budget, which pages share with the experts."""

    def spare_bytes(self) -> int: ...
    def set_aside(self, size_bytes: int) -> bool: ...


class Tiers(AbstractContextManager["Tiers"]):
    def __init__(self, quota_bytes: int, transit_bytes: int, memory: Memory) -> None:
        self._quota_bytes, self._transit_bytes, self._memory = quota_bytes, transit_bytes, memory
        self.index, self._rates = Index(), dict(_FIRST_RATES)
        self._in_ram: dict[bytes, Bytes] = {}
        self._writes: dict[bytes, Future[None]] = {}
        self._reads: dict[bytes, tuple[int, Future[Bytes | None]]] = {}
        self._writer, self._readers = ThreadPoolExecutor(1), ThreadPoolExecutor(_READERS)
        self._vault: Vault | None = None
        self._folder_stamp = self._aside_bytes = 0
        self._scan_at = 0.0
        try:
            self._vault = Vault() if quota_bytes else None
        except OSError as error:
            _log.warning("Pages are not saved to disk: %s", error)
        self.naming_key = self._vault.naming_key if self._vault else secrets.token_bytes(32)
        self._make_room_on_disk()

    def __exit__(self, *_: object) -> None:
        self._writer.shutdown()
        self._readers.shutdown()

    def restore_seconds(self, name: bytes) -> float | None:
        return next((sizes[name] / self._rates[t] for t, sizes in self.index.sizes.items() if name in sizes), None)

    def touch(self, worths: Mapping[bytes, float]) -> None:
        """A request has the text of the pages with these names."""
        now, on_disk = time.time(), []
        for name, worth in worths.items():
            self.index.touch(name, now, worth)
            on_disk += [name] * (name in self.index.sizes[Tier.SSD])
        if self._vault and on_disk:
            self._writer.submit(self._vault.mark_used, on_disk)
        # A disk that was once slow would else never be read, and so never be timed, again.
        self._rates[Tier.SSD] *= 1.05 if self._rates[Tier.SSD] < _FIRST_RATES[Tier.SSD] else 1

    def is_writing(self) -> bool:
        self._collect_writes()
        return bool(self._writes)

    def can_take(self, size: int) -> bool:
        """Waits for writes if need be. False if a page of this size has nowhere to go."""
        if not self._vault and size > self._ram_limit():
            return False
        self._trim(size)
        while self._writes and self._held_bytes() + size > self._ram_limit() + self._transit_bytes:
            wait(list(self._writes.values())[:1])
            self._trim(size)
        return self._set_aside(size)

    def put(self, name: bytes, page: Bytes, worth: float, history: History) -> None:
        """After `can_take`."""
        self.index.describe(name, worth, history, time.time())
        self._in_ram[name] = page
        self.index.add(Tier.RAM, name, len(page))
        if self._vault:
            self._see_others_changes()
            self.index.add(Tier.SSD, name, vault.size_on_disk(len(page)))
            self._make_room_on_disk()
            if name in self.index.sizes[Tier.SSD]:
                self._writes[name] = self._writer.submit(self._change_folder, self._vault.write, name, page)

    def restore(self, names: Sequence[bytes], into_engine: Callable[[Bytes], bool]) -> bool:
        """Hands the first page over, and reads ahead for the others. One that is damaged or refused is dropped."""
        name, start, page = names[0], time.perf_counter(), self._in_ram.get(names[0])
        tier = Tier.SSD if page is None else Tier.RAM
        self._read_ahead(names)
        if name in self._reads:
            with suppress(OSError):
                page = self._reads.pop(name)[1].result()
        elif page is None:
            return False
        if page is None or not into_engine(page):
            self._evict(Tier.RAM, [name])
            self._evict(Tier.SSD, [name])
            return False
        # A small page says little about the rate.
        weight, seconds = min(len(page) / self._transit_bytes, 0.5), time.perf_counter() - start
        self._rates[tier] = 1 / ((1 - weight) / self._rates[tier] + weight * seconds / len(page))
        return True

    def finish_writing(self) -> None:
        self._writer.submit(int).result()

    def settle(self) -> None:
        """Between batches: gives up the pages in RAM that are written, or that the experts need the memory of."""
        if self._in_ram:
            self._trim(0)
        self._give_back_beyond(self._held_bytes() + self._transit_bytes)

    def rest(self) -> None:
        """Also gives up the room that was set aside for pages in transit."""
        self._drop_reads(but=())
        self._trim(0)
        self._give_back_beyond(self._held_bytes())

    def clear(self) -> None:
        self.finish_writing()
        self._writes.clear()
        self._drop_reads(but=())
        self._in_ram.clear()
        self.index = Index()
        # So that whatever could not be removed is found again.
        self._folder_stamp = 0
        with suppress(OSError):
            vault.clear()

    def _trim(self, incoming_bytes: int) -> None:
        self._collect_writes()
        limit = self._ram_limit() - incoming_bytes
        if len(self._in_ram) > len(self._writes):
            self._evict(Tier.RAM, self.index.victims(Tier.RAM, limit, time.time(), spared=self._writes))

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
        return self.index.bytes[Tier.RAM] + sum(size for size, _ in self._reads.values())

    def _read_ahead(self, names: Sequence[bytes]) -> None:
        self._drop_reads(but=names)
        for name in names:
            size = self.index.sizes[Tier.SSD].get(name)
            if self._vault and size and name not in self._in_ram and name not in self._reads:
                ahead = sum(size for size, _ in self._reads.values())
                if (name != names[0] and ahead + size > self._transit_bytes) or not self._set_aside(size):
                    return
                self._reads[name] = size, self._readers.submit(self._vault.read, name, size)

    def _drop_reads(self, but: Sequence[bytes]) -> None:
        wait([self._reads.pop(name)[1] for name in list(self._reads) if name not in but])

    def _collect_writes(self) -> None:
        for name in [name for name, write in self._writes.items() if write.done()]:
            # A full or failing disk stops the saving. The page stays in RAM while there is room.
            if self._writes.pop(name).exception():
                self.index.remove(Tier.SSD, name)
            elif self._rates[Tier.SSD] >= _FAST_BYTES_PER_S:
                self._evict(Tier.RAM, [name])

    def _make_room_on_disk(self) -> None:
        if not self._vault:
            return
        self._see_others_changes()
        try:
            free = shutil.disk_usage(self._vault.folder.parent).free
        except OSError:
            free = 0
        unwritten = sum(len(page) for name, page in self._in_ram.items() if name in self._writes)
        limit = min(self._quota_bytes, self.index.bytes[Tier.SSD] - unwritten + free - FREE_SPACE_FLOOR_BYTES)
        self._evict(Tier.SSD, self.index.victims(Tier.SSD, limit, time.time()))

    def _see_others_changes(self) -> None:
        """Other models' engines write to the same folder, under the same quota."""
        if self._writes or time.monotonic() < self._scan_at or self._folder_stamp == (stamp := _stamp()):
            return
        self._scan_at = time.monotonic() + _SECONDS_BETWEEN_SCANS
        self._folder_stamp, files = stamp, {file.name: file for file in vault.stored_files()}
        for name in self.index.sizes[Tier.SSD].keys() - files.keys() - self._in_ram.keys():
            self.index.remove(Tier.SSD, name)
        for name in files.keys() - self.index.sizes[Tier.SSD].keys():
            self.index.describe(name, 1, History.INHERITED, files[name].used_at)
            self.index.add(Tier.SSD, name, files[name].size)

    def _change_folder(self, change: Callable[..., None], *arguments: object) -> None:
        undisturbed = self._folder_stamp == _stamp()
        change(*arguments)
        if undisturbed:
            self._folder_stamp = _stamp()

    def _evict(self, tier: Tier, names: Iterable[bytes]) -> None:
        for name in names:
            if tier is Tier.RAM:
                self._in_ram.pop(name, None)
            elif self._vault:
                self._writer.submit(self._change_folder, self._vault.delete, name)
            self.index.remove(tier, name)


def _stamp() -> int:
    try:
        return vault.folder().stat().st_mtime_ns
    except OSError:
        return -1
