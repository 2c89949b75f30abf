"""Whether a failed attempt gets another."""

from dataclasses import replace

from ..spec.schema import Retry
from ..store.records import Cause, TaskStatus
from .causes import Failure

_TIMEOUTS_WITH_CHECKPOINT = 3


def count_failure(status: TaskStatus, failure: Failure, retry: Retry) -> tuple[TaskStatus, bool]:
    """The status with the failure counted, and whether the task may go on."""
    if failure.is_pause:
        return status, True
    failures = {**status.failures, failure.cause: status.failures.get(failure.cause, 0) + 1}
    allowed = getattr(retry, failure.cause)
    if allowed is None and failure.cause == Cause.OOM:
        allowed = failures[Cause.OOM] if failure.can_lower else 0
    elif allowed is None:
        # Without a checkpoint, the next attempt would run into the same limit.
        allowed = _TIMEOUTS_WITH_CHECKPOINT if failure.has_checkpoint else 0
    # A preempted or lost attempt is continued, so its time still counts. Any other retry gets the whole limit again.
    seconds_used = status.seconds_used if failure.cause in (Cause.PREEMPTED, Cause.LOST) else 0
    return replace(status, failures=failures, seconds_used=seconds_used), failures[failure.cause] <= allowed
