"""What a command runs in: its working folder, and its own virtual environment or container if it has one."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import chdir, nullcontext
from dataclasses import replace
from pathlib import Path

from ..base.frozen import frozen_kw_only
from .containers import Container
from .interpreter import Interpreter
from .packages import Software, inspect_software


@frozen_kw_only
class Runtime:
    # The step's `cwd`. It may still hold a `${output}`.
    directory: str | None = None
    environment: Path | None = None
    container: Container | None = None

    def activated(self, env: Mapping[str, str]) -> dict[str, str]:
        """The variables as the environment's `activate` script would leave them."""
        if self.environment is None:
            return dict(env)
        path = os.pathsep.join([str(self.environment / "bin"), env.get("PATH", os.defpath)])
        kept = {name: value for name, value in env.items() if name != "PYTHONHOME"}
        return kept | {"PATH": path, "VIRTUAL_ENV": str(self.environment)}

    def kind_of(self, command: Sequence[str], find_on_host: Callable[[Sequence[str]], Interpreter | None]) -> object:
        """Equal for commands that run the same Python here in the same way, so that a sweep inspects it once."""
        return find_on_host(command), self != HOST and tuple(command[:3])

    def inspect(
        self, command: Sequence[str], env: Mapping[str, str], *, python: str | None = None, guess: bool = True
    ) -> Software:
        """As `inspect_software`, inside this runtime."""
        with chdir(self.directory) if self.directory and Path(self.directory).is_dir() else nullcontext():
            if self.container:
                from .images import inspect_image  # Most runs have no image, and start sooner without it.

                return inspect_image(self.container, command, env, python)
            if self.environment is None:
                return inspect_software(command, env, python=python, guess=guess)
            # Here `python` was the interpreter that the environment was made from.
            software = inspect_software(command, self.activated(env))
            return replace(software, guessed=False, environment=str(self.environment))


# The machine as it is, in the folder where launch runs.
HOST = Runtime()
