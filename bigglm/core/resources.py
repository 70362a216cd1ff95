"""The cores and memory that this process may use, under the limits of its control groups.

Docker, Kubernetes, systemd and Slurm set such limits, on the process's own group or on an ancestor.
"""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

lazy import psutil

_MEMBERSHIP_FILE, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


@functools.cache
def get_memory_limit() -> int:
    """Return the physical memory in bytes, or the lowest control group limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    for directory in _iterate_group_directories("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):  # absent, or "max" for no limit
                limits.append(int((directory / name).read_text()))
    return min(limits)


def get_core_count() -> int:
    """Return the number of cores in the affinity mask, or the CPU quota rounded up if lower."""
    return min([os.process_cpu_count() or 1, *map(math.ceil, _read_cpu_quotas())])


@functools.cache
def _read_cpu_quotas() -> list[float]:
    """Return the quota, in cores, of each control group that has one."""
    quotas = []
    for directory in _iterate_group_directories("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # absent, or "max" for no quota
                text = " ".join((directory / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    quotas.append(quota / period)
    return quotas


def _iterate_group_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of the process's group and its ancestors, in cgroup v1 and v2.

    Some may not exist: a container often has its own group mounted as the root.
    """
    try:
        memberships = _MEMBERSHIP_FILE.read_text().splitlines()
    except OSError:  # not Linux
        return
    for membership in memberships:
        _, controllers, group_name = membership.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = _CGROUP_ROOT / controller if controllers else _CGROUP_ROOT
            group = PurePosixPath(group_name.lstrip("/"))
            yield from (mount / path for path in (group, *group.parents))
