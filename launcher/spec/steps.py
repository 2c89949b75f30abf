"""Validating one resolved step into the task that it describes."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from ..base.errors import BadValue, Key, LaunchError, suggest
from ..base.typed import OUTPUT_PREFIX, structure, typed_fields, unstructure
from ..hardware.probes.masks import MASKS
from ..hardware.target import GpuRequest
from ..lane import LaneError, setting
from ..plugins import lane_versions, load_lane
from .schema import Options, Parallel, Task, referenced_steps

OPTION_KEYS = tuple(typed_fields(Options))

_STEP_NAME = re.compile(r"\w[\w-]{0,63}")
_SCRIPT_SUFFIXES = (".py", ".sh", ".bash", ".R", ".jl", ".js", ".pl", ".rb")
_RESERVED_VARIABLES = (*MASKS.values(), "LAUNCH_OUTPUT", "LAUNCH_ATTEMPT", "LAUNCH_SHARD", "LAUNCH_SHARDS")


@dataclass(frozen=True, kw_only=True)
class Flags:
    """`--gpu` and `--parallel`, which beat the spec in every step that has not turned the GPU down."""

    gpu: GpuRequest | None = None
    parallel: Parallel | None = None


@dataclass(frozen=True, kw_only=True)
class _StepKeys:
    lane: str | None = None
    command: tuple[str, ...] | None = None
    needs: tuple[str, ...] = ()
    inputs: tuple[Path, ...] = ()
    shards: int = setting("", 1, minimum=1, maximum=10_000)
    cache: bool | None = None


@dataclass(frozen=True)
class Step:
    """`task` lacks its id, point and edges, which depend on the rest of the graph."""

    task: Task
    shards: int
    reads: tuple[str, ...]
    follows: tuple[str, ...]
    # A lane's prepared settings.
    settings: Any = None


def check_keys(given: Collection[str], known: Collection[str], key: Key) -> None:
    for name in given:
        if name not in known:
            raise BadValue((*key, name), f"unknown key. {suggest(name, known)}")


def parse_options(scope: Mapping[str, Any], key: Key) -> Options:
    given = {name: scope[name] for name in OPTION_KEYS if scope.get(name) is not None}
    if isinstance(given.get("env"), dict):
        given["env"] = {name: value for name, value in given["env"].items() if value is not None}
    options = structure(Options, given, key)
    for name in options.env:
        if not re.fullmatch(r"[^=\0]+", name):
            raise BadValue((*key, "env", name), "this cannot name a variable. Write `NAME: value`.")
        if name in _RESERVED_VARIABLES:
            is_mask = name in MASKS.values()
            hint = "Set it in the shell that runs launch, or use resources.gpu." if is_mask else "Remove it."
            raise BadValue((*key, "env", name), f"launch sets this for each task. {hint}")
    for name in options.secrets:
        if not re.fullmatch(r"[A-Za-z_]\w{0,63}", name, re.A) or name in options.env:
            raise BadValue(
                (*key, "secrets"), "list the names of variables, as in [HF_TOKEN], and leave them out of `env`."
            )
    return options


def parse_step(
    name: str,
    given: Any,
    shared: Mapping[str, Any],
    flags: Flags,
    step_names: Collection[str],
    known_options: dict[str, Options] | None = None,
) -> Step:
    """`known_options` remembers those of earlier calls, which a sweep's tasks mostly share."""
    key = ("steps", name)
    if not _STEP_NAME.fullmatch(name):
        raise BadValue(key, "a step's name is up to 64 letters, digits, `_` and `-`. Rename it.")
    if not isinstance(given, dict):
        raise BadValue(key, "a step is `key: value` pairs, with a `lane` or a `command`.")
    check_keys(given, (*typed_fields(_StepKeys), "with", *OPTION_KEYS), key)
    if isinstance(given.get("command"), str):
        raise BadValue((*key, "command"), 'expected a list, as in [python, train.py] or [bash, -c, "a | b"].')
    keys = structure(_StepKeys, {name: given[name] for name in typed_fields(_StepKeys) if name in given}, key)
    if bool(keys.lane) == bool(keys.command):
        raise BadValue(key, "a step has either a `lane` or a `command`. Give exactly one.")

    known_options = {} if known_options is None else known_options
    if (text := repr((shared, [given.get(option) for option in OPTION_KEYS]))) not in known_options:
        known_options[text] = _step_options(given, shared, flags, key)
    task = Task(id=name, step=name, options=known_options[text])
    if keys.lane:
        task, settings = _lane_task(task, keys, given.get("with"), key)
    else:
        task, settings = _command_task(task, keys, given, key), None
    written = {
        "with": given.get("with"),
        "command": task.command,
        "env": task.options.env,
        "inputs": given.get("inputs"),
    }
    edges = {part: referenced_steps(value) for part, value in written.items()} | {"needs": list(keys.needs)}
    for part, others in edges.items():
        for other in others:
            if other not in step_names:
                raise BadValue((*key, part), f"there is no step {other!r}. {suggest(other, step_names)}")
    # Taken from the prepared settings, since a lane may have dropped an input that it will not use.
    reads = referenced_steps([task.settings, task.command, task.options.env, edges["inputs"] and given["inputs"]])
    return Step(task, keys.shards, tuple(dict.fromkeys(reads)), keys.needs, settings)


