"""Expanding steps, sweep points and shards into a graph in which equal tasks are one."""

import json
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from ..base.errors import BadValue, Key, suggest
from ..base.frozen import frozen
from ..base.scalars import Quoted
from ..base.typed import OWN_OUTPUT, Plain, structure, unstructure
from ..base.yaml_text import MAX_EXPANDED_BYTES
from ..hardware.target import GpuRequest
from ..lane import Shard
from .document import Document
from .expansion_limits import MAX_EXPANDED, text_size
from .gathers import Gather, as_written
from .rule_choices import Rewrites
from .runtime_options import FOR_COMMANDS
from .schema import Options, Parallel, Task, map_text
from .steps import OPTION_KEYS, Flags, Step, check_against_earlier, check_keys, lane_warnings, parse_options, parse_step
from .sweep_syntax import MAX_TASKS
from .tree import RawSpec
from .unexpanded import unexpanded_variables

_TOP_KEYS = ("name", "tags", "extends", "vars", "steps", "sweep", *OPTION_KEYS)
# About how much of a run's record each gathered task takes, for each of its readers.
_ID_SIZE = 16


@frozen
class Job:
    name: str
    # In dependency order: each task comes after all those that it needs.
    tasks: tuple[Task, ...]
    # What is allowed but probably a mistake, each with its file, line and key.
    warnings: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()


@dataclass(eq=False)
class _Node:
    """One step, standing for all the sweep points at which it and everything before it are the same."""

    step: Step
    # The nodes that must finish first, by step name.
    predecessors: dict[str, "_Node"]
    point: RawSpec
    # By the name of each of the step's gathers.
    gathered: dict[str, "_Group"]
    id: str = ""


@dataclass(eq=False)
class _Group:
    """What one gather takes in: distinct pairs of a node and the node that scores it, which is often the same one."""

    pairs: dict[tuple[_Node, _Node], None] = field(default_factory=dict)

    @property
    def nodes(self) -> list[_Node]:
        return [node for pair in self.pairs for node in pair]


@dataclass
class _Point:
    """One point of the sweep, with the nodes that have been made for its steps so far."""

    values: RawSpec
    # Each step with its identity and its size, in dependency order.
    waiting: list[tuple[Step, str, int]]
    # By step name. The name of a `best` leads to its first candidate, which stands for the winner in a lane's checks.
    nodes: dict[str, _Node] = field(default_factory=dict)

    def step_named(self, name: str) -> Step | None:
        return self.nodes[name].step if name in self.nodes else None


def build_job(document: Document, flags: Flags, *, to_run: bool = True) -> Job:
    """Validates the spec and expands it into tasks. With `to_run` false, lanes do not require their weights."""
    for name, value in vars(flags).items():
        if value is not None:
            document.pin(f"resources.{name}")
    with document.locating_errors():
        builder = _Builder(flags, to_run)
        name, tags, point = "", tuple[str, ...](), dict[str, Plain]()
        for point, spec in document.points():
            builder.add(map_text(point, _typed_for_display), spec)
            if not name:
                name = structure(str, spec.get("name") or document.path.stem, ("name",))
                tags = structure(tuple[str, ...], spec.get("tags") or [], ("tags",))
        builder.add_gathering_steps()
        if OWN_OUTPUT in name:
            raise BadValue(("name",), "${output} is a task's folder, and cannot be part of a name. Remove it.")
        warnings = dict.fromkeys(map(document.locate, builder.warnings(swept=point)))
        return Job(name, builder.tasks(), (*document.warnings, *warnings), tags)


def shared_options(document: Document) -> Options:
    """The options at the top level of a spec. The spec may have no steps, so `${output}` is the working folder."""
    _, spec = next(document.points())
    check_keys(spec, _TOP_KEYS, ())
    options = parse_options(spec, ())
    return replace(options, env=map_text(options.env, lambda text: text.replace(OWN_OUTPUT, str(Path.cwd()))))


