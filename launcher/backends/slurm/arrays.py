"""From tasks to job arrays, and from an array to submitit's parameters."""

import math
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...spec.schema import Resources, Task
from .cluster import Placement
from .options import Options, merge_options
from .settings import Settings

# Added to a job's time, for the worker to start and to record a result.
_MARGIN_SECONDS = 60
# Slurm may send its warning this much early.
_EARLY_SECONDS = 60


@dataclass(frozen=True, eq=False)
class Array:
    """Tasks of one step that ask for the same. With one task it is a plain job."""

    name: str
    tasks: tuple[Task, ...]
    at_a_time: int

    @property
    def resources(self) -> Resources:
        return self.tasks[0].options.resources


def make_arrays(tasks: Sequence[Task], largest: int, max_parallel: int) -> list[Array]:
    """Groups the tasks into arrays of at most `largest`. Each array comes after the arrays that it needs."""
    depth: dict[str, int] = {}
    groups = defaultdict(list)
    for task in tasks:
        depth[task.id] = 1 + max((depth.get(need, 0) for need in task.needs), default=0)
        groups[depth[task.id], task.step, task.options.resources].append(task)
    arrays = []
    for _, group in sorted(groups.items(), key=lambda item: item[0][0]):
        starts = range(0, len(group), largest)
        # Slurm throttles each array separately, so a step's arrays share its limit.
        share = max(1, max_parallel // len(starts))
        arrays += [Array(group[start].id, tuple(group[start : start + largest]), share) for start in starts]
    return arrays


def dependency(array: Array, array_of: Mapping[str, Array], job_ids: Mapping[Array, str]) -> str | None:
    """The value for sbatch's --dependency.

    Slurm can express "all of that array" and "the task with my index". With any other edges, or if it gathers the
    points of a parent, the array waits until that parent has ended in whatever way. Each worker then checks its needs.
    """
    terms = []
    for parent in dict.fromkeys(array_of[need] for task in array.tasks for need in task.needs if need in array_of):
        ids = [task.id for task in parent.tasks]
        needed = [[need for need in task.required if array_of.get(need) is parent] for task in array.tasks]
        if any(array_of.get(need) is parent for task in array.tasks for need in task.needs[: task.optional_needs]):
            kind = "afterany"
        elif all(len(own) == len(ids) for own in needed):
            kind = "afterok"
        else:
            kind = "aftercorr" if needed == [[task_id] for task_id in ids] else "afterany"
        terms.append(f"{kind}:{job_ids[parent]}")
    return ",".join(terms) or None


def longest_seconds(placement: Placement, settings: Settings) -> float:
    return min(placement.seconds, settings.max_time.seconds if settings.max_time else math.inf)


def placement_options(placement: Placement, options: Options) -> dict[str, str | None]:
    """By their long names, which sbatch and srun share."""
    return {
        **options.values,
        "gres": ",".join(filter(None, [placement.gres, options.get("gres")])),
        "constraint": placement.constraint or options.get("constraint"),
        "exclude": placement.exclude or options.get("exclude"),
    }


def parameters(
    array: Array, placement: Placement, settings: Settings, folder: Path, after: str | None
) -> dict[str, object]:
    """submitit's parameters. A task's command and environment stay out of the script, in the run's `folder`."""
    resources, longest = array.resources, longest_seconds(placement, settings)
    warning = math.ceil(min(resources.grace.seconds + 10, longest / 2, 65535))
    wanted = resources.time.seconds + warning + _MARGIN_SECONDS + _EARLY_SECONDS if resources.time else math.inf
    options = placement.options or merge_options(resources, settings)
    wanted = options.seconds or wanted
    seconds = min(wanted, longest if resources.time or options.seconds or settings.max_time else math.inf)
    given = placement_options(placement, options)
    after = ",".join(filter(None, [after, given.pop("dependency", None)])) or None
    extra: dict[str, object] = {
        **{name: value == "true" or value for name, value in given.items() if value and value != "false"},
        "chdir": str(folder / "slurm"),
        "export": "ALL",
        "requeue": True,
        # The worker is the batch shell, which "B:" means, and so needs no job step of its own.
        "signal": f"B:USR2@{warning}",
        **({"kill-on-invalid-dep": "yes"} if after else {}),
    }
    packages = shlex.quote(str(folder / "packages"))
    return {
        "job_name": job_name(folder.name),
        "comment": array.tasks[0].step,
        "partition": placement.partition,
        "nodes": resources.nodes,
        "ntasks_per_node": 1,
        "time": None if seconds == math.inf else math.ceil(seconds / 60),
        "dependency": after,
        "array_parallelism": array.at_a_time,
        "wckey": None,
        "stderr_to_stdout": True,
        "use_srun": False,
        "setup": ["set -e", *settings.setup, f'export PYTHONPATH={packages}"${{PYTHONPATH:+:$PYTHONPATH}}"'],
        "additional_parameters": extra,
    }


def job_name(run_id: str) -> str:
    """All of a run's jobs share it, so one squeue or scancel serves them."""
    return f"launch-{run_id}"
