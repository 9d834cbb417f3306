"""How much memory there is, on the machine and within a container's limit."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

# What is left free for the owner's programs: a share of the memory that they do not use, within these limits.
RESERVE_SHARE, LEAST_RESERVE_BYTES, MOST_RESERVE_BYTES = 0.1, 500 * 10**6, 4 * 10**9
# Each is what the process holds when idle, and room for the text of requests.
DAEMON_BYTES, TEMPLATE_BYTES = 125 * 10**6, 40 * 10**6


@dataclass(frozen=True)
class SystemMemory:
    total_bytes: int
    # Free, or held only as a cache of files.
    available_bytes: int

    def reserve_bytes(self, held_bytes: int) -> int:
        # A small container could not spare the usual least.
        least = min(LEAST_RESERVE_BYTES, self.total_bytes // 8)
        return min(max(int((self.available_bytes + held_bytes) * RESERVE_SHARE), least), MOST_RESERVE_BYTES)

    def room_bytes(self, held_bytes: int) -> int:
        """What our processes, which now hold `held_bytes`, may hold in all and still leave the owner's reserve."""
        return max(0, self.available_bytes + held_bytes - self.reserve_bytes(held_bytes))


@dataclass(frozen=True)
class _Version:
    limits: tuple[str, ...]
    usage: str
    # The keys of memory.stat that count the cache of files. Shared memory is in neither.
    reclaimable: tuple[str, ...]


_V1 = _Version(("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))
_V2 = _Version(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"))


def system_memory(root: Path = Path("/")) -> SystemMemory:
    """`root` is where /proc and /sys are looked for."""
    machine = psutil.virtual_memory()
    total, available = machine.total, machine.available
    for folder, version in _control_groups(root):
        with suppress(OSError, ValueError, LookupError):
            limits = [(folder / name).read_text().strip() for name in version.limits]
            limit = min(machine.total if text == "max" else int(text) for text in limits)
            if limit < machine.total:
                total = min(total, limit)
                available = min(available, max(0, limit - _used_bytes(folder, version)))
    return SystemMemory(total, available)


def usable_bytes(memory: int | None, held_bytes: int = 0) -> int:
    """What a plan may count on now for its engine, given `--memory` and what our processes already hold.

    The daemon and the template process are taken off already. Below 0 if even they do not fit.
    """
    room = system_memory().room_bytes(held_bytes)
    return (room if memory is None else min(room, memory)) - server_bytes(models=1)


def server_bytes(models: int) -> int:
    """What is set aside for our processes other than the engines."""
    return DAEMON_BYTES + models * TEMPLATE_BYTES


def _used_bytes(folder: Path, version: _Version) -> int:
    counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    return max(0, int((folder / version.usage).read_text()) - sum(int(counts[key]) for key in version.reclaimable))


@cache
def _control_groups(root: Path) -> list[tuple[Path, _Version]]:
    """Ours and those above it, since each may set a limit. A container sees its own as the top one."""
    try:
        memberships = (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []
    return [group for line in memberships for group in _groups_of(line, root / "sys/fs/cgroup")]


def _groups_of(membership: str, mount: Path) -> Iterator[tuple[Path, _Version]]:
    _, controllers, name = membership.split(":", 2)
    if not controllers or "memory" in controllers.split(","):
        top, version = (mount / "memory", _V1) if controllers else (mount, _V2)
        own = PurePosixPath(name.lstrip("/"))
        yield from ((top / part, version) for part in (own, *own.parents) if (top / part / version.usage).exists())
