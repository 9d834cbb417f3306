"""The SSD tier: keeps the folder within its quota, and reads and writes on threads of its own."""

import shutil
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from edgeserve.kv import vault
from edgeserve.kv.index import Index, Tier
from edgeserve.kv.reuse import History
from edgeserve.kv.vault import Bytes, Vault

FREE_SPACE_FLOOR_BYTES = 5 * 10**9
_READERS = 3
_SECONDS_BETWEEN_SCANS = 30


class Disk:
    def __init__(self, index: Index, quota_bytes: int) -> None:
        self.vault, self._index, self._quota_bytes = Vault(), index, quota_bytes
        self.sizes = index.sizes[Tier.SSD]
        self.writes: dict[bytes, Future[None]] = {}
        self.reads: dict[bytes, tuple[int, Future[Bytes | None]]] = {}
        self._writer, self._readers = ThreadPoolExecutor(1), ThreadPoolExecutor(_READERS)
        self._folder_stamp, self._scan_at = 0, 0.0
        self._see_others_changes()
        self._make_room()

    def close(self) -> None:
        self._writer.shutdown()
        self._readers.shutdown()

    def write(self, name: bytes, page: Bytes) -> None:
        """Unless it is worth less than all that it would evict."""
        self._see_others_changes()
        self._index.add(Tier.SSD, name, vault.size_on_disk(len(page)))
        self._make_room()
        if name in self.sizes:
            self.writes[name] = self._writer.submit(self._change_folder, self.vault.write, name, page)

    def collect_written(self) -> list[bytes]:
        """A full or failing disk stops the saving, and nothing else."""
        done = {name: self.writes.pop(name) for name, write in list(self.writes.items()) if write.done()}
        for name, write in done.items():
            if write.exception():
                self._index.remove(Tier.SSD, name)
        return [name for name in done if name in self.sizes]

    def finish_writing(self) -> None:
        self._writer.submit(int).result()

    def start_reading(self, name: bytes, spent: Bytes | None) -> None:
        self.reads[name] = self.sizes[name], self._readers.submit(self.vault.read, name, self.sizes[name], spent)

    def reading_bytes(self) -> int:
        return sum(size for size, _ in self.reads.values())

    def drop_reads(self, but: Collection[bytes] = ()) -> None:
        wait([self.reads.pop(name)[1] for name in list(self.reads) if name not in but])

    def mark_used(self, names: Iterable[bytes]) -> None:
        self._writer.submit(self.vault.mark_used, [name for name in names if name in self.sizes])

    def evict(self, name: bytes) -> None:
        self._writer.submit(self._change_folder, self.vault.delete, name)
        self._index.remove(Tier.SSD, name)

    def _make_room(self) -> None:
        try:
            free = shutil.disk_usage(self.vault.folder.parent).free
        except OSError:
            free = 0
        written = self._index.bytes[Tier.SSD] - sum(self.sizes.get(name, 0) for name in self.writes)
        limit = min(self._quota_bytes, written + free - FREE_SPACE_FLOOR_BYTES)
        for name in self._index.victims(Tier.SSD, limit, time.time()):
            self.evict(name)

    def _see_others_changes(self) -> None:
        """Other models' engines write to the same folder, under the same quota."""
        if time.monotonic() < self._scan_at or self._folder_stamp == (stamp := self._stamp()):
            return
        self._folder_stamp, self._scan_at = stamp, time.monotonic() + _SECONDS_BETWEEN_SCANS
        self.finish_writing()
        files = {file.name: file for file in vault.stored_files()}
        for name in self.sizes.keys() - files.keys():
            self._index.remove(Tier.SSD, name)
        for name in files.keys() - self.sizes.keys():
            self._index.describe(name, 1, History.INHERITED, files[name].used_at)
            self._index.add(Tier.SSD, name, files[name].size)
        for name, file in files.items():
            self._index.used_elsewhere(name, file.used_at)

    def _change_folder(self, change: Callable[..., None], *arguments: object) -> None:
        undisturbed = self._folder_stamp == self._stamp()
        change(*arguments)
        if undisturbed:
            self._folder_stamp = self._stamp()

    def _stamp(self) -> int:
        try:
            return self.vault.folder.stat().st_mtime_ns
        except OSError:
            return -1
