"""What is installed where a child will run. No package is imported to find out."""

import json
import os
import platform
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from ..base.errors import LaunchError
from ..base.programs import ProbeError, ask, reading
from . import toolkit
from .interpreter import Interpreter, default_interpreter, find_interpreter

_PRINT_PATH = "import sys; path = sys.path[:]; sys.path[:] = filter(None, path); import json; print(json.dumps(path))"
_DECIDE_THE_PATH = ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONNOUSERSITE", "PYENV_VERSION")
_TIMEOUT_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class Software:
    python: Interpreter | None = None
    # The command names no Python, so `python` is the one on PATH.
    guessed: bool = False
    # By normalized name, as in "jax-cuda13-plugin".
    packages: dict[str, str] = field(default_factory=dict)
    cuda: toolkit.Toolkit = field(default_factory=toolkit.Toolkit)
    arm_host: bool = False
    search_path: tuple[str, ...] = ()

    def version(self, package: str) -> tuple[int, ...]:
        """The release's three numbers, or an empty tuple if it is not installed."""
        return release(self.packages.get(normalized(package)))


def normalized(package: str) -> str:
    return re.sub(r"[-_.]+", "-", package).lower()


def release(version: str | None) -> tuple[int, ...]:
    numbers = re.match(r"\d+(\.\d+)*", version or "")
    return (*map(int, numbers[0].split(".")), 0, 0)[:3] if numbers else ()


def inspect_software(
    command: Sequence[str], environment: Mapping[str, str], *, python: str | None = None, guess: bool = True
) -> Software:
    """`python` is the interpreter that the user has named, if any."""
    found, guessed = find_interpreter(command, environment), False
    if python is not None:
        path = shutil.which(Path(python).expanduser(), path=environment.get("PATH"))
        if path is None:
            raise LaunchError(f"python: there is no program {python!r}. Name the interpreter that the command runs.")
        found = Interpreter(**(vars(found) if found else {}) | {"path": str(Path(path).absolute())})
    elif found is None and guess and (path := default_interpreter(environment)):
        found, guessed = Interpreter(path=path), True
    folders: Sequence[Path] = ()
    if found is not None:
        try:
            folders = _search_path(found.path, tuple((name, environment.get(name)) for name in _DECIDE_THE_PATH))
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
    """Only this is cached. The folders are read anew, since an earlier step may have installed something."""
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
    """A source checkout's metadata folder has no version in its name."""
    for name in ("METADATA", "PKG-INFO"):
        with suppress(OSError):
            if line := re.search(r"^Version: (\S+)", (metadata / name).read_text(errors="replace"), re.M):
                return line[1]
    return "0"
