"""Cache keys: a hash of everything that a task's result may depend on. docs/cache.md lists that for users."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from ..base.errors import LaunchError
from ..base.frozen import frozen
from ..base.typed import unstructure
from ..plugins import lane_versions
from ..rules.plan import Plan
from ..rules.rule import ALLOCATOR, TORCH_FRACTION
from ..software.interpreter import interpreter_finder
from ..software.packages import Software
from ..spec.schema import Task, fill_outputs, map_text
from .code import Code
from .digests import Digests, digest_of
from .home import Home
from .runtimes import Runtimes

# A kind of thing that a key covers, such as "setting" or "file", and the values of those things by their names.
type Part = tuple[str, Mapping[str, object]]


@frozen
class CacheKey:
    name: str
    # What went into it, to say why two keys differ.
    parts: Sequence[Part]


def output_identity(key: str, version: str | None) -> str:
    """How a follower's key names a cached output. With the version in it, the follower is made again when that is."""
    return f"{key}@{version}"


class Interpreters:
    """The Python of each command, or the default one where its words show none. Each is inspected once."""

    def __init__(self, inherited: Mapping[str, str], runtimes: Runtimes) -> None:
        self._inherited, self.runtimes = inherited, runtimes
        self._finder = cache(lambda env: interpreter_finder({**inherited, **dict(env)}))
        self._inspected: dict[object, Software] = {}

    def of(self, task: Task) -> Software:
        env, python, runtime = tuple(task.options.env.items()), task.options.python, self.runtimes.of(task)
        if (kind := (env, python, runtime, runtime.kind_of(task.command, self._finder(env)))) not in self._inspected:
            self._inspected[kind] = runtime.inspect(task.command, {**self._inherited, **dict(env)}, python=python)
        return self._inspected[kind]


class KeyMaker:
    """Makes the keys of one job's tasks, reading each file once."""

    def __init__(
        self,
        home: Home,
        directory: str,
        tasks: Mapping[str, Task],
        code: Code,
        interpreters: Interpreters,
        digests: Digests,
    ) -> None:
        self._tasks = tasks
        self._directory, self._code, self._interpreters, self._digests = directory, code, interpreters, digests
        self._group = cache(lambda index: _hashed(code.current(index, home, digests)))
        self._packages: dict[int, tuple[Mapping[str, object], str]] = {}
        self._images: dict[str, str] = {}

    def key(self, task: Task, plan: Plan, upstream: Mapping[str, str], copies: Sequence[str] = ()) -> CacheKey | None:
        """None for a task whose code is not known. A task that gathers must come from `gather`.

        `upstream` has, by task id, the identity of each task that this one needs. `copies` are read in place of
        `task.files`. The names of steps, the card, and a lane's file names are left out of the hash, so that a renamed
        step, an equivalent card or a moved file still hits.
        """
        if task.id not in self._code.groups_of:
            return None
        try:
            # The suffix can decide how a file is read.
            contents = {
                name: self._digests.of(path := Path(copy)) + path.suffix * path.is_file()
                for name, copy in zip(task.files, copies or task.files, strict=True)
            }
        except OSError as error:
            raise LaunchError(f"cannot read {error.filename}, an input of {task.id}: {error.strerror}.") from None
        outputs = {step: upstream[task_id] for step, task_id in task.inputs.items()}
        for name, gather in task.gathers.items():
            outputs[name] = digest_of([(self._tasks[other].point, upstream[other]) for other in gather.tasks])
        settings = {name: value for name, value in task.settings.items() if name not in task.speed_settings}
        resources, code = task.options.resources, list(map(self._group, self._code.groups_of[task.id]))
        packages, packages_digest = self._packages_of(task)
        other = {
            "the lane": task.lane,
            "the working folder": None if task.lane else fill_outputs(task.options.cwd, outputs) or self._directory,
            "the mesh": [resources.parallel, plan.target.device_count, resources.nodes],
            "the shard": unstructure(task.shard),
        }
        if task.options.image:
            other["the image"] = self._image_identity(task)
        rewrites = {name: value for name, value in plan.rewrites.items() if name not in (ALLOCATOR, TORCH_FRACTION)}
        # What a user's rule sets counts as the spec's `env` does.
        rules = {rule.id: rule.changes for rule in plan.rules if rule.id in task.options.rules.add}
        hashed = [
            fill_outputs([map_text(settings, lambda text: contents.get(text, text)), task.command], outputs),
            fill_outputs(task.options.env, outputs),
            list(contents.values()) if task.lane else contents,
            [list(outputs.values()), [upstream[shard] for shard in task.merges]],
            sorted(upstream[need] for need in task.follows),
            [other, rewrites, list(rules.values()), packages_digest, [digest for _, digest in code]],
        ]
        parts: list[Part] = [
            ("setting", settings),
            ("", other | {"the command": task.command}),
            ("variable", task.options.env),
            ("file", {name.removeprefix(f"{self._directory}/"): digest for name, digest in contents.items()}),
            *(("file", files) for files, _ in code),
            ("package", packages),
            ("rewrite", rewrites),
            ("rule", rules),
            ("step", {need: upstream[need] for need in task.needs}),
        ]
        return CacheKey(f"{task.lane or 'command'}-{digest_of(hashed)[:24]}", parts)

    def _image_identity(self, task: Task) -> str:
        if (image := str(task.options.image)) not in self._images:
            self._images[image] = self._interpreters.runtimes.image_identity(task, self._digests)
        return self._images[image]

    def _packages_of(self, task: Task) -> tuple[Mapping[str, object], str]:
        if task.lane:
            return _hashed(lane_versions(task.lane))
        if id(software := self._interpreters.of(task)) not in self._packages:
            packages = software.own_packages
            if software.environment:
                # A package from git or from a folder can change and keep its version.
                packages |= {"the requirements": str(task.environment)}
            python = re.search(r"/python(\d\.\d+t?)\b", " ".join(software.search_path))
            self._packages[id(software)] = _hashed(packages | {"python": python and python[1]})
        return self._packages[id(software)]


def _hashed(values: Mapping[str, object]) -> tuple[Mapping[str, object], str]:
    return values, digest_of(values)
