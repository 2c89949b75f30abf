"""The state folder's virtual environments and images: which one a task gets, and making them before it is queued."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Self

from ..base.errors import BadValue, LaunchError
from ..base.typed import OUTPUT_PREFIX
from ..software.containers import Container, Engine, choose_engine, is_local_image
from ..software.runtime import HOST, Runtime
from ..spec.schema import Task
from .digests import Digests, digest_of
from .home import Home
from .project import Project
from .runs import Run
from .seals import files_in

# The modules that build, pull and read requirements are imported where they are used: most runs need none of them.

_EDITABLE = "-editable"
_NAME_LENGTH = 16


def with_environments(tasks: Sequence[Task], home: Home) -> list[Task]:
    """The tasks, each with the name of the environment for its `requirements` as they are now."""
    name_of = cache(lambda requirements, python: _environment_name(requirements, python, home))
    named = []
    for task in tasks:
        try:
            wanted = task.options.requirements
            named.append(task if wanted is None else replace(task, environment=name_of(wanted, task.options.python)))
        except ValueError as error:
            raise LaunchError(f"step {task.step}: requirements: {error}") from None
    return named


def _environment_name(requirements: tuple[str, ...] | str, python: str | None, home: Home) -> str:
    from ..software.requirements import project_files, read_requirements

    declared, digests = read_requirements(requirements, Path.cwd()), Digests(home)
    files = [*declared.archives, *(path for folder in declared.editable for path in project_files(folder))]
    for folder in declared.projects:
        # Building a project leaves a copy of its code in build/.
        sources = Project(folder, home).library_files(folder)
        files += [*project_files(folder), *(Path(path) for path in sources if not path.startswith(f"{folder}/build/"))]
    contents = [declared.texts, python, list(map(digests.of, files)), list(map(str, declared.editable))]
    return digest_of(contents)[:_NAME_LENGTH] + _EDITABLE * bool(declared.editable)


class Runtimes:
    """For a job that is being planned in the working folder. A run's workers use `of_run`."""

    def __init__(self, home: Home, engine: Engine | None, run: Run | None = None) -> None:
        self._home, self._engine, self._run = home, engine, run
        self._snapshot = run and run.record.snapshot
        self._container = cache(self._find_container)

    @classmethod
    def of_run(cls, run: Run) -> Self:
        engine = run.record.site.get("containers")
        return cls(run.home, Engine(str(engine)) if engine else None, run)

    def of(self, task: Task) -> Runtime:
        options = task.options
        if not (task.environment or options.image or options.cwd):
            return HOST
        # On Modal the worker itself runs in the step's image.
        is_inside = self._run is not None and self._run.record.backend == "modal"
        return Runtime(
            directory=options.cwd and self._placed(options.cwd),
            environment=self.environment_folder(task),
            container=self._container(options.image) if options.image and not is_inside else None,
        )

    def environment_folder(self, task: Task) -> Path | None:
        if task.environment is None:
            return None
        # An editable install leads into the code, of which a run that was sent here has a copy of its own.
        if self._run and self._snapshot and self._snapshot.is_sent and task.environment.endswith(_EDITABLE):
            return self._run.folder / "environments" / task.environment
        return self._home.environments / task.environment

    def image_file(self, reference: str) -> Path:
        """Where Apptainer's copy of a registry's image is kept."""
        return self._home.images / f"{digest_of(reference.removeprefix('docker://'))[:_NAME_LENGTH]}.sif"

    def image_identity(self, task: Task, digests: Digests) -> str:
        """For the cache key: the image's contents, or its name where those cannot be known."""
        if (container := self.of(task).container) is None:
            return str(task.options.image)
        if container.engine.has_store:
            from ..software.images import stored_id

            return stored_id(container) or container.image
        if (path := Path(container.image)).is_dir():
            return digest_of(sorted((name, status.st_size, status.st_mtime_ns) for name, status in files_in(path)))
        return digests.of(path) if path.is_file() else container.image

    def prepare(self, tasks: Sequence[Task], notify: Callable[[str], None], *, has_locks: bool = True) -> None:
        """Builds and pulls what these tasks lack. Call it where there is a network, and before a card is held."""
        with_own = [task for task in tasks if task.environment or task.options.image or task.options.cwd]
        if with_own:
            self._home.create()
        for task in {(task.step, id(task.options)): task for task in with_own}.values():
            with _blaming(task, "image"):
                runtime = self.of(task)
                if runtime.container:
                    self._prepare_container(task, runtime.container, notify)
            with _blaming(task, "cwd"):
                # An earlier step may make it.
                folder = runtime.directory
                if (
                    folder
                    and OUTPUT_PREFIX not in folder
                    and not (task.needs or runtime.container or Path(folder).is_dir())
                ):
                    raise LaunchError(f"there is no folder {folder}. Make it, or correct the path.")
            with _blaming(task, "requirements"):
                if runtime.environment:
                    self._build(task, runtime.environment, notify, has_locks=has_locks)

    def _prepare_container(self, task: Task, container: Container, notify: Callable[[str], None]) -> None:
        from ..software.images import fetch_image

        if container.engine == Engine.PYXIS and task.options.resources.nodes > 1:
            raise LaunchError("launch runs Pyxis on one node only. Set resources.nodes=1, or use Apptainer.")
        fetch_image(container, str(task.options.image), notify)

    def _build(self, task: Task, folder: Path, notify: Callable[[str], None], *, has_locks: bool) -> None:
        from ..software.virtual_environments import build, is_built

        requirements, directory = task.options.requirements or (), Path.cwd()
        if self._run and self._snapshot and self._snapshot.is_sent:
            directory = self._run.directory
            requirements = self._placed(requirements) if isinstance(requirements, str) else requirements
        elif self._run and not is_built(folder) and with_environments([task], self._home) != [task]:
            raise LaunchError(
                "they have changed since the run was submitted, and its environment is gone. Pass --code."
            )
        is_project = isinstance(requirements, str) and requirements.endswith("pyproject.toml")
        if is_project and Path(str(requirements)).with_name("uv.lock").exists() and not is_built(folder):
            notify("note: uv.lock is not read. To keep its versions, name a file that `uv export` wrote.")
        build(folder, requirements, directory, notify, python=task.options.python, has_locks=has_locks)

    def _placed(self, path: str) -> str:
        moved: Mapping[str, str] = self._snapshot.moved if self._snapshot else {}
        return str(self._home.path / moved[path]) if path in moved else os.path.expanduser(path)  # noqa: PTH111

    def _find_container(self, image: str) -> Container:
        engine = choose_engine(image, self._engine)
        if is_local_image(image):
            return Container(engine, self._placed(image))
        return Container(engine, str(self.image_file(image)) if engine.reads_sif else image.removeprefix("docker://"))


@contextmanager
def _blaming(task: Task, option: str) -> Iterator[None]:
    try:
        yield
    except LaunchError as error:
        raise BadValue(("steps", task.step, option), str(error)) from None
