"""The tasks of one or more runs side by side: sorted by a metric, and averaged over seeds."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from ..base.errors import LaunchError, suggest
from ..base.frozen import frozen, frozen_kw_only
from ..base.typed import Plain
from ..spec.schema import Task, describe_point
from ..spec.tree import flatten
from ..store.metrics import is_number
from ..store.records import TaskStatus
from .results import MOST_METRICS_SHOWN, Results, Table, brief_metrics, brief_value

_SEED = re.compile(r"(^|[._-])seed$", re.I)


@frozen_kw_only
class Arrangement:
    # A metric. Tasks without it come last.
    sort: str | None = None
    descending: bool = False
    # The keys to average over. By default those that are called `seed`.
    over: Sequence[str] = ()


@frozen
class Entry:
    results: Results
    task: Task
    status: TaskStatus
    # The task's swept values, and those that its run's command line set otherwise than some other run's.
    point: dict[str, Plain]

    @cached_property
    def numbers(self) -> dict[str, float]:
        """The metrics that can be compared, with nested ones under dotted names."""
        return {name: value for name, value in flatten(self.status.metrics).items() if is_number(value)}


class Spread(NamedTuple):
    mean: float
    # The sample standard deviation, which one value does not have.
    std: float | None
    size: int

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        mean = math.fsum(value / len(values) for value in values)
        spread = math.hypot(*(value - mean for value in values))
        return cls(mean, spread / math.sqrt(len(values) - 1) if values[1:] else None, len(values))


class Mean(NamedTuple):
    """The tasks of a step that differ only in their seeds."""

    step: str
    point: dict[str, Plain]
    # Set where runs repeat a point and its seed, and so must differ in something else.
    run: str | None
    tasks: int
    metrics: dict[str, Spread]


class Comparison:
    def __init__(self, runs: Sequence[Results], arrangement: Arrangement) -> None:
        self.runs, self._arrangement, self.sort = runs, arrangement, arrangement.sort
        entries = list(_entries(runs))
        if self.sort and self.sort not in (names := {name: None for each in entries for name in each.numbers}):
            raise LaunchError(f"--sort: no task has a number for {self.sort!r}. {suggest(self.sort, names)}")
        keys = dict.fromkeys(key for entry in entries for key in entry.point)
        self.seed_keys = [_full_key(name, keys) for name in arrangement.over] or list(filter(_SEED.search, keys))
        self.entries = sorted(entries, key=lambda entry: self._rank(entry.numbers.get(str(self.sort))))
        # Runs that share a cached result have it once.
        by_output = {entry.status.output or id(entry): entry for entry in reversed(self.entries)}
        self.distinct = [entry for entry in self.entries if by_output[entry.status.output or id(entry)] is entry]

    def _rank(self, value: float | None) -> float:
        return math.inf if value is None else -value if self._arrangement.descending else value

    def label(self, entry: Entry) -> str:
        name = f"{entry.task.id} ({describe_point(entry.point)})" if entry.point else entry.task.id
        return f"{name} of {entry.results.run.id}" if self.runs[1:] else name

    def without_seeds(self, entry: Entry) -> dict[str, Plain]:
        return {key: value for key, value in entry.point.items() if key not in self.seed_keys}

    @cached_property
    def means(self) -> list[Mean]:
        """A task that failed or lacks a metric counts in `tasks`, and not in that metric's `size`."""
        seeded = [each for each in self.distinct if each.point.keys() & self.seed_keys and each.task.shard is None]
        repeats = Counter(_identity(entry.task.step, entry.point) for entry in seeded if entry.numbers)
        mixed_steps = {step for (step, _), count in repeats.items() if count > 1}
        groups: dict[tuple[object, str | None], list[Entry]] = defaultdict(list)
        for entry in seeded:
            run = entry.results.run.id if entry.task.step in mixed_steps else None
            groups[_identity(entry.task.step, self.without_seeds(entry)), run].append(entry)
        averaged = (members for members in groups.values() if len(members) > 1)
        steps = {entry.task.step for members in averaged for entry in members if entry.numbers}
        means = [
            Mean(members[0].task.step, self.without_seeds(members[0]), run, len(members), _spreads(members))
            for (_, run), members in groups.items()
            if members[0].task.step in steps
        ]
        sort = str(self.sort)
        return sorted(means, key=lambda each: self._rank(each.metrics[sort].mean if sort in each.metrics else None))

    def mean_tables(self) -> list[Table]:
        """For people: one for each step, with each metric as its mean and its standard deviation."""
        tables = []
        for step in dict.fromkeys(mean.step for mean in self.means):
            means = [mean for mean in self.means if mean.step == step]
            names = list(islice(dict.fromkeys(name for mean in means for name in mean.metrics), MOST_METRICS_SHOWN))
            rows = [[_mean_label(mean), mean.tasks, *(_describe(mean, name) for name in names)] for mean in means]
            over = ", ".join(key.removeprefix("vars.") for key in self.seed_keys)
            tables.append(Table([f"mean over {over}", "tasks", *map(str, map(brief_value, names))], rows))
        return tables

    def metric_tables(self) -> list[Table]:
        """For people. Tasks whose metrics have the same names share a table."""
        rows_by_names: dict[tuple[str, ...], list[list[object]]] = defaultdict(list)
        for entry in self.entries:
            if metrics := brief_metrics(entry.status):
                names, values = zip(*metrics, strict=True)
                rows_by_names[names].append([self.label(entry), *values])
        return [Table(["task", *names], rows) for names, rows in rows_by_names.items()]


def _entries(runs: Sequence[Results]) -> Iterator[Entry]:
    fixed = [results.run.record.fixed for results in runs]
    keys = dict.fromkeys(key for values in fixed for key in values)
    differing = [key for key in keys if len({repr(values.get(key)) for values in fixed}) > 1]
    for results, values in zip(runs, fixed, strict=True):
        own = {key: values[key] for key in differing if key in values}
        yield from (Entry(results, task, status, own | task.point) for task, status in results.tasks)


def _full_key(name: str, keys: dict[str, None]) -> str:
    if (key := name if name in keys else f"vars.{name}") not in keys:
        raise LaunchError(f"--over: {name!r} is not a key in which the tasks differ. {suggest(name, keys)}")
    return key


def _identity(step: str, point: dict[str, Plain]) -> tuple[str, str]:
    return step, repr(sorted(point.items()))


def _spreads(entries: Sequence[Entry]) -> dict[str, Spread]:
    values: dict[str, list[float]] = defaultdict(list)
    for entry in entries:
        for name, value in entry.numbers.items():
            values[name].append(value)
    return {name: Spread.of(each) for name, each in values.items()}


def _mean_label(mean: Mean) -> str:
    return mean.step + f" ({describe_point(mean.point)})" * bool(mean.point) + f" of {mean.run}" * bool(mean.run)


def _describe(mean: Mean, metric: str) -> str | None:
    if (spread := mean.metrics.get(metric)) is None:
        return None
    deviation = "" if spread.std is None else f" ± {spread.std:.2g}"
    return f"{spread.mean:.4g}{deviation}" + f" (of {spread.size})" * (spread.size < mean.tasks)
