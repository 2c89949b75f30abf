"""Getting a container's image before a job needs it, and looking at the Python inside."""

import json
import os
import re
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from ..base.errors import LaunchError, Refusal
from ..base.programs import ask, reading
from .containers import Access, Container, Engine, in_container, inherited_inside, is_local_image
from .interpreter import Interpreter, find_interpreter
from .packages import Software, normalized
from .toolkit import Toolkit

_ANSWER_SECONDS = 60
# Pyxis and Podman may first have to fetch the image onto the node.
_START_SECONDS = 3600
_FIND_PYTHON = 'for name in "$@"; do path=$(command -v "$name") && exec "$path" -c "$0"; done; echo null'
# An image's Python may be as old as 3.6.
_DESCRIBE = """
import sys
sys.path[:] = filter(None, sys.path)
import json, os, shutil
folders = filter(os.path.isdir, reversed(sys.path))
names = [name for folder in folders for name in os.listdir(folder) if name.endswith((".dist-info", ".egg-info"))]
print(json.dumps([sys.executable, sys.path, names, shutil.which("nvcc")]))
"""


def fetch_image(container: Container, reference: str, notify: Callable[[str], None]) -> None:
    """Does nothing if the image is here. `reference` is the image as the spec names it."""
    engine, image = container.engine, container.image
    if is_local_image(reference) and not Path(image).exists():
        raise LaunchError(f"there is no file or folder {image}. Correct the path, or name an image of a registry.")
    if engine == Engine.PYXIS:
        if not ask(["srun", "--help"], os.environ, _ANSWER_SECONDS).says("--container-image"):
            raise Refusal("the site says `containers: pyxis`, and srun has no --container-image. Correct the site.")
    elif engine.has_store and stored_id(container) is None:
        notify(f"Pulling {image} with {engine}")
        _pull([engine.program, "pull", image])
    elif engine.reads_sif and not (path := Path(image)).exists():
        notify(f"Pulling {reference} with {engine}")
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{os.urandom(6).hex()}.{path.name}")
        try:
            _pull([engine.program, "pull", str(partial), reference if "://" in reference else f"docker://{reference}"])
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _pull(command: Sequence[str]) -> None:
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", check=False)
    if result.returncode:
        said = "".join(result.stderr.strip().splitlines()[-1:]).rstrip(".")
        raise Refusal(f"{command[0]} cannot pull {command[-1]}: {said}. Check its name, and that {command[0]} works.")


def stored_id(container: Container) -> str | None:
    """The image's hash in the store of Docker or Podman, if it is there."""
    command = [container.engine.program, "image", "inspect", "--format={{.Id}}", container.image]
    answer = ask(command, os.environ, _ANSWER_SECONDS)
    return None if answer.status else answer.stdout.strip()


def remove_container(container: Container, name: str) -> None:
    """One whose engine has a store goes on when the command that started it is killed."""
    if container.engine.has_store:
        ask([container.engine.program, "rm", "--force", name], os.environ, _ANSWER_SECONDS)


def inspect_image(
    container: Container, command: Sequence[str], environment: Mapping[str, str], python: str | None
) -> Software:
    """As `inspect_software`, by starting the container. Pyxis can do that only inside a job."""
    if container.engine == Engine.PYXIS and "SLURM_JOB_ID" not in environment:
        return Software(is_in_image=True)
    named = python or next((word for word in command[:1] if re.fullmatch(r"(.*/)?python[\d.]*", word)), None)
    if (described := _describe(container, (named,) if named else ("python", "python3"))) is None:
        if named:
            raise Refusal(f"the image {container.image} has no {named}. Name a program that it has.")
        return Software(is_in_image=True)
    path, search_path, names, nvcc = described
    # How the command starts Python reads the same on the host, as long as that has a program of the same name.
    on_host = find_interpreter(command, environment)
    parts = (re.split("-", name.rpartition(".")[0]) for name in names)
    return Software(
        python=replace(on_host or Interpreter(path=path), path=path),
        guessed=not (named or on_host),
        packages={normalized(name): next(iter(rest), "0") for name, *rest in parts},
        search_path=tuple(search_path),
        cuda=Toolkit(nvcc=nvcc),
        arm_host=os.uname().machine.startswith(("aarch64", "arm")),
        is_in_image=True,
    )


@cache
def _describe(container: Container, pythons: tuple[str, ...]) -> tuple[str, list[str], list[str], str | None] | None:
    command = ["sh", "-c", _FIND_PYTHON, _DESCRIBE, *pythons]
    arguments, env = in_container(container, command, Access(env=inherited_inside({})))
    with reading(ask(arguments, env, _START_SECONDS, f"{container.engine}, for {container.image},")) as output:
        if (found := json.loads(output.splitlines()[-1])) is None:
            return None
        path, search_path, names, nvcc = found
        return path, search_path, names, nvcc
