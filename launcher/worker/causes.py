"""Why a child failed."""

import re
import signal
from pathlib import Path

from ..store.logs import tail
from ..store.records import Cause

_OUT_OF_MEMORY = re.compile(
    r"RESOURCE_EXHAUSTED|MemoryError|CUDA_ERROR_OUT_OF_MEMORY|CUDA out of memory|std::bad_alloc"
)


def kernel_oom_kills() -> int:
    try:
        return sum(map(int, re.findall(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.M)))
    except OSError:
        return 0


def explain_exit(status: int, log: Path, log_start: int, oom_kills_before: int) -> tuple[Cause, str]:
    # A shell reports a signal as 128 plus its number.
    if status in (-signal.SIGKILL, 128 + signal.SIGKILL) and kernel_oom_kills() > oom_kills_before:
        return Cause.OOM, "killed by the kernel, out of host memory"
    how = f"exited with status {status}" if status > 0 else f"ended by signal {-status} ({signal.strsignal(-status)})"
    if _OUT_OF_MEMORY.search("\n".join(tail(log, 20, log_start))):
        return Cause.OOM, f"ran out of memory and {how}"
    return Cause.FAILED, how
