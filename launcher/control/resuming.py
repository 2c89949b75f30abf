"""What a resume keeps of a run, and what it has to bring up to date."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from ..backends import is_claimed
from ..store.code import Code, code_of_released_snapshot
from ..store.digests import Digests
from ..store.key_changes import name_some
from ..store.notices import note_cancel
from ..store.outputs import damage
from ..store.records import TaskStatus
from ..store.runs import Run
from ..store.snapshot import upgrade_launcher


@contextmanager
def staying_cancelled_on_error(run: Run) -> Iterator[None]:
    """A backend can still refuse after the run's records have been made ready for it."""
    was_cancelled, has_started = run.cancel_request.exists(), False
    try:
        yield
        has_started = True
    finally:
        if was_cancelled and not has_started and not is_claimed(run):
            note_cancel(run)


def kept_tasks(run: Run, statuses: Mapping[str, TaskStatus], *, shares_files: bool) -> dict[str, TaskStatus]:
    """Those whose output is whole, and that need only such tasks: when a task runs again, so do all after it."""
    kept: dict[str, TaskStatus] = {}
    for task in run.record.tasks:
        status = statuses[task.id]
        if status.output and all(need in kept for need in task.needs) and not (shares_files and damage(run, status)):
            kept[task.id] = status
    return kept


def warn_of_later_edits(run: Run, kept: Mapping[str, TaskStatus], earlier_code: Code) -> None:
    """A local resume runs today's files. The results that it keeps were made from earlier ones, and must say so."""
    # The first release made no such list.
    digests, is_code_lost = Digests(run.home), run.record.format > 1 and Code.stored(run) is None
    for task_id, status in kept.items():
        edited = earlier_code.edited(task_id, run.home)
        edited += digests.written_since(run.tasks[task_id].files, status.finished or run.record.created)
        names = list(dict.fromkeys(name.removeprefix(f"{run.record.directory}/") for name in edited))
        warning = f"this result was made before {name_some(names)} changed. `launch run` makes it from today's files."
        if is_code_lost:
            warning = "the list of this run's code is lost, so this result may be of earlier code. `launch run` checks."
        if (names or is_code_lost) and warning not in status.warnings:
            run.set_status(task_id, replace(status, warnings=(*status.warnings, warning)))


def upgrade_released_snapshot(run: Run) -> None:
    """For a remote run of the first release, whose jobs would otherwise run that release's launcher."""
    upgrade_launcher(run)
    code_of_released_snapshot(run).write(run)
