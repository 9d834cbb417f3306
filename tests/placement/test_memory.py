import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeserve.placement.memory.machine import SystemMemory, server_bytes, system_memory, usable_bytes
from edgeserve.sizes import byte_count, describe_bytes

GB = 10**9
V1_STAT = f"cache 9\ntotal_active_file {GB // 2}\ntotal_inactive_file {GB // 2}\ntotal_shmem 7\n"
V2_STAT = f"file {2 * GB}\nshmem {GB}\nactive_file {GB // 2}\ninactive_file {GB // 2}\n"


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    memory = psutil.virtual_memory()._replace(total=32 * GB, available=20 * GB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)


def v1(limit):
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": 3 * GB, "memory.stat": V1_STAT}


def v2(limit, high="max"):
    return {"memory.max": limit, "memory.high": high, "memory.current": 3 * GB, "memory.stat": V2_STAT}


@pytest.mark.parametrize(
    ("membership", "groups", "total", "available"),
    [
        ("0::/", {"": v2(4 * GB)}, 4, 2),
        ("0::/", {"": v2("max")}, 32, 20),
        ("0::/", {"": v2(8 * GB, high=4 * GB)}, 4, 2),
        ("0::/", {"": v2(30 * GB)}, 30, 20),
        ("0::/user.slice/app", {"user.slice": v2(4 * GB), "user.slice/app": v2("max")}, 4, 2),
        ("4:memory:/docker/abc\n3:cpu,cpuacct:/\n0::/", {"memory": v1(4 * GB)}, 4, 2),
        ("4:memory:/job", {"memory": v1(2**63 - 4096), "memory/job": v1(4 * GB)}, 4, 2),
        ("0::/", {}, 32, 20),
    ],
)
def test_a_containers_limit_counts_and_its_file_cache_is_available(tmp_path, membership, groups, total, available):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(membership + "\n")
    for group, files in groups.items():
        (folder := tmp_path / "sys/fs/cgroup" / group).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_text(f"{content}".strip() + "\n")
    assert system_memory(tmp_path) == SystemMemory(total * GB, available * GB)


def test_a_system_without_control_groups(tmp_path):
    assert system_memory(tmp_path) == SystemMemory(32 * GB, 20 * GB)


def test_what_we_hold_counts_as_room_and_the_server_comes_out_of_the_bound():
    assert SystemMemory(32 * GB, 20 * GB).room_bytes(0) == SystemMemory(32 * GB, 5 * GB).room_bytes(15 * GB) == 18 * GB
    assert usable_bytes(GB // 2) == GB // 2 - server_bytes(models=1)


@pytest.mark.parametrize("text", ["8GB", "8gb", " 8 GB ", "8G", "8000 MB", "8.0gB", "8000000000", "8\u00a0GB"])
def test_sizes_as_people_type_them(text):
    assert byte_count(text) == 8 * GB


def test_binary_units():
    assert byte_count("1.5GiB") == byte_count("1536Mi") == 3 * 2**29


@pytest.mark.parametrize("text", ["", "8", "8000", "1,5,5GB", "-1GB", "8 gags", "8Gbit", "50%", "1e9", "nan"])
def test_an_unclear_size_is_refused(text):
    with pytest.raises(ValueError, match="such as 8GB"):
        byte_count(text)


@given(st.integers(1000, 10**14))
def test_a_figure_that_is_rounded_up_is_enough_when_typed_back(size):
    assert size <= byte_count(describe_bytes(size, round_up=True)) <= 1.1 * size
