"""Lists the packages that are installed for a job's Python, from their metadata and without importing them."""

import json
import os
import platform
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import field, replace
from functools import cache
from pathlib import Path

from ..base.errors import LaunchError
from ..base.frozen import frozen_kw_only
from ..base.programs import ProbeError, ask, reading
from . import toolkit
from .interpreter import Interpreter, default_interpreter, find_interpreter

# The working directory is taken off sys.path before the import, in case it has a json.py.
_PRINT_PATH = "import sys; path = sys.path[:]; sys.path[:] = filter(None, path); import json; print(json.dumps(path))"
# The variables that can change an interpreter's sys.path.
_PATH_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONNOUSERSITE", "PYENV_VERSION")
_TIMEOUT_SECONDS = 60


@frozen_kw_only
class Software:
    python: Interpreter | None = None
    # True if no Python was found in the command, so that `python` is only the default one on PATH.
    guessed: bool = False
    # Versions by normalized package name, such as "jax-cuda13-plugin".
    packages: dict[str, str] = field(default_factory=dict)
    cuda: toolkit.Toolkit = field(default_factory=toolkit.Toolkit)
    arm_host: bool = False
    # The interpreter's sys.path.
    search_path: tuple[str, ...] = ()
    # The step's own virtual environment, if it has `requirements`.
    environment: str | None = None
    # The paths above are inside a container.
    is_in_image: bool = False

    @property
    def own_packages(self) -> dict[str, str]:
        """A remote job has a copy of launch on its path, whether or not the command's Python has it installed."""
        return {name: version for name, version in self.packages.items() if name != "launch"}

    def version(self, package: str) -> tuple[int, ...]:
        """The package's (major, minor, patch), or an empty tuple if it is not installed."""
        return version_numbers(self.packages.get(normalized(package)))[:3]


def normalized(package: str) -> str:
    return re.sub(r"[-_.]+", "-", package).lower()


def version_numbers(version: str | None) -> tuple[int, ...]:
    """The numbers that a version starts with, at least three: "0.12.dev1" gives (0, 12, 0). No version gives ()."""
    match = re.match(r"\d+(\.\d+)*", version or "")
    numbers = tuple(map(int, match[0].split("."))) if match else ()
    return numbers and numbers + (0,) * (3 - len(numbers))


def inspect_software(
    command: Sequence[str], environment: Mapping[str, str], *, python: str | None = None, guess: bool = True
) -> Software:
    """Describes the Python that `command` will run.

    `python` is an interpreter that the user named, which replaces the one in the command. If there is neither,
    `guess` says whether to describe the default Python on PATH.
    """
    found, guessed = find_interpreter(command, environment), False
    if python is not None:
        path = shutil.which(Path(python).expanduser(), path=environment.get("PATH"))
        if path is None:
            raise LaunchError(f"python: there is no program {python!r}. Name the interpreter that the command runs.")
        found = replace(found or Interpreter(path=path), path=str(Path(path).absolute()))
    elif found is None and guess and (path := default_interpreter(environment)):
        found, guessed = Interpreter(path=path), True
    folders: Sequence[Path] = ()
    if found is not None:
        try:
            folders = _search_path(found.path, tuple((name, environment.get(name)) for name in _PATH_VARIABLES))
        except ProbeError as error:
            if not guessed:
                raise LaunchError(f"cannot list the packages of {found.path}: {error}. Repair that Python.") from None
            found = None
    packages = {name: version for folder in reversed(folders) for name, version in _packages_in(folder).items()}
    return Software(
        python=found,
        guessed=guessed,
        packages=packages,
        search_path=tuple(map(str, folders)),
        cuda=toolkit.find_toolkit(environment, folders),
        arm_host=platform.machine().lower().startswith(("aarch64", "arm")),
    )


@cache
def _search_path(python: str, variables: tuple[tuple[str, str | None], ...]) -> tuple[Path, ...]:
    """The interpreter's sys.path. Its folders' contents are not cached, as an earlier step may install packages."""
    environment = {name: value for name, value in (os.environ | dict(variables)).items() if value is not None}
    with reading(ask([python, "-c", _PRINT_PATH], environment, _TIMEOUT_SECONDS, "it")) as output:
        return tuple(Path(entry) for entry in json.loads(output.splitlines()[-1]) if entry)


def _packages_in(folder: Path) -> dict[str, str]:
    found = {}
    with suppress(OSError):
        for entry in os.listdir(folder):  # noqa: PTH208 (a thousand Path objects would slow every task)
            if entry.endswith((".dist-info", ".egg-info")):
                name, _, version = entry.rpartition(".")[0].partition("-")
                found[normalized(name)] = version.partition("-")[0] or _recorded_version(folder / entry)
    return found


def _recorded_version(metadata: Path) -> str:
    """Reads the version from the metadata, for a source checkout, whose .egg-info has no version in its name."""
    for name in ("METADATA", "PKG-INFO"):
        with suppress(OSError):
            if line := re.search(r"^Version: (\S+)", (metadata / name).read_text(errors="replace"), re.M):
                return line[1]
    return "0"
