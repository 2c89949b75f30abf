"""Validating the options that say what a command runs in: `requirements`, `image`, `cwd` and `python`."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..base.errors import BadValue, Key
from ..base.typed import OUTPUT_PREFIX, Plain
from ..software.containers import is_local_image
from .schema import Options

FOR_COMMANDS = ("requirements", "image", "cwd", "python")


def with_absolute_paths(options: Options, key: Key) -> Options:
    """A path that starts with `/` or `~` need not be here, since the job may run on another machine."""
    requirements, image, cwd = options.requirements, options.image, options.cwd
    if requirements is None and image is None and cwd is None:
        return options
    if requirements is not None and image is not None:
        raise BadValue(
            (*key, "requirements"), "a step with an `image` has that image's packages. Remove one of the two."
        )
    for name, value in {"requirements": requirements, "image": image}.items():
        if OUTPUT_PREFIX in repr(value):
            raise BadValue((*key, name), "this is made ready before any step runs, so it cannot be a step's output.")
    if isinstance(requirements, str):
        requirements = os.path.abspath(os.path.expanduser(requirements))  # noqa: PTH100, PTH111 (these never raise)
    if image is not None:
        image = _image(image, (*key, "image"))
    if cwd is not None and not cwd.startswith(("~", OUTPUT_PREFIX)):
        cwd = os.path.abspath(cwd)  # noqa: PTH100
    return replace(options, requirements=requirements, image=image, cwd=cwd)


def _image(image: str, key: Key) -> str:
    if is_local_image(image) or os.path.isdir(f"{image}/bin"):  # noqa: PTH112 (this one never raises)
        if os.path.exists(path := os.path.abspath(os.path.expanduser(image))):  # noqa: PTH100, PTH110, PTH111
            return path
        if not image.startswith(("/", "~")):
            raise BadValue(key, f"there is no file or folder {image!r}. A relative path starts from {Path.cwd()}.")
    elif image.startswith("-") or image.split() != [image]:
        raise BadValue(key, f"{image!r} names no image. Write it as in python:3.12 or images/torch.sif.")
    return image


def files_of(options: Options, key: Key) -> list[Path]:
    """The files that the options name, which the job needs wherever it runs."""
    files = [Path(options.image)] if options.image and os.path.isfile(options.image) else []  # noqa: PTH113
    if options.requirements is None:
        return files
    from ..software.requirements import read_requirements  # Most specs have none, and load sooner without it.

    try:
        declared = read_requirements(options.requirements, Path.cwd())
    except (ValueError, OSError, AttributeError) as error:
        raise BadValue((*key, "requirements"), str(error)) from None
    return [*files, *declared.lists, *declared.archives]


def for_lane(options: Options, raw_step: Mapping[str, Plain], key: Key) -> Options:
    """A lane does not take these options from the top of the spec, and may not have them itself."""
    for name in FOR_COMMANDS:
        if raw_step.get(name) is not None:
            raise BadValue((*key, name), "only a command takes this. A lane runs in launch's own Python. Remove it.")
    if all(getattr(options, name) is None for name in FOR_COMMANDS):
        return options
    return replace(options, requirements=None, image=None, cwd=None, python=None)