def _typed_for_display(text: str) -> Plain:
    """Turns sweep values such as `true` and `1e-3`, which were read as text, into booleans and numbers."""
    if isinstance(text, Quoted):
        return str(text)
    return json.loads(text) if re.fullmatch(r"true|false|-?[1-9](\.\d+)?[eE][-+]?\d\d?", text) else text


class _Builder:
    """Collects the steps of every sweep point. It caches what it validates, as most points differ very little."""

    def __init__(self, flags: Flags, to_run: bool) -> None:
        self._flags, self._to_run = flags, to_run
        self._parsed: dict[tuple[str, ...], tuple[Step, str, int]] = {}
        # The characters in the distinct steps that were validated, and in the tasks that they became.
        self._parsed_size = self._tasks_size = 0
        self._unexpanded: dict[tuple[Key, str], BadValue] = {}
        # By their text, since several steps often read the same data.
        self._lane_warnings: dict[str, BadValue] = {}
        self._options: dict[str, Options] = {}
        self._option_texts: dict[int, str] = {}
        self._orders: dict[object, list[str]] = {}
        self._option_sizes: dict[str, int] = {}
        self._nodes: dict[tuple[object, ...], _Node] = {}
        self._step_rank: dict[str, int] = {}
        self._task_count = 0
        self._points: list[_Point] = []
        # By a gather's name, its groups by the values of the keys that it does not gather over.
        self._groups: dict[str, dict[str, _Group]] = {}

    def add(self, values: RawSpec, spec: RawSpec) -> None:
        """Adds the steps of the spec as resolved at one point, up to those that have to wait for all the points."""
        steps = self._parse(spec)
        edges = {name: (*step.reads, *step.follows, *_gathered_steps(step)) for name, (step, _, _) in steps.items()}
        if (shape := tuple(edges.items())) not in self._orders:
            self._orders[shape] = _dependency_order(edges)
            for name in self._orders[shape]:
                self._step_rank.setdefault(name, len(self._step_rank))
        self._points.append(point := _Point(values, [steps[name] for name in self._orders[shape]]))
        self._advance(point, complete=())

    def add_gathering_steps(self) -> None:
        """Call it after the last point. A step that gathers another is added once that one is, at every point."""
        while waiting := Counter(step.task.step for point in self._points for step, _, _ in point.waiting):
            complete = self._step_rank.keys() - waiting.keys()
            if sum(self._advance(point, complete) for point in self._points) == 0:
                problem = f"the steps {', '.join(waiting)} gather each other at different points. Remove a reference."
                raise BadValue(("steps", next(iter(waiting))), problem)

    def _advance(self, point: _Point, complete: Collection[str]) -> int:
        """Adds the point's steps that gather only `complete` ones, and returns how many those were."""
        before, point.waiting = point.waiting, []
        for step, identity, size in before:
            is_ready = not point.waiting or all(name in point.nodes for name in (*step.reads, *step.follows))
            if is_ready and all(name in complete for name in _gathered_steps(step)):
                self._add_step(point, step, identity, size)
            else:
                point.waiting.append((step, identity, size))
        return len(before) - len(point.waiting)

    def _add_step(self, point: _Point, step: Step, identity: str, size: int) -> None:
        """Reuses the node of an equal step at an earlier point."""
        name, nodes = step.task.step, point.nodes
        predecessors = {other: nodes[other] for other in (*step.reads, *step.follows)}
        gathered = {other: self._group(other, gather, point, name) for other, gather in step.task.gathers.items()}
        key = (identity, *predecessors.values(), *gathered.values())
        if key not in self._nodes:
            check_against_earlier(step, point.step_named, to_run=self._to_run)
            self._nodes[key] = _Node(step, predecessors, point.values, gathered)
            count = step.shards + (step.shards > 1)
            self._task_count += count
            size += sum(map(text_size, point.values.values()))
            self._tasks_size += count * (size + _ID_SIZE * sum(len(group.pairs) for group in gathered.values()))
            _check_size(self._tasks_size, name)
            if self._task_count > MAX_TASKS:
                raise BadValue(("steps",), f"a run may have {MAX_TASKS} tasks. Use fewer sweep points or shards.")
        node = nodes[name] = self._nodes[key]
        node.point = {axis: value for axis, value in node.point.items() if point.values[axis] == value}

    def _group(self, name: str, gather: Gather, point: _Point, reader: str) -> _Group:
        """What the step `reader` gathers at this point."""

        def others(values: RawSpec) -> str:
            gathered = (*gather.over, *gather.mean_over)
            return repr([value for key, value in values.items() if key not in gathered]) if gather.over else ""

        if name not in self._groups:
            for key in (*gather.over, *gather.mean_over):
                if key not in point.values:
                    choice = suggest(key, point.values) if point.values else "Add it to `sweep`, or remove it here."
                    raise BadValue(("steps", reader), f"{as_written(name)} names {key}, which is not swept. {choice}")
            groups = self._groups[name] = defaultdict(_Group)
            for each in self._points:
                if all(step in each.nodes for step in gather.steps):
                    groups[others(each.values)].pairs[each.nodes[gather.step], each.nodes[gather.steps[-1]]] = None
        group = self._groups[name][others(point.values)]
        if gather.metric:
            point.nodes[name] = next(iter(group.pairs))[0]
        return group

    def warnings(self, swept: Iterable[str]) -> list[BadValue]:
        # A task keeps a swept key in its point unless another value of that key gives the very same task.
        read = {key for node in self._nodes.values() for key in node.point}
        problem = "no step reads this key, so its values all give the same tasks. Use it in a step, or remove it."
        unread = [BadValue(("sweep", key), problem) for key in swept if key not in read]
        return [*self._unexpanded.values(), *self._lane_warnings.values(), *unread]

    def _parse(self, spec: RawSpec) -> dict[str, tuple[Step, str, int]]:
        """Each step with its identity and size, by name. A step that the sweep leaves alone is validated once."""
        check_keys(spec, _TOP_KEYS, ())
        _section(spec, "vars")
        raw_steps = _section(spec, "steps")
        raw_steps = {name: step for name, step in raw_steps.items() if step is not None}
        if not raw_steps:
            raise BadValue(("steps",), "the spec has no steps. Add one, as in `steps: {hello: {command: [echo, hi]}}`.")
        shared = {name: spec[name] for name in OPTION_KEYS if name in spec}
        if (shared_text := repr(shared)) not in self._option_sizes:
            parse_options(shared, ())
            self._option_sizes[shared_text] = text_size(shared)
        steps, names = {}, sys.intern(repr(list(raw_steps)))
        for name, raw_step in raw_steps.items():
            text = name, repr(raw_step), shared_text, names
            if text not in self._parsed:
                size = text_size(raw_step) + self._option_sizes[shared_text]
                self._parsed_size += size
                _check_size(self._parsed_size, name)
                step = parse_step(name, raw_step, shared, self._flags, raw_steps, self._options)
                self._parsed[text] = step, self._identity(step), size
                for warning in lane_warnings(step):
                    self._lane_warnings.setdefault(warning.problem, warning)
                if "LAUNCH_" in text[1] or "LAUNCH_" in shared_text:
                    self._unexpanded |= {(each.key, each.problem): each for each in unexpanded_variables(step.task)}
            steps[name] = self._parsed[text]
        self._note_unused_by_lanes(shared, [step.task for step, _, _ in steps.values()])
        return steps

    def _note_unused_by_lanes(self, shared: RawSpec, tasks: Collection[Task]) -> None:
        for name in (name for name in FOR_COMMANDS if shared.get(name) is not None):
            problem = "only commands take this, and a lane runs in launch's own Python."
            if all(task.lane for task in tasks):
                raise BadValue((name,), f"{problem} Remove it.")
            if any(task.lane for task in tasks):
                self._lane_warnings[name] = BadValue((name,), f"{problem} Move it into the steps that are commands.")

    def _identity(self, step: Step) -> str:
        """A text that is equal for two steps exactly if they would do the same work, given the same inputs."""
        task = step.task
        if id(task.options) not in self._option_texts:
            self._option_texts[id(task.options)] = json.dumps(unstructure(task.options), sort_keys=True)
        settings = task.settings and json.dumps(task.settings, sort_keys=True)
        work = (task.step, task.lane, settings, task.command, task.cache, task.files, task.code, *task.gathers)
        return repr((work, step.shards, step.reads, step.follows)) + self._option_texts[id(task.options)]

    def tasks(self) -> tuple[Task, ...]:
        nodes = list(self._nodes.values())
        by_step = sorted(nodes, key=lambda node: self._step_rank[node.step.task.step])
        place = {node: index for index, node in enumerate(by_step)}
        # Tasks are easiest to read grouped by step. That is a dependency order too, unless the sweep changes the edges.
        if all(place[other] < place[node] for node in nodes for other in _earlier_nodes(node)):
            nodes = by_step
        totals, seen = Counter(node.step.task.step for node in nodes), Counter[str]()
        tasks: list[Task] = []
        for node in nodes:
            name = node.step.task.step
            node.id = name if totals[name] == 1 else f"{name}.{seen[name]}"
            seen[name] += 1
            tasks += _expand_shards(node)
        return tuple(tasks)


