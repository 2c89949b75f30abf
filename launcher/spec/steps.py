"""Validating one resolved step into the task that it describes."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ..base.errors import BadValue, Key, LaunchError, suggest
from ..base.files import expand_glob
from ..base.frozen import frozen, frozen_kw_only
from ..base.typed import (
    OUTPUT_PREFIX,
    OWN_OUTPUT,
    Plain,
    paths_in,
    structure,
    structure_settings,
    typed_fields,
    unstructure,
)
from ..hardware.probes.masks import MASKS
from ..hardware.target import GpuRequest
from ..lane import Lane, LaneError, setting
from ..plugins import lane_versions, load_lane
from . import runtime_options
from .gathers import Gather, is_gather, parse_gather
from .schema import Options, Parallel, Task, referenced_steps
from .tree import merged

OPTION_KEYS = tuple(typed_fields(Options))

_STEP_NAME = re.compile(r"\w[\w-]{0,63}")
_SCRIPT_SUFFIXES = (".py", ".sh", ".bash", ".R", ".jl", ".js", ".pl", ".rb")
_RESERVED_VARIABLES = (*MASKS.values(), "LAUNCH_OUTPUT", "LAUNCH_ATTEMPT", "LAUNCH_SHARD", "LAUNCH_SHARDS")


@frozen_kw_only
class Flags:
    """`--gpu` and `--parallel`, which override the spec. A step that itself sets `gpu: none` stays on the CPU."""

    gpu: GpuRequest | None = None
    parallel: Parallel | None = None


@frozen_kw_only
class _StepKeys:
    """The keys of a step, other than `with` and the options."""

    lane: str | None = None
    command: tuple[str, ...] | None = None
    needs: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    code: tuple[str, ...] | None = None
    shards: int = setting("", 1, minimum=1, maximum=10_000)
    cache: bool | None = None


_ALL_STEP_KEYS = (*typed_fields(_StepKeys), "with", *OPTION_KEYS)


@frozen
class Step:
    """A validated step. Its `task` has no id, point or edges yet, as those depend on the rest of the graph."""

    task: Task
    shards: int
    # The steps whose output at the same point it reads. What it reads of other points is in the task's `gathers`.
    reads: tuple[str, ...]
    # The steps that its `needs` key lists.
    follows: tuple[str, ...]
    # A lane's prepared settings.
    settings: object = None


def check_keys(names: Collection[str], known: Collection[str], key: Key) -> None:
    """Refuses the first of `names` that is not `known`."""
    for name in names:
        if name not in known:
            raise BadValue((*key, name), f"unknown key. {suggest(name, known)}")


def parse_options(scope: Mapping[str, Plain], key: Key) -> Options:
    """Validates the options in `scope`, which is the top of a spec or a step. A null value counts as not set."""
    values = {name: scope[name] for name in OPTION_KEYS if scope.get(name) is not None}
    if isinstance(env := values.get("env"), dict):
        values["env"] = {name: value for name, value in env.items() if value is not None}
    options = structure(Options, values, key)
    for name in options.env:
        if not re.fullmatch(r"[^=\0]+", name):
            raise BadValue((*key, "env", name), "this cannot name a variable. Write `NAME: value`.")
        if name in _RESERVED_VARIABLES:
            is_mask = name in MASKS.values()
            hint = "Set it in the shell that runs launch, or use resources.gpu." if is_mask else "Remove it."
            raise BadValue((*key, "env", name), f"launch sets this for each task. {hint}")
    for name in options.secrets:
        if not re.fullmatch(r"[A-Za-z_]\w{0,63}", name, re.A) or name in options.env:
            fix = "list the names of variables, as in [HF_TOKEN], and leave them out of `env`."
            raise BadValue((*key, "secrets"), fix)
    return options


def parse_step(
    name: str,
    raw_step: Plain,
    shared: Mapping[str, Plain],
    flags: Flags,
    step_names: Collection[str],
    options_cache: dict[str, Options],
) -> Step:
    """Validates one step. `shared` holds the options at the top level of the spec.

    `options_cache` keeps validated options between calls, since most tasks of a sweep have the same ones.
    """
    key = ("steps", name)
    if not _STEP_NAME.fullmatch(name):
        raise BadValue(key, "a step's name is up to 64 letters, digits, `_` and `-`. Rename it.")
    if not isinstance(raw_step, dict):
        raise BadValue(key, "a step is `key: value` pairs, with a `lane` or a `command`.")
    check_keys(raw_step, _ALL_STEP_KEYS, key)
    if isinstance(raw_step.get("command"), str):
        raise BadValue((*key, "command"), 'expected a list, as in [python, train.py] or [bash, -c, "a | b"].')
    keys = structure(_StepKeys, {name: raw_step[name] for name in typed_fields(_StepKeys) if name in raw_step}, key)
    if bool(keys.lane) == bool(keys.command):
        raise BadValue(key, "a step has either a `lane` or a `command`. Give exactly one.")

    if (text := repr((shared, [item for item in raw_step.items() if item[0] in OPTION_KEYS]))) not in options_cache:
        options_cache[text] = _step_options(raw_step, shared, flags, key)
    options = options_cache[text]
    if keys.lane:
        options = runtime_options.for_lane(options, raw_step, key)
        task, settings = _lane_task(Task(id=name, step=name, options=options), keys, raw_step.get("with"), key)
    else:
        task, settings = _command_task(options, keys, raw_step, key), None
    for part in ("inputs", "code", "python"):
        if (value := raw_step.get(part, shared.get(part))) and OWN_OUTPUT in repr(value):
            problem = "${output} is empty until the task has run. Use it in `command`, `env` or `with`."
            raise BadValue((*key, part), problem)
    task = _with_inputs(task, keys.inputs, (*key, "inputs"))
    parts = {"with": raw_step.get("with"), "command": task.command, "env": task.options.env, "cwd": options.cwd}
    edges = {part: referenced_steps(value) for part, value in parts.items()}
    edges |= {"inputs": referenced_steps(raw_step.get("inputs")), "needs": list(keys.needs)}
    gathers: dict[str, Gather] = {}
    for part, others in edges.items():
        for other in others:
            if is_gather(other) and part != "needs":
                gathers[other] = parse_gather(other, step_names, (*key, part))
            elif other not in step_names:
                raise BadValue((*key, part), f"there is no step {other!r}. {suggest(other, step_names)}")
    # Taken from the prepared settings, since a lane may have dropped an input that it will not use.
    reads = referenced_steps(task.settings) + edges["command"] + edges["env"] + edges["inputs"] + edges["cwd"]
    if gathers:
        task = replace(task, gathers={name: gathers[name] for name in reads if name in gathers})
        reads = [name for name in reads if name not in gathers]
    return Step(task, keys.shards, tuple(dict.fromkeys(reads)), keys.needs, settings)


def check_against_earlier(step: Step, earlier: Callable[[str], Step | None], *, to_run: bool = True) -> None:
    """Runs the lane's `require` and `check`. `earlier` returns the step that makes an output, if one step does."""

    def origin(path: Path) -> object:
        maker = next(map(earlier, referenced_steps(str(path))), None)
        return maker and maker.settings

    if step.task.lane:
        lane = load_lane(step.task.lane)
        with _locating_lane_errors(("steps", step.task.step)):
            if lane.require and to_run:
                lane.require(step.settings)
            if lane.check:
                lane.check(step.settings, origin)