def check_against_earlier(step: Step, earlier: Callable[[str], Step], *, to_run: bool = True) -> None:
    def origin(path: Path) -> Any:
        names = referenced_steps(str(path))
        return earlier(names[0]).settings if names else None

    if step.task.lane:
        lane = load_lane(step.task.lane)
        with _blaming(("steps", step.task.step)):
            if lane.require and to_run:
                lane.require(step.settings)
            if lane.check:
                lane.check(step.settings, origin)


@contextmanager
def _blaming(key: Key) -> Iterator[None]:
    try:
        yield
    except LaneError as error:
        raise BadValue((*key, "with", *filter(None, [error.key])), str(error)) from None


def _step_options(given: Mapping[str, Any], shared: Mapping[str, Any], flags: Flags, key: Key) -> Options:
    merged = {name: _merged(shared.get(name), given.get(name)) for name in OPTION_KEYS}
    options = parse_options(merged, key)
    resources = options.resources
    turned_down = "gpu" in (given.get("resources") or {}) and resources.gpu.count == 0
    if flags.gpu is not None and not turned_down:
        resources = replace(resources, gpu=flags.gpu)
    if flags.parallel is not None:
        resources = replace(resources, parallel=flags.parallel)
    if resources.gpu.count <= 1 and resources.nodes == 1:
        resources = replace(resources, parallel=Parallel.REPLICATED)
    return replace(options, resources=resources)


def _merged(shared: Any, own: Any) -> Any:
    if not isinstance(shared, dict) or not isinstance(own, dict):
        return shared if own is None else own
    return shared | {
        name: _merged(shared.get(name), value) if isinstance(value, dict) else value for name, value in own.items()
    }


def _lane_task(task: Task, keys: _StepKeys, given: Any, key: Key) -> tuple[Task, Any]:
    name = str(keys.lane)
    try:
        lane = load_lane(name)
    except LaunchError as error:
        raise BadValue((*key, "lane"), str(error)) from None
    if keys.shards > 1 and lane.merge is None:
        raise BadValue((*key, "shards"), f"the lane {name} cannot be sharded. Remove this key.")
    resources = task.options.resources
    if resources.nodes > 1 and not lane.spans_nodes:
        task = replace(task, options=replace(task.options, resources=resources.on_one_node()))
    elif resources.nodes > 1 and resources.parallel != Parallel.DATA:
        raise BadValue((*key, "resources", "parallel"), "over several nodes a lane is data-parallel. Set this to data.")
    settings = structure(lane.settings, given, (*key, "with"))
    lane_versions(name)
    with _blaming(key):
        settings = lane.prepare(settings) if lane.prepare else settings
    files = _files([*_paths(settings), *keys.inputs])
    task = replace(task, lane=name, settings=unstructure(settings), files=files, cache=keys.cache is not False)
    return task, settings


def _command_task(task: Task, keys: _StepKeys, given: Mapping[str, Any], key: Key) -> Task:
    if given.get("with"):
        raise BadValue((*key, "with"), "only a lane takes `with`. Put a command's settings in its arguments or `env`.")
    command = keys.command or ()
    # Other arguments may name files that the command writes, so only its scripts are taken for inputs.
    scripts = [word for word in command if word.endswith(_SCRIPT_SUFFIXES)] + [
        word for word in command[:1] if "/" in word
    ]
    found = [Path(script).absolute() for script in scripts if keys.cache and os.path.isfile(script)]  # noqa: PTH113
    return replace(task, command=command, files=_files([*found, *keys.inputs]), cache=bool(keys.cache))


def _files(paths: list[Path]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(str(path) for path in paths if not str(path).startswith(OUTPUT_PREFIX)))


def _paths(value: Any) -> Iterator[Path]:
    if isinstance(value, Path):
        yield value
    elif is_dataclass(value):
        yield from _paths([getattr(value, field.name) for field in fields(value)])
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _paths(item)
