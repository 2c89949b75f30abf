"""Finding the secrets that a spec names, and refusing a job whose record would hold the value of one."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ..backends import Backend
from ..base import secrets, yaml_text
from ..base.errors import BadValue, LaunchError
from ..base.typed import Plain, unstructure
from ..spec.schema import Task


def declare_secrets(spec: Path | None, overrides: Sequence[str]) -> None:
    """Looks for them before the spec is validated, since an error about it may quote a value or an override."""
    for override in overrides:
        key, _, value = override.partition("=")
        if re.search(r"\bsecrets\b", key):
            secrets.declare(re.findall(r"\w+", value))
    seen: set[Path] = set()
    # What is wrong with a file is reported when the spec is loaded. A pipe is skipped, as it can be read only once.
    with suppress(LaunchError, OSError, RuntimeError, ValueError):
        while spec is not None and spec.is_file() and spec.resolve() not in seen:
            seen.add(spec.resolve())
            if not isinstance(data := yaml_text.read_file(spec)[0], dict):
                return
            secrets.declare(_names_in(data))
            spec = spec.parent / Path(str(data["extends"])).expanduser() if data.get("extends") else None


def _names_in(spec: dict[str, Plain]) -> Iterator[str]:
    steps = spec.get("steps")
    for scope in (spec, *(steps.values() if isinstance(steps, dict) else ())):
        if isinstance(scope, dict) and (names := scope.get("secrets")):
            yield from (name for name in (names if isinstance(names, list) else [names]) if isinstance(name, str))


def refuse_written_secrets(job_name: str, tasks: Sequence[Task], backend: Backend) -> None:
    """A run needs these values as they are, so they cannot be recorded with the secret hidden."""
    names = sorted({name for task in tasks for name in task.options.secrets})
    secrets.declare(names)
    if not secrets.values_of(names):
        return

    def held_by(value: object) -> str | None:
        text = json.dumps(unstructure(value))
        name = next((name for name in names if secrets.is_in(name, text)), None)
        return name and f"the value of the secret {name}, which would be recorded. Let the command read ${name}."

    if problem := held_by(job_name):
        raise BadValue(("name",), f"this holds {problem}")
    if problem := held_by(backend.settings):
        raise LaunchError(f"the site file's settings for {backend.name} hold {problem}")
    for task in tasks:
        if problem := held_by(task):
            raise BadValue(("steps", task.step), f"this step holds {problem}")