def _gathered_steps(step: Step) -> list[str]:
    return [name for gather in step.task.gathers.values() for name in gather.steps]


def _earlier_nodes(node: _Node) -> list[_Node]:
    """Those that it only gathers, and then those that must succeed."""
    required = list(node.predecessors.values())
    gathered = dict.fromkeys(other for group in node.gathered.values() for other in group.nodes)
    return [*(other for other in gathered if other not in required), *required]


def _section(spec: RawSpec, name: str) -> RawSpec:
    return section if isinstance(section := spec.get(name), dict) else structure(dict[str, Plain], section, (name,))


def _check_size(size: int, step: str) -> None:
    if size > MAX_EXPANDED_BYTES:
        fix = "Use fewer sweep points or shards, or put long text in a file."
        raise BadValue(("steps", step), f"the tasks of a run may hold {MAX_EXPANDED} of text together. {fix}")


def _dependency_order(edges: dict[str, tuple[str, ...]]) -> list[str]:
    """The steps in the order they were written, except that each comes after those it needs."""
    try:
        TopologicalSorter(edges).prepare()
    except CycleError as error:
        circle = error.args[1]
        problem = f"these steps wait for each other: {' -> '.join(circle)}. Remove an edge."
        raise BadValue(("steps", circle[0]), problem) from None
    order: dict[str, None] = {}
    stack = list(reversed(edges))
    while stack:
        if waiting := [other for other in edges[stack[-1]] if other not in order]:
            stack += reversed(waiting)
        else:
            order[stack.pop()] = None
    return list(order)


def _expand_shards(node: _Node) -> list[Task]:
    """The node's one task, or a task for each shard followed by a CPU task that merges their outputs."""
    step, needs = node.step, tuple(other.id for other in _earlier_nodes(node))
    gathers = {
        name: replace(
            step.task.gathers[name],
            tasks=tuple(each.id for each, _ in group.pairs),
            scored_by=tuple(scorer.id for _, scorer in group.pairs),
        )
        for name, group in node.gathered.items()
    }
    task = replace(
        step.task,
        id=node.id,
        point=node.point,
        needs=needs,
        optional_needs=len(needs) - len(node.predecessors),
        gathers=gathers,
        follows=tuple(node.predecessors[name].id for name in step.follows),
        inputs={name: node.predecessors[name].id for name in step.reads},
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
