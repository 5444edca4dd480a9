"""The cores and memory available to this process, within the limits of its cgroups."""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")


def get_core_count() -> int:
    """Return the number of cores that the CPU affinity and the cgroup quotas allow."""
    return min([os.process_cpu_count() or 1, *_read_cpu_quotas()])


@functools.cache
def get_memory_limit() -> int:
    """Return the physical memory or the lowest cgroup limit in bytes, whichever is smaller."""
    import psutil

    limits = [psutil.virtual_memory().total]
    for cgroup in _iter_cgroups("memory"):
        limits += _read_integers(cgroup, "memory.max", "memory.limit_in_bytes")
    return min(limits)


@functools.cache
def _read_cpu_quotas() -> list[int]:
    """Return the quota of each cgroup that has one, rounded up to whole cores."""
    quotas = []
    for cgroup in _iter_cgroups("cpu"):
        match _read_integers(cgroup, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                quotas.append(math.ceil(quota / period))
    return quotas


def _iter_cgroups(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroups (version 1 or 2) and of their ancestors.

    SLURM sets its limits on an ancestor.
    """
    for line in _read_optional_file(CGROUP_MEMBERSHIP_FILE).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            cgroup = PurePosixPath(path.lstrip("/"))
            for ancestor in (cgroup, *cgroup.parents):
                yield CGROUP_ROOT / controllers / ancestor


def _read_integers(cgroup: Path, *file_names: str) -> list[int]:
    """Return the integers in `file_names`, omitting "max" and -1, which mean unlimited."""
    tokens = (token for name in file_names for token in _read_optional_file(cgroup / name).split())
    return [int(token) for token in tokens if token.isdigit()]


def _read_optional_file(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
