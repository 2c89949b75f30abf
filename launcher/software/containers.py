"""Running a command in a container: the command line and environment that each engine takes."""

import csv
import io
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from enum import StrEnum
from pathlib import Path

from ..base.errors import Refusal
from ..base.frozen import frozen, frozen_kw_only
from ..hardware.device import Device, Vendor


class Engine(StrEnum):
    APPTAINER = "apptainer"
    # Apptainer's former name, and that of a fork which takes the same options.
    SINGULARITY = "singularity"
    PODMAN = "podman"
    DOCKER = "docker"
    # NVIDIA's plug-in for srun.
    PYXIS = "pyxis"

    @property
    def reads_sif(self) -> bool:
        return self in (Engine.APPTAINER, Engine.SINGULARITY)

    @property
    def has_store(self) -> bool:
        """It keeps images and containers of its own, so a container can outlive the command that started it."""
        return self in (Engine.PODMAN, Engine.DOCKER)

    @property
    def program(self) -> str:
        return "srun" if self == Engine.PYXIS else self.value


# Apptainer's own processes. Those that serve the image's files must outlive the job, which may be saving a checkpoint.
HELPERS = frozenset({"starter", "starter-suid", "squashfuse", "squashfuse_ll", "fuse-overlayfs", "fuse2fs"})

# Variables that describe the host's software or session, and would be wrong inside an image.
_OF_THE_HOST = re.compile(
    r"(MAN|C|LIBRARY_|PKG_CONFIG_|CUDA_)?PATH|(CUDA_|JAVA_)?HOME|PYTHON(PATH|HOME|USERBASE|STARTUP)|VIRTUAL_ENV"
    r"|(LD|XDG|LC|SSL_CERT|PYENV|LMOD|SSH|DOCKER)_.*|_*CONDA.*|APPTAINER.*|SINGULARITY.*|.*_CA_BUNDLE"
    r"|TMPDIR|SHELL|SHLVL|(OLD)?PWD|LANG|(BASH_)?ENV|HOSTNAME|_|.*\W.*"
)
# The image may have a PYTHONPATH of its own, so ours comes under another name and is put in front of it.
_ADD_PYTHON_PATH = '[ -z "$LAUNCH_PYTHONPATH" ] || export PYTHONPATH="$LAUNCH_PYTHONPATH${PYTHONPATH:+:$PYTHONPATH}"'
_ENTRY = f'{_ADD_PYTHON_PATH}; exec "$@"'
# srun kills its task on SIGTERM, and forwards SIGUSR1. `wait` returns at a signal, and so is called until the end.
_RELAYING_ENTRY = (
    f"{_ADD_PYTHON_PATH}; \"$@\" & job=$!; trap 'kill -TERM $job' USR1; "
    "while wait $job; status=$?; kill -0 $job 2>/dev/null; do :; done; exit $status"
)


@frozen
class Container:
    engine: Engine
    # A file or a folder, or for an engine that fetches images itself, a name in a registry.
    image: str


@frozen_kw_only
class Access:
    """What one container gets of its host."""

    env: Mapping[str, str]
    directory: Path | None = None
    # Each has the same path inside.
    paths: Sequence[Path] = ()
    cards: Sequence[Device] = ()
    # By which it can be removed, if the engine has a store.
    name: str | None = None
    has_terminal: bool = False


def is_local_image(image: str) -> bool:
    return image.startswith(("/", "~", "./", "../")) or (
        "://" not in image and image.endswith((".sif", ".simg", ".sqsh"))
    )


def choose_engine(image: str, named: Engine | None) -> Engine:
    """The site's engine, or else the first that is installed and can run the image."""
    needs_apptainer = is_local_image(image) or ("://" in image and not image.startswith("docker://"))
    able = [each for each in Engine if each.reads_sif or (each.has_store and not needs_apptainer)]
    if named and named.has_store and needs_apptainer:
        raise Refusal(f"the site runs containers with {named}, which cannot run {image}. Name an image of a registry.")
    if image.endswith(".sqsh") and named != Engine.PYXIS:
        raise Refusal(f"{image} is an image for Pyxis. Set `containers: pyxis` in a Slurm site that has it.")
    candidates = [named] if named else able
    if engine := next((each for each in candidates if shutil.which(each.program)), None):
        return engine
    programs = " or ".join(each.program for each in candidates)
    raise Refusal(f"{image} needs {programs}, and PATH has no such program. Install one, or load its module.")


def inherited_inside(environment: Mapping[str, str]) -> dict[str, str]:
    """Apptainer mounts the home folder, whose ~/.local would otherwise come before the image's own packages."""
    kept = {name: value for name, value in environment.items() if not _OF_THE_HOST.fullmatch(name)}
    return {"PYTHONNOUSERSITE": "1", **kept}


