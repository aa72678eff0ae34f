"""Detection of the host's usable cores, cache sizes and free memory."""

import os
from types import SimpleNamespace

import psutil
import pytest

from quantlane.devices import get_device
from quantlane.devices.cpu.host import get_total_cache_bytes, get_usable_core_count
from quantlane.devices.cpu.memory import get_free_host_bytes
from quantlane.ops import bandwidth

CGROUP_ROOT = "sys/fs/cgroup/"
SIBLINGS_PATH = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"


@pytest.mark.parametrize(
    ("cpu_count", "files", "expected"),
    [
        (64, {}, 64),
        (4, {}, 4),
        (64, {CGROUP_ROOT + "cpu.max": "400000 100000"}, 4),
        (2, {CGROUP_ROOT + "cpu.max": "400000 100000"}, 2),
        (64, {CGROUP_ROOT + "cpu.max": "250000 100000"}, 2),
        (64, {CGROUP_ROOT + "cpu.max": "50000 100000"}, 1),
        (64, {CGROUP_ROOT + "cpu.max": "max 100000"}, 64),
        (64, {CGROUP_ROOT + "cpu.max": "0 0"}, 64),
        (
            64,
            {CGROUP_ROOT + "cpu/cpu.cfs_quota_us": 300, CGROUP_ROOT + "cpu/cpu.cfs_period_us": 100},
            3,
        ),
        (
            64,
            {CGROUP_ROOT + "cpu/cpu.cfs_quota_us": -1, CGROUP_ROOT + "cpu/cpu.cfs_period_us": 100},
            64,
        ),
        (64, {"proc/self/cgroup": "0::/pod/box", CGROUP_ROOT + "pod/cpu.max": "600 100"}, 6),
        (8, {SIBLINGS_PATH.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}, 4),
    ],
)
def test_core_count_respects_affinity_quota_and_smt(
    cpu_count, files, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cpu_count)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert get_usable_core_count(tmp_path) == expected


@pytest.mark.parametrize(
    ("system", "physical_count", "affinity_count", "expected"),
    [("darwin", 8, 2, 8), ("win32", 8, 16, 8), ("win32", 8, 2, 2), ("win32", None, 16, 16)],
)
def test_core_count_uses_physical_cores_on_macos_and_windows(
    system, physical_count, affinity_count, expected, tmp_path, monkeypatch
):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 16 if logical else physical_count)
    monkeypatch.setattr(
        psutil.Process, "cpu_affinity", lambda _: range(affinity_count), raising=False
    )
    monkeypatch.setattr("quantlane.devices.cpu.host.sys", SimpleNamespace(platform=system))
    assert get_usable_core_count(tmp_path) == expected


@pytest.mark.parametrize(
    ("system", "limit", "expected"),
    [("linux", "max", 1000), ("linux", "500", 500), ("win32", "", 1000), ("darwin", "", 6000)],
)
def test_free_host_bytes_respects_platform_and_cgroup_limit(
    system, limit, expected, tmp_path, monkeypatch
):
    assert 0 < get_free_host_bytes() < 1 << 50
    memory = SimpleNamespace(total=8000, wired=2000, available=900)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=100))
    monkeypatch.setattr("quantlane.devices.cpu.memory.sys", SimpleNamespace(platform=system))
    (tmp_path / CGROUP_ROOT).mkdir(parents=True)
    (tmp_path / CGROUP_ROOT / "memory.max").write_text(f"{limit}\n")
    assert get_free_host_bytes(tmp_path) == expected


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity masks")
def test_affinity_sets_default_thread_count_and_allows_oversubscription(python):
    python.run("""
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        assert get_device("cpu").thread_pool.thread_count == 1
        ql.set_num_threads(8)
        for _ in range(100):
            check_matmul()
    """)


def test_total_cache_bytes_counts_shared_cache_once(tmp_path):
    assert get_total_cache_bytes(tmp_path) == 0
    for cpu in range(4):
        caches = [(2, cpu, "2048K"), (3, f"{cpu & 2}-{cpu | 1}", "307200K"), (4, cpu, "")]
        for index, values in enumerate(caches):
            cache_directory = tmp_path / f"sys/devices/system/cpu/cpu{cpu}/cache/index{index}"
            cache_directory.mkdir(parents=True)
            for name, value in zip(("level", "shared_cpu_list", "size"), values):
                (cache_directory / name).write_text(f"{value}\n")
    assert get_total_cache_bytes(tmp_path) == (4 * 2 + 2 * 300) << 20


@pytest.mark.parametrize(
    ("cache_mib", "expected_mib"), [(0, 512), (32, 512), (332, 1328), (2304, 4096)]
)
def test_bandwidth_working_set_exceeds_cache_size(cache_mib, expected_mib, monkeypatch):
    monkeypatch.setattr(bandwidth, "get_total_cache_bytes", lambda: cache_mib << 20)
    assert bandwidth.get_working_set_bytes(get_device("cpu")) == expected_mib << 20
