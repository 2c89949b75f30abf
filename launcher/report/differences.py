"""What differs between two runs, task by task."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from ..base.typed import unstructure
from ..spec.schema import Task
from ..spec.tree import flatten
from ..store.records import TaskStatus
from .results import MOST_METRICS_SHOWN, Results, Table, brief_value

type _Facts = Mapping[str, object]


def difference_table(first: Results, second: Results) -> Table:
    """What differs in settings, environment and results."""
    rows = list(_differing("(run)", _run_facts(first), _run_facts(second)))
    ones, others = ({task.id: (task, status) for task, status in each.tasks} for each in (first, second))
    partners = _partners([task for task, _ in first.tasks], [task for task, _ in second.tasks])
    for task_id, (task, status) in ones.items():
        if (partner := partners.get(task_id)) is None:
            rows.append((task.label, "exists", True, False))
        else:
            rows += _differing(task_id, _task_facts(task, status), _task_facts(*others.pop(partner)))
    rows += [(task.label, "exists", False, True) for task, _ in others.values()]
    return Table(("task", "key", first.run.id, second.run.id), rows)


def _partners(first: Sequence[Task], second: Sequence[Task]) -> dict[str, str]:
    """By the id of a task of the first run, that of the second run's task which it is compared with.

    Tasks are paired by their swept values. What is left is paired by the keys that both runs sweep, and then by id.
    """
    shared = set.intersection(*({key for task in tasks for key in task.point} for tasks in (first, second)))

    def by_values(task: Task, keys: set[str] | None = None) -> object:
        values = sorted((key, repr(value)) for key, value in task.point.items() if keys is None or key in keys)
        return task.step, task.shard, bool(task.merges), *values

    ways: list[Callable[[Task], object]] = [by_values, lambda task: by_values(task, shared), lambda task: task.id]
    partners: dict[str, str] = {}
    for identity in ways:
        taken = set(partners.values())
        left = [(identity(task), task.id) for task in first if task.id not in partners]
        right = [(identity(task), task.id) for task in second if task.id not in taken]
        counts, by_identity = Counter(each for each, _ in (*left, *right)), dict(right)
        on_left = Counter(each for each, _ in left)
        partners |= {own: by_identity[each] for each, own in left if on_left[each] == 1 and counts[each] == 2}
    return partners


def _differing(name: str, one: _Facts, other: _Facts) -> Iterator[Sequence[object]]:
    return ((name, key, one.get(key), other.get(key)) for key in {**one, **other} if one.get(key) != other.get(key))


def _run_facts(results: Results) -> _Facts:
    record = results.run.record
    whole = {"spec": record.spec, "backend": record.backend, "site": record.site, "versions": record.versions}
    return flatten(whole | {"commit": record.submitted.commit})


def _task_facts(task: Task, status: TaskStatus) -> _Facts:
    options, plan = unstructure(task.options), status.plan
    written = {"lane": task.lane, "command": list(task.command) or None, "with": task.settings}
    planned = plan and {"card": str(plan.target), "env": plan.env, "rewrites": plan.rewrites, "python": plan.python}
    ended = {"state": "done" if status.state.is_done else status.state.value, "metrics": status.metrics}
    return flatten(written | {name: options[name] for name in ("resources", "env", "retry")} | (planned or {}) | ended)


def brief_differences(differences: Table) -> Table:
    """For people: each task's first differences in metrics, and how many more there are."""
    rows: list[Sequence[object]] = []
    counts = Counter[object]()
    for task_id, key, *values in differences.rows:
        if not str(key).startswith("metrics."):
            rows.append((task_id, key, *values))
            continue
        counts[task_id] += 1
        if counts[task_id] <= MOST_METRICS_SHOWN:
            rows.append((task_id, *map(brief_value, (key, *values))))
        elif counts[task_id] == MOST_METRICS_SHOWN + 1:
            rows.append((task_id, "more metrics differ, which --csv lists", None, None))
    return Table(differences.header, rows)
