"""Two paired daemons, each in a network namespace, with a disk and a share of memory that can be taken from it."""

import ctypes
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.soak.records import Census
from edgeserve.daemon.access.token import TOKEN
from edgeserve.engine.records import WORKER_BYTES
from edgeserve.kv.disk import FREE_SPACE_FLOOR_BYTES
from edgeserve.placement.costs.footprint import buffer_bytes, kv_bytes, process_bytes
from edgeserve.placement.memory.machine import server_bytes
from edgeserve.placement.records import Wishes
from edgeserve.placement.shape.reading import read_shape
from tests.api.daemons import eventually
from tests.support.lan import Lan, measured, pair

CONTEXT_TOKENS, CACHE_BYTES, SECONDS_TO_UNLOAD = 8192, 500 * 10**6, 10
# Of a model's experts, beside its full context, when a node runs both models alone.
RESIDENT_SHARE = 0.25
_CROWDED = Path(__file__).parents[2] / "tests/daemon/crowded.py"
_CLONE_NEWNS = 0x20000


class Node:
    """Its home is a tmpfs, and it is told how much memory is free. So this machine's own never run out."""

    def __init__(self, lan: Lan, name: str, bound_bytes: int, disk_bytes: int, *arguments: object) -> None:
        self.name, self.bound_bytes, self._disk_bytes, self.host = name, bound_bytes, disk_bytes, lan.host(name)
        self.home, self._log, self._room = self.host.home, lan.folder / f"{name}.log", lan.folder / f"{name}.room"
        self.home.command = (*self.home.prefix, sys.executable, _CROWDED)
        self.home.env["ROOM_FILE"] = str(self._room)
        self._arguments = [*arguments, "--context", CONTEXT_TOKENS, "--memory", f"{bound_bytes}B"]
        self._arguments += ["--cache", f"{CACHE_BYTES}B", "--unload-after", f"{SECONDS_TO_UNLOAD}s"]
        self.home.path.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={disk_bytes}", name, self.home.path], check=True)
        lan.callback(subprocess.run, ["umount", "--lazy", self.home.path])
        self._leave(2 * bound_bytes)
        self.start()

    def start(self) -> None:
        with self._log.open("a") as log:
            self.daemon = self.home.up(*self._arguments, stderr=log)

    def tell(self, action: str, **body: object) -> bool:
        """As its owner. Whether that was done."""
        owner = {"Authorization": f"Bearer {(self.home.path / TOKEN).read_text()}"}
        return self.daemon.http.post(f"/edgeserve/{action}", json=body, headers=owner, timeout=None).is_success

    def family(self) -> list[psutil.Process]:
        """Without the kernel compiler, which no bound counts."""
        found = []
        for process in self.home.processes():
            with suppress(psutil.Error):
                found += [] if "experts.kernels.compiler" in process.cmdline() else [process]
        return found

    def census(self) -> Census:
        rows = [(0, 0, 0, 0)]
        for process in self.family():
            with suppress(psutil.Error):
                rows.append((process.memory_info().rss, process.num_fds(), process.num_threads(), 1))
        return Census(*map(sum, zip(*rows, strict=True)))

    def logs(self) -> str:
        paths = [self._log, *self.home.path.glob("*.log*")]
        return "".join(f"==> {path.name}\n{path.read_text(errors='replace')}" for path in paths)

    @contextmanager
    def short_of_memory(self, share: float) -> Iterator[None]:
        """Other programs leave it this share of its bound."""
        self._leave(int(share * self.bound_bytes))
        yield
        self._leave(2 * self.bound_bytes)

    @contextmanager
    def with_full_disk(self) -> Iterator[None]:
        # It fails if the disk has been written to meanwhile.
        eventually(lambda: self._resize(shutil.disk_usage(self.home.path).used))
        yield
        assert self._resize(self._disk_bytes)

    def _resize(self, size_bytes: int) -> bool:
        command = ["mount", "-o", f"remount,size={size_bytes}", str(self.home.path)]
        return not subprocess.run(command, capture_output=True).returncode

    def _leave(self, size_bytes: int) -> None:
        (draft := self._room.with_suffix(".next")).write_text(str(size_bytes))
        draft.replace(self._room)


def start_pair(lan: Lan, model: Path, other: Path, flags: Sequence[str]) -> tuple[Node, Node]:
    """Ash has `model`, and gives half of its layers to birch, which has `other`. Call it before starting threads."""
    # Mounts that end with this process, however that ends.
    if ctypes.CDLL(None).unshare(_CLONE_NEWNS):
        sys.exit("Cannot run: only root can make mount namespaces.")
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    bound = server_bytes(models=2) + WORKER_BYTES + _least_bytes(model) + _least_bytes(other)
    # Only what is written takes memory: at most the cache, and a copy of each model.
    disk = FREE_SPACE_FLOOR_BYTES + 2 * (CACHE_BYTES + model.stat().st_size + other.stat().st_size)
    layers = read_shape(model).layers
    ash = Node(lan, "ash", bound, disk, model, "--split", f"birch:{layers // 2}-{layers - 1}", *flags)
    birch = Node(lan, "birch", bound, disk, other, *flags)
    pair(ash.daemon, birch.daemon)
    measured(ash.daemon, birch.daemon)
    return ash, birch


def _least_bytes(model: Path) -> int:
    shape, wishes = read_shape(model), Wishes()
    context = kv_bytes(shape, wishes, CONTEXT_TOKENS) + buffer_bytes(shape, wishes, CONTEXT_TOKENS)
    return process_bytes(shape) + shape.trunk_bytes + context + int(RESIDENT_SHARE * shape.expert_bytes)
