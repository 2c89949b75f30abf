"""Why a child failed."""

import re
import signal
import tempfile
from pathlib import Path

from ..base.frozen import frozen
from ..base.logs import tail
from ..rules.failures import OUT_OF_HOST_MEMORY, OUT_OF_MEMORY, Diagnosis, diagnose
from ..store.notices import shortage
from ..store.records import Cause

_LINES_READ = 400
_TRIAL_BYTES = 64 * 1024
# Compiled on import, so that forked workers do not each compile it.
_OOM_KILLS = re.compile(r"^oom_kill (\d+)", re.M)


@frozen
class Failure:
    cause: Cause
    detail: str
    diagnosis: Diagnosis | None = None
    # The child saved a whole file of its work after it was told to stop.
    has_checkpoint: bool = False
    # The backend's time ran out before the task's own, and the child has saved work to go on from.
    is_pause: bool = False
    # The lane has settings that take less memory.
    can_lower: bool = False


def kernel_oom_kills() -> int:
    try:
        return sum(map(int, _OOM_KILLS.findall(Path("/proc/vmstat").read_text())))
    except OSError:
        return 0


def full_disk(folder: Path) -> Diagnosis | None:
    """Tries a write, since that is the only way to see a quota."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(_TRIAL_BYTES))
    except OSError as error:
        return shortage(error, folder)
    return None


def explain_exit(status: int, folder: Path, log: Path, log_start: int, oom_kills_before: int) -> Failure:
    # A shell reports a signal as 128 plus its number.
    if status in (-signal.SIGKILL, 128 + signal.SIGKILL) and kernel_oom_kills() > oom_kills_before:
        return Failure(Cause.OOM, "killed by the kernel, out of host memory", OUT_OF_HOST_MEMORY)
    how = f"exited with status {status}" if status > 0 else f"ended by signal {-status} ({signal.strsignal(-status)})"
    diagnosis = diagnose(tail(log, _LINES_READ, log_start))
    if diagnosis in (OUT_OF_MEMORY, OUT_OF_HOST_MEMORY):
        return Failure(Cause.OOM, f"ran out of memory and {how}", diagnosis)
    # On a full disk, the child's complaint may not have reached its log.
    return Failure(Cause.FAILED, how, full_disk(folder) or full_disk(log.parent) or diagnosis)
