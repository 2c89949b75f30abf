"""Starts the tasks of a run that was sent here: `starter HOME RUN [PACKAGE]...`. The packages are its lanes'."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import replace

from ...backends.installing import is_installed
from ...backends.registry import backend_of
from ...base.errors import LaunchError, Refusal
from ...base.secrets import hide
from ...software.virtual_environments import build
from ...store import cache
from ...store.code import Code
from ...store.digests import digest_of
from ...store.runs import Run
from ...store.runtimes import Runtimes
from ...worker.inputs import find_hit
from ..downloads import download_inputs
from ..planning import PlannedTask, plan_tasks
from ..preflight import require_runnable
from ..resuming import kept_tasks
from ..starting import reset_statuses


def _say(**message: object) -> None:
    print(json.dumps({"launch": message}), flush=True)


def _notify(line: str) -> None:
    _say(note=hide(line))


def _continue_with_packages(run: Run, packages: Sequence[str]) -> None:
    """Does not return: a lane runs in the Python of whatever started its worker."""
    name = f"lanes-{digest_of([list(packages), sys.version_info[:2]])[:16]}"
    # `gc` keeps each environment that a record names under this key.
    run.publish(replace(run.record, versions=run.record.versions | {"environment": name}))
    build(run.home.environments / name, tuple(packages), run.folder, _notify)
    python = str(run.home.environments / name / "bin/python")
    os.execv(python, [python, "-P", "-m", f"{__package__}.starter", str(run.home.path), run.id])


def _start(run: Run) -> list[str]:
    """As a resume does, since the tasks that are left are planned again, for this machine's cards and packages."""
    run.enter()
    backend, runtimes = backend_of(run, _notify), Runtimes.of_run(run)
    with backend.submitting(run):
        kept = kept_tasks(run, {task_id: run.status(task_id) for task_id in run.tasks}, shares_files=True)
        remaining = [run.placed_task(task_id) for task_id in run.tasks if task_id not in kept]
        runtimes.prepare(remaining, _notify)
        tasks = plan_tasks(remaining, backend, None, runtimes=runtimes)
        require_runnable(tasks, backend)
        reset_statuses(run, tasks)
        code = Code.read(run)
        code.renew_stamps(run.home)
        code.write(run)
        download_inputs([planned for planned in tasks if not _record_hit(run, planned, code)], backend)
    # The submitter does not know the packages that are here, and so could not give every warning.
    given = {warning.id for plan in run.record.plans for warning in plan.warnings}
    for warning in {
        each.id: each for planned in tasks for each in planned.plan.warnings if each.id not in given
    }.values():
        _notify(f"warning: {warning.why} (rule {warning.id})")
    return [task.id for task in remaining]


def _record_hit(run: Run, planned: PlannedTask, code: Code) -> bool:
    """A task that is in the cache need not wait for a card."""
    task = planned.task
    is_ready = all(run.status(need).state.is_done for need in task.needs)
    if hit := is_ready and find_hit(run, task, planned.plan, code):
        cache.record_hit(run, task.id, hit)
    return bool(hit)


def main(home: str, run_id: str, *packages: str) -> None:
    run = Run.at(home, run_id)
    try:
        if not all(map(is_installed, packages)):
            _continue_with_packages(run, packages)
        _say(started=_start(run), python=sys.executable)
    except (LaunchError, OSError) as error:
        _say(error=hide(str(error)), is_refusal=isinstance(error, Refusal))


if __name__ == "__main__":
    main(*sys.argv[1:])
