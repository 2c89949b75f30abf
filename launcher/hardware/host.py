"""The CPUs and memory that this process may use, within a container's limits."""

import math
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def cpu_count() -> int:
    cores = len(os.sched_getaffinity(0))
    match _limit("cpu.max"):
        case [quota, period] if quota.isdigit():
            return min(cores, math.ceil(int(quota) / int(period)))
    return cores


def memory_mib() -> int:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([total, *(int(limit) for limit in _limit("memory.max") if limit.isdigit())]) // 2**20


def _limit(name: str) -> list[str]:
    try:
        return (_CGROUP / name).read_text().split()
    except OSError:
        return []