def lane_warnings(step: Step) -> list[BadValue]:
    """What the step's lane warns of in its settings."""
    if not step.task.lane or (warnings := load_lane(step.task.lane).warnings) is None:
        return []
    key = ("steps", step.task.step)
    with _locating_lane_errors(key):
        return [BadValue((*key, "with"), warning) for warning in warnings(step.settings)]


@contextmanager
def _locating_lane_errors(key: Key) -> Iterator[None]:
    """Turns a `LaneError` in the block into a `BadValue` at the setting that it names."""
    try:
        yield
    except LaneError as error:
        raise BadValue((*key, "with", *filter(None, [error.key])), str(error)) from None


def _step_options(raw_step: Mapping[str, Plain], shared: Mapping[str, Plain], flags: Flags, key: Key) -> Options:
    """The spec's options, overridden by the step's and then by the command line's flags."""
    options = parse_options({name: merged(shared.get(name), raw_step.get(name)) for name in OPTION_KEYS}, key)
    resources = options.resources
    declines_gpu = "gpu" in structure(dict[str, Plain], raw_step.get("resources")) and resources.gpu.count == 0
    if flags.gpu is not None and not declines_gpu:
        resources = replace(resources, gpu=flags.gpu)
    if flags.parallel is not None:
        resources = replace(resources, parallel=flags.parallel)
    if resources.gpu.count <= 1 and resources.nodes == 1:
        resources = replace(resources, parallel=Parallel.REPLICATED)
    return runtime_options.with_absolute_paths(replace(options, resources=resources), key)


