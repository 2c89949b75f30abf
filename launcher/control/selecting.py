"""Choosing tasks by name, for `--only`, `--force` and the verbs that take a step or a task."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from ..base.errors import LaunchError, suggest
from ..spec.schema import Task


def named_tasks(tasks: Sequence[Task], name: str, owner: str) -> list[Task]:
    """The tasks of a step, or one task with its shards. `owner` starts the error for a name that matches none."""
    if chosen := [task for task in tasks if f"{task.id}.".startswith(f"{name}.")]:
        return chosen
    steps = dict.fromkeys(task.step for task in tasks)
    raise LaunchError(f"{owner} has no step or task {name!r}. {suggest(name, steps)}")


def only(tasks: Sequence[Task], names: Collection[str]) -> Sequence[Task]:
    """The named tasks and all that they need, or with no names every task."""
    kept = {task.id for name in names for task in named_tasks(tasks, name, "--only: the job")}
    for task in reversed(tasks):
        if task.id in kept:
            kept.update(task.needs)
    return [task for task in tasks if task.id in kept] if names else tasks


def forced(tasks: Sequence[Task], names: Collection[str]) -> Sequence[Task]:
    chosen = {task.id for name in names for task in named_tasks(tasks, name, "--force: the job")}
    return [replace(task, is_forced=True) if task.id in chosen else task for task in tasks] if names else tasks
