"""Expanding steps, sweep points and shards into a graph in which equal tasks are one."""

import json
import re
from collections import Counter
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

from ..base.errors import BadValue
from ..base.typed import structure, unstructure
from ..hardware.target import GpuRequest
from ..lane import Shard
from .document import MOST_TASKS, Document
from .rule_choices import Rewrites
from .schema import Options, Parallel, Task, map_text
from .steps import OPTION_KEYS, Flags, Step, check_against_earlier, check_keys, parse_options, parse_step

_TOP_KEYS = ("name", "extends", "vars", "steps", "sweep", *OPTION_KEYS)


@dataclass(frozen=True)
class Job:
    name: str
    # Each comes after all those that it needs.
    tasks: tuple[Task, ...]


@dataclass(eq=False)
class _Node:
    """A step at all the sweep points where it, and everything before it, is the same."""

    step: Step
    before: dict[str, "_Node"]
    point: dict[str, Any]
    id: str = ""


def build_job(document: Document, flags: Flags, *, to_run: bool = True) -> Job:
    """A job that is only to be checked needs no weights."""
    for name, value in vars(flags).items():
        if value is not None:
            document.pin(f"resources.{name}")
    with document.locating_errors():
        builder = _Builder(flags, to_run)
        name = ""
        for point, spec in document.points():
            builder.add(map_text(point, _as_shown), spec)
            name = name or structure(str, spec.get("name") or document.path.stem, ("name",))
        return Job(name, builder.tasks())


def shared_options(document: Document) -> Options:
    """The options at the top of a spec, which need have no steps."""
    _, spec = next(document.points())
    check_keys(spec, _TOP_KEYS, ())
    return parse_options(spec, ())


def _as_shown(text: str) -> Any:
    """A sweep value that was kept as text, and can only have been meant as a number or a boolean."""
    return json.loads(text) if re.fullmatch(r"true|false|-?[1-9](\.\d+)?[eE][-+]?\d\d?", text) else text


class _Builder:
    def __init__(self, flags: Flags, to_run: bool) -> None:
        self._flags, self._to_run = flags, to_run
        self._parsed: dict[str, tuple[Step, str]] = {}
        self._options: dict[str, Options] = {}
        self._option_texts: dict[int, str] = {}
        self._orders: dict[object, list[str]] = {}
        self._checked_options: set[str] = set()
        self._nodes: dict[tuple[Any, ...], _Node] = {}
        self._rank: dict[str, int] = {}
        self._task_count = 0

    def add(self, point: dict[str, Any], spec: dict[str, Any]) -> None:
        steps = self._parse(spec)
        here: dict[str, _Node] = {}
        edges = {name: (*step.reads, *step.follows) for name, (step, _) in steps.items()}
        if (shape := tuple(edges.items())) not in self._orders:
            self._orders[shape] = _in_order(edges)
        for name in self._orders[shape]:
            step, identity = steps[name]
            before = {other: here[other] for other in (*step.reads, *step.follows)}
            self._rank.setdefault(name, len(self._rank))
            key = (identity, *before.values())
            if key not in self._nodes:
                check_against_earlier(step, lambda other: here[other].step, to_run=self._to_run)
                self._nodes[key] = _Node(step, before, point)
                self._task_count += step.shards + (step.shards > 1)
            node = here[name] = self._nodes[key]
            node.point = {axis: value for axis, value in node.point.items() if point[axis] == value}
        if self._task_count > MOST_TASKS:
            raise BadValue(("steps",), f"a run may have {MOST_TASKS} tasks. Use fewer sweep points or shards.")

    def _parse(self, spec: dict[str, Any]) -> dict[str, tuple[Step, str]]:
        """Each step with its identity. A step that the sweep does not touch is validated once."""
        check_keys(spec, _TOP_KEYS, ())
        structure(dict[str, Any], spec.get("vars"), ("vars",))
        given = structure(dict[str, Any], spec.get("steps"), ("steps",))
        given = {name: step for name, step in given.items() if step is not None}
        if not given:
            raise BadValue(("steps",), "the spec has no steps. Add one, as in `steps: {hello: {command: [echo, hi]}}`.")
        shared = {name: spec[name] for name in OPTION_KEYS if name in spec}
        if (shared_text := repr(shared)) not in self._checked_options:
            parse_options(shared, ())
            self._checked_options.add(shared_text)
        steps = {}
        for name, written in given.items():
            text = repr((name, written, shared_text, list(given)))
            if text not in self._parsed:
                step = parse_step(name, written, shared, self._flags, given, self._options)
                self._parsed[text] = step, self._identity(step)
            steps[name] = self._parsed[text]
        return steps

    def _identity(self, step: Step) -> str:
        task = step.task
        if id(task.options) not in self._option_texts:
            self._option_texts[id(task.options)] = json.dumps(unstructure(task.options), sort_keys=True)
        settings = task.settings and json.dumps(task.settings, sort_keys=True)
        own = (
            task.step,
            task.lane,
            settings,
            task.command,
            task.cache,
            task.files,
            step.shards,
            step.reads,
            step.follows,
        )
        return repr(own) + self._option_texts[id(task.options)]

    def tasks(self) -> tuple[Task, ...]:
        nodes = list(self._nodes.values())
        by_step = sorted(nodes, key=lambda node: self._rank[node.step.task.step])
        place = {node: index for index, node in enumerate(by_step)}
        # Listing step by step reads best, and is in order unless the sweep changes the edges.
        if all(place[other] < place[node] for node in nodes for other in node.before.values()):
            nodes = by_step
        totals, seen = Counter(node.step.task.step for node in nodes), Counter[str]()
        tasks: list[Task] = []
        for node in nodes:
            name = node.step.task.step
            node.id = name if totals[name] == 1 else f"{name}.{seen[name]}"
            seen[name] += 1
            tasks += _expand_shards(node)
        return tuple(tasks)


def _in_order(edges: dict[str, tuple[str, ...]]) -> list[str]:
    """The order they were written in, except that a step comes after those it needs."""
    try:
        TopologicalSorter(edges).prepare()
    except CycleError as error:
        circle = error.args[1]
        raise BadValue(
            ("steps", circle[0]), f"these steps wait for each other: {' -> '.join(circle)}. Remove an edge."
        ) from None
    order: dict[str, None] = {}
    stack = list(reversed(edges))
    while stack:
        if waiting := [other for other in edges[stack[-1]] if other not in order]:
            stack += reversed(waiting)
        else:
            order[stack.pop()] = None
    return list(order)


def _expand_shards(node: _Node) -> list[Task]:
    step = node.step
    task = replace(
        step.task,
        id=node.id,
        point=node.point,
        needs=tuple(other.id for other in node.before.values()),
        inputs={name: node.before[name].id for name in step.reads},
    )
    if step.shards == 1:
        return [task]
    shards = [
        replace(task, id=f"{task.id}.shard-{index}", shard=Shard(index, step.shards)) for index in range(step.shards)
    ]
    merged = tuple(shard.id for shard in shards)
    on_cpu = replace(task.options.resources, gpu=GpuRequest(), parallel=Parallel.REPLICATED, nodes=1)
    options = replace(task.options, resources=on_cpu, rewrites=Rewrites())
    return [*shards, replace(task, options=options, needs=(*task.needs, *merged), merges=merged)]