def _lane_task(task: Task, keys: _StepKeys, raw_settings: Plain, key: Key) -> tuple[Task, object]:
    """Completes the task of a lane step, and returns it with the lane's prepared settings."""
    name = str(keys.lane)
    try:
        lane = load_lane(name)
    except LaunchError as error:
        raise BadValue((*key, "lane"), str(error)) from None
    if keys.shards > 1 and lane.merge is None:
        raise BadValue((*key, "shards"), f"the lane {name} cannot be sharded. Remove this key.")
    if keys.code is not None:
        raise BadValue((*key, "code"), "only a command takes `code`. A lane's code is found from its imports.")
    resources = task.options.resources
    if resources.nodes > 1 and not lane.spans_nodes:
        task = replace(task, options=replace(task.options, resources=resources.on_one_node()))
    elif resources.nodes > 1 and resources.parallel != Parallel.DATA:
        raise BadValue((*key, "resources", "parallel"), "over several nodes a lane is data-parallel. Set this to data.")
    with _locating_lane_errors(key):
        settings = structure_settings(lane.settings, raw_settings, (*key, "with"))
    lane_versions(name)
    with _locating_lane_errors(key):
        settings = lane.prepare(settings) if lane.prepare else settings
    files = _files(path for _, path in paths_in(settings))
    task = replace(task, lane=name, settings=unstructure(settings), files=files, cache=keys.cache is not False)
    return replace(task, speed_settings=_speed_settings(lane, settings)), settings


def _speed_settings[Settings](lane: Lane[Settings], settings: Settings) -> tuple[str, ...]:
    """The names of the settings that change only speed or memory: those so marked, and those of the ladder."""
    kind: type = lane.settings
    on_ladder: Collection[str] = ()
    # A ladder may read an earlier step's output, which does not exist yet. Its settings then stay in the cache key,
    # which is safe. A ladder that is really broken fails again in the task, and is reported there.
    with suppress(Exception):
        on_ladder = lane.ladder(settings) if lane.ladder else ()
    return tuple(
        name
        for name, (field, _) in typed_fields(kind).items()
        if name in on_ladder or not field.metadata.get("affects_result", True)
    )


def _command_task(options: Options, keys: _StepKeys, raw_step: Mapping[str, Plain], key: Key) -> Task:
    if raw_step.get("with"):
        raise BadValue((*key, "with"), "only a lane takes `with`. Put a command's settings in its arguments or `env`.")
    command = keys.command or ()
    # Only scripts count as inputs for the cache key. Other arguments may name files that the command writes.
    scripts = [word for word in command if word.endswith(_SCRIPT_SUFFIXES)]
    scripts += [program for program in command[:1] if "/" in program]
    # Unlike `Path.is_file`, this does not raise for an argument that is too long to be a file's name.
    paths = [path for script in scripts if keys.cache and os.path.isfile(path := Path(options.cwd or "", script))]  # noqa: PTH113
    paths = [*map(Path.absolute, paths), *runtime_options.files_of(options, key)]
    name, files, cache = key[-1], _files(paths), bool(keys.cache)
    return Task(id=name, step=name, options=options, command=command, files=files, code=keys.code, cache=cache)


def _with_inputs(task: Task, inputs: Sequence[str], key: Key) -> Task:
    """Adds the files and folders that the step's `inputs` name, or match as globs."""
    files, globs = dict.fromkeys(task.files), []
    for index, pattern in enumerate(inputs):
        if pattern.startswith(OUTPUT_PREFIX):
            continue
        if not (matches := expand_glob(pattern, Path.cwd())):
            problem = f"there is no file or folder {pattern!r}. A relative path or glob starts from {Path.cwd()}."
            raise BadValue((*key, str(index)), problem)
        files |= dict.fromkeys(matches)
        if matches != [str(Path(pattern).expanduser().absolute())]:
            globs.append(pattern)
    return replace(task, files=tuple(files), input_globs=tuple(globs)) if inputs else task


def _files(paths: Iterable[Path]) -> tuple[str, ...]:
    """The distinct paths that exist already, leaving out references to other steps' outputs."""
    return tuple(dict.fromkeys(str(path) for path in paths if not str(path).startswith(OUTPUT_PREFIX)))