def in_container(container: Container, command: Sequence[str], access: Access) -> tuple[list[str], dict[str, str]]:
    """The command line and the environment that start it. No variable's value is in the command line."""
    engine, env = container.engine, dict(access.env)
    if "PYTHONPATH" in env:
        env["LAUNCH_PYTHONPATH"] = env.pop("PYTHONPATH")
    program = shutil.which(engine.program) or engine.program
    if engine.reads_sif:
        prefixed = {f"{engine.upper()}ENV_{name}": value for name, value in env.items() if name != "PWD"}
        entry = [container.image, "sh", "-c", _ENTRY, "sh"]
        return [program, *_apptainer_options(access), *entry, *command], {**os.environ, **prefixed}
    if engine == Engine.PYXIS:
        entry = ["sh", "-c", _ENTRY if access.has_terminal else _RELAYING_ENTRY, "sh"]
        return [program, *_pyxis_options(container.image, env, access), *entry, *command], {**os.environ, **env}
    # With this, the engine's init process passes a signal to the whole job, as the worker does outside a container.
    env |= {"TINI_KILL_PROCESS_GROUP": "1"}
    entry = ["--entrypoint=sh", container.image, "-c", _ENTRY, "sh"]
    return [program, *_docker_options(engine, env, access), *entry, *command], {**os.environ, **env}


def _mounts(access: Access) -> list[str]:
    """Apptainer, Docker and Podman all read this option as a line of CSV."""
    options = []
    for path in access.paths:
        csv.writer(line := io.StringIO(), lineterminator="").writerow(
            ["type=bind", f"source={path.resolve()}", f"destination={path}"]
        )
        options += ["--mount", line.getvalue()]
    return options


def _apptainer_options(access: Access) -> list[str]:
    flags = {Vendor.NVIDIA: "--nv", Vendor.AMD: "--rocm"}
    return [
        *("--silent", "exec", "--cleanenv", "--no-eval"),
        # Root would get every capability, and fail to start on a host that lacks one.
        *(["--no-privs"] if os.geteuid() == 0 else []),
        *{flags[card.vendor] for card in access.cards if card.vendor in flags},
        *_mounts(access),
        *("--pwd", str(access.directory or "/")),
    ]


def _docker_options(engine: Engine, env: Mapping[str, str], access: Access) -> list[str]:
    user = f"--user={os.getuid()}:{os.getgid()}"
    return [
        # PyTorch's data loaders need more shared memory than a container gets, and the nodes of a task a network.
        *("run", "--rm", "--init", "--ipc=host", "--network=host"),
        # Podman maps the container's root to the user, so its files are the user's already.
        *([user, "--env=HOME=/tmp"] if engine == Engine.DOCKER else []),
        *(["--interactive", "--tty"] if access.has_terminal else []),
        *([f"--name={access.name}"] if access.name else []),
        *_docker_cards(engine, access.cards),
        *_mounts(access),
        *([f"--workdir={access.directory}"] if access.directory else []),
        # The container has only its own cards, which it numbers afresh.
        *(f"--env={name}" for name in env if not (name == "CUDA_VISIBLE_DEVICES" and access.cards)),
    ]


def _docker_cards(engine: Engine, cards: Sequence[Device]) -> list[str]:
    if not cards:
        return []
    if cards[0].vendor == Vendor.HUAWEI:
        raise Refusal(f"launch cannot give {engine} a {cards[0].name}. Set `containers: apptainer` in the site.")
    if cards[0].vendor != Vendor.NVIDIA:
        return ["--device=/dev/dri", "--group-add=video", *["--device=/dev/kfd"] * (cards[0].vendor == Vendor.AMD)]
    if engine == Engine.PODMAN:
        return [f"--device=nvidia.com/gpu={card.uuid}" for card in cards]
    return [f'--gpus="device={",".join(str(card.uuid) for card in cards)}"']


def _pyxis_options(image: str, env: Mapping[str, str], access: Access) -> list[str]:
    if odd := next((path for path in access.paths if re.search(r"[,:]", str(path))), None):
        raise Refusal(f"Pyxis cannot mount {odd}, which has a comma or a colon in its path. Rename it.")
    if not is_local_image(image):
        # Pyxis writes a registry's host as in nvcr.io#nvidia/pytorch.
        image = re.sub(r"^([^/#]*[.:][^/#]*)/", r"\1#", image.removeprefix("docker://"))
    mounts = ",".join(f"{path.resolve()}:{path}" for path in access.paths)
    return [
        *("--ntasks=1", "--overlap", "--export=ALL", *["--pty"] * access.has_terminal),
        f"--container-image={image}",
        *([f"--container-mounts={mounts}"] if mounts else []),
        *([f"--container-workdir={access.directory}"] if access.directory else []),
        # The image's own variables win over any that are not listed.
        f"--container-env={','.join(env)}",
    ]
