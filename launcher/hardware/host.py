"""The CPUs and memory that this process may use, within a container's limits."""

import math
import os
import platform
import zlib
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def cpu_count() -> int:
    cores = len(os.sched_getaffinity(0))
    match _limit("cpu.max"):
        case [quota, period] if quota.isdigit():
            return min(cores, math.ceil(int(quota) / int(period)))
    return cores


def cpu_kind() -> str:
    """A name that is equal on machines whose CPUs can run each other's compiled code."""
    with Path("/proc/cpuinfo").open() as file:
        features = next((line for line in file if line.startswith(("flags", "Features"))), "")
    return f"{platform.machine()}-{zlib.crc32(features.encode()):08x}"


def memory_mib() -> int:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([total, *(int(limit) for limit in _limit("memory.max") if limit.isdigit())]) // 2**20


def _limit(name: str) -> list[str]:
    """The words in one of the cgroup's limit files, or none if there is no such file."""
    try:
        return (_CGROUP / name).read_text().split()
    except OSError:
        return []
