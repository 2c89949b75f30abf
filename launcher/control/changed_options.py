"""The overrides of a resume, which change the resources and retries of the tasks that are left."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..base.errors import BadValue, Key, LaunchError, suggest
from ..base.typed import Plain, structure, unstructure
from ..spec.schema import Options, Parallel, Task
from ..spec.sweep import read_value
from ..spec.tree import flatten, merged, with_value

_CHANGEABLE = ("resources", "retry")
_ABOUT_CARDS = ("resources.gpu", "resources.parallel")


class _Change(NamedTuple):
    override: str
    # None for every step.
    step: str | None
    key: Key
    value: Plain


def change_options(
    all_tasks: Sequence[Task], remaining: Sequence[Task], overrides: Sequence[str]
) -> tuple[list[Task], list[str]]:
    """The `remaining` tasks with the overrides, and a line for each value that changed."""
    changes = [change for override in overrides for change in _parse(override, all_tasks)]
    has_cards = any(task.options.resources.gpu.count for task in all_tasks)
    tasks, lines, made = [], dict[str, None](), dict[object, Options]()
    for task in remaining:
        # The tasks of a sweep go on sharing their options, on which planning and recording rely for their speed.
        if (kind := (task.step, bool(task.merges), repr(task.options))) not in made:
            made[kind] = _changed(task.options, [change for change in changes if _applies(change, task, has_cards)])
            before, after = (flatten(unstructure(each)) for each in (task.options, made[kind]))
            differing = (name for name in after if before.get(name) != after[name])
            lines |= {
                f"steps.{task.step}.{name}: {_show(before[name])} -> {_show(after[name])}": None for name in differing
            }
        tasks.append(replace(task, options=made[kind]))
    return tasks, list(lines)


def _parse(override: str, tasks: Sequence[Task]) -> list[_Change]:
    name, _, text = override.partition("=")
    key, step, origin = tuple(name.split(".")), None, f"override {override!r}"
    if key[0] == "steps" and len(key) > 2:
        step, key = key[1], key[2:]
        if step not in (steps := dict.fromkeys(task.step for task in tasks)):
            raise LaunchError(f"{origin}: the run has no step {step!r}. {suggest(step, steps)}")
    if key[0] not in _CHANGEABLE:
        fix = "For other changes use `launch run`, which reuses what is cached."
        raise LaunchError(f"{origin}: a resume can change only `resources` and `retry`, as in resources.time=8h. {fix}")
    values = flatten({".".join(key): read_value(text, origin)})
    if "resources.nodes" in values:
        raise LaunchError(f"{origin}: a resume cannot change the number of nodes. Start a new run.")
    return [_Change(override, step, tuple(name.split(".")), value) for name, value in values.items()]


def _applies(change: _Change, task: Task, run_has_cards: bool) -> bool:
    """As with `--gpu`, a step that was left on CPU beside others with cards stays there, unless it is named."""
    if ".".join(change.key) not in _ABOUT_CARDS:
        return change.step in (None, task.step)
    if change.step is None:
        return not task.merges and (task.options.resources.gpu.count > 0 or not run_has_cards)
    return not task.merges and change.step == task.step


def _changed(options: Options, changes: Sequence[_Change]) -> Options:
    had_one_device = options.resources.gpu.count <= 1 and options.resources.nodes == 1
    if had_one_device:
        # Planning had replaced the default, which matters again if there are more cards now.
        options = replace(options, resources=replace(options.resources, parallel=Parallel.DATA))
    for change in changes:
        try:
            fields = merged(unstructure(options), with_value({}, change.key, change.value))
            options = structure(Options, fields)
        except BadValue as error:
            raise LaunchError(f"override {change.override!r}: {error}") from None
    if options.resources.gpu.count <= 1 and options.resources.nodes == 1:
        return replace(options, resources=replace(options.resources, parallel=Parallel.REPLICATED))
    return options


def _show(value: object) -> str:
    return "none" if value is None else str(value)
