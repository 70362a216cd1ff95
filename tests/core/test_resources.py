"""Memory limits and CPU quotas of control groups, on simulated cgroup file systems."""

import os

import psutil
import pytest

import bigglm
from bigglm.core import resources

PHYSICAL_BYTES = psutil.virtual_memory().total
JOB = "system.slice/slurm/job_7"


@pytest.fixture
def simulate_cgroups(tmp_path, monkeypatch):
    def clear_caches():
        resources.get_memory_limit.cache_clear()
        resources._read_cpu_quotas.cache_clear()

    def write_files(membership, files):
        if membership is not None:
            (tmp_path / "membership").write_text(membership + "\n")
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        clear_caches()

    monkeypatch.setattr(resources, "_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    yield write_files
    clear_caches()


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (None, {}, PHYSICAL_BYTES),
        ("0::/", {"memory.max": "max"}, PHYSICAL_BYTES),
        ("0::/", {"memory.max": 5000}, 5000),
        (f"0::/{JOB}", {f"{JOB}/memory.max": 5000, f"{JOB}/memory.high": 4000}, 4000),
        (f"0::/{JOB}/step_0", {f"{JOB}/memory.max": 5000, f"{JOB}/step_0/memory.max": "max"}, 5000),
        ("0::/other", {f"{JOB}/memory.max": 5000}, PHYSICAL_BYTES),
        (f"4:memory:/{JOB}\n0::/", {f"memory/{JOB}/memory.limit_in_bytes": 5000}, 5000),
        ("4:memory:/docker/a:b", {"memory/memory.limit_in_bytes": 5000}, 5000),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, PHYSICAL_BYTES),
    ],
)
def test_memory_limit_is_the_lowest_of_all_ancestors(simulate_cgroups, membership, files, expected):
    simulate_cgroups(membership, files)
    assert resources.get_memory_limit() == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (None, {}, 64),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "12800000 100000"}, 64),
        (f"0::/{JOB}/step_0", {f"{JOB}/cpu.max": "400000 100000"}, 4),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 64),
        ("2:cpu,cpuacct:/pod", {"cpu/cpu.cfs_quota_us": 200, "cpu/cpu.cfs_period_us": 100}, 2),
    ],
)
def test_default_thread_count_respects_the_cpu_quota(simulate_cgroups, membership, files, expected):
    simulate_cgroups(membership, files)
    assert bigglm.Control().thread_count == expected
    assert bigglm.Control(threads=7).thread_count == 7
