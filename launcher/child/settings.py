"""A lane's settings in the child, and errors that name the setting when a file behind it is missing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ..base.errors import BadValue, Key
from ..base.scalars import quoted
from ..base.typed import paths_in, structure_settings
from ..spec.schema import fill_outputs, map_text, referenced_steps


def restore_settings[Settings](kind: type[Settings], stored: object, key: Key) -> Settings:
    """The settings as they were prepared. What is text in a record was text then, whatever it looks like."""
    return structure_settings(kind, map_text(stored, quoted), key)


@contextmanager
def filled_settings[Settings](
    kind: type[Settings], stored: object, folders: Mapping[str, str], key: Key
) -> Iterator[Settings]:
    """Gives the settings with `folders` in place of each `${output:STEP}`, having checked that those paths exist.

    If the block fails for want of a file in one of those outputs, the error names the setting.
    """
    upstream = [
        (setting, Path(fill_outputs(str(path), folders)), steps[0])
        for setting, path in paths_in(restore_settings(kind, stored, key), key)
        if (steps := referenced_steps(str(path)))
    ]
    for setting, path, step in upstream:
        if not path.exists():
            raise _missing(setting, path, step, Path(folders[step]))
    try:
        yield restore_settings(kind, fill_outputs(stored, folders), key)
    except (OSError, AssertionError, LookupError, StopIteration, ValueError) as error:
        for setting, path, step in upstream:
            if explained := _explain(error, setting, path, step, Path(folders[step])):
                raise explained from None
        raise


def _missing(setting: Key, path: Path, step: str, output: Path) -> BadValue:
    names = sorted(each.name for each in output.glob("*"))
    written = ", ".join(names[:8]) + ", ..." * (len(names) > 8) or "nothing"
    fix = "Correct the path, or have that step write it into its ${output}."
    return BadValue(setting, f"there is no {path}. The step {step} wrote {written}. {fix}")


def _explain(error: Exception, setting: Key, path: Path, step: str, output: Path) -> BadValue | None:
    """The error in terms of the setting, or None if the output that the setting names is not its cause."""
    if isinstance(error, OSError) and isinstance(error.filename, str | Path):
        if not (file := Path(error.filename)).is_relative_to(path):
            return None
        if isinstance(error, FileNotFoundError):
            return _missing(setting, file, step, output)
        if isinstance(error, IsADirectoryError | NotADirectoryError):
            return BadValue(setting, f"cannot read {file}: {error.strerror}. Correct the path in the output of {step}.")
        if isinstance(error, PermissionError):
            fix = f"The output of {step} is read-only, so a lane must copy a file in order to change it."
            return BadValue(setting, f"cannot open {file}: {error.strerror}. {fix}")
    elif path.is_dir() and not any(path.iterdir()):
        fix = f"Have the step {step} write its files into its ${{output}}."
        return BadValue(setting, f"{path} is empty, and the lane failed with {error!r}. {fix}")
    return None
