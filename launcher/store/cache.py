"""The content cache: what makes two tasks the same, and what a finished output holds."""

import importlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..base.errors import LaunchError
from ..base.typed import unstructure
from ..plugins import LANES, installed, lane_versions
from ..rules.plan import Plan
from ..rules.rule import ALLOCATOR
from ..spec.schema import Task, fill_outputs, map_text
from .digests import Digests, digest_of
from .home import Home
from .metrics import with_output
from .records import State, TaskStatus
from .runs import Run


def cache_key(task: Task, plan: Plan, upstream: Mapping[str, str], directory: str, digests: Digests) -> str:
    """`upstream` gives, by task id, the key or content hash of each output that the task reads.

    Step names, file names and the card are left out, so a renamed step, a moved file or an equivalent card still hits.
    """
    try:
        # The suffix can decide how a file is read.
        contents = {name: digests.of(Path(name)) + Path(name).suffix * Path(name).is_file() for name in task.files}
    except OSError as error:
        raise LaunchError(f"cannot read {error.filename}, an input of {task.id}: {error.strerror}.") from None
    outputs = {step: upstream[task_id] for step, task_id in task.inputs.items()}
    described = {
        "lane": task.lane and [task.lane, code_digest(task.lane, digests), lane_versions(task.lane)],
        "settings": fill_outputs(map_text(task.settings, lambda text: contents.get(text, text)), outputs),
        "command": task.command and [fill_outputs(task.command, outputs), directory],
        "env": fill_outputs(task.options.env, outputs),
        "inputs": [list(contents.values()), list(outputs.values())],
        "rewrites": {name: value for name, value in plan.rewrites.items() if name != ALLOCATOR},
        # What a user's rule sets counts as the spec's `env` does.
        "rules": [rule.changes for rule in plan.rules if rule.id in task.options.rules.add],
        "mesh": [task.options.resources.parallel, plan.target.device_count, task.options.resources.nodes],
        "shard": unstructure(task.shard),
        "merges": [upstream[task_id] for task_id in task.merges],
    }
    return f"{task.lane or 'command'}-{digest_of(described)[:24]}"


def key_in_run(run: Run, task_id: str, plan: Plan) -> str:
    """The key of a task whose needs are done. A snapshot's copies give the same key as the originals would."""
    task, digests = replace(run.placed_task(task_id), command=run.tasks[task_id].command), Digests(run.home)
    earlier = {other: run.status(other) for other in (*task.inputs.values(), *task.merges)}
    upstream = {other: each.key or digests.of(run.home.path / str(each.output)) for other, each in earlier.items()}
    return cache_key(task, plan, upstream, run.record.directory, digests)


def code_digest(lane: str, digests: Digests) -> str:
    """The source of the whole package that the lane is in, since a lane can call any of it."""
    package = importlib.import_module(installed(LANES)[lane].module.partition(".")[0])
    roots = getattr(package, "__path__", None) or [str(package.__file__)]
    return digest_of([digests.of(Path(root), ".py") for root in roots if Path(root).exists()])


def lookup(home: Home, key: str, status: TaskStatus) -> TaskStatus | None:
    folder = home.cache / key
    return with_output(replace(status, state=State.CACHED, key=key), home, folder) if folder.is_dir() else None
