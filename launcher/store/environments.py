"""Finds the Python environments, and the files that scripts source, which a snapshot leaves out.

A shell goes on after a `source` that failed, so a job without them would succeed under another Python.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ..spec.schema import Task

_MARKERS = ("pyvenv.cfg", "conda-meta")
# Deep enough for .pixi/envs/default. An ignored folder may hold millions of data files, so few are looked at.
_DEPTH = 2
_MOST_ENTRIES = 32
_MOST_SCRIPT_BYTES = 2**18
_SHELL_SUFFIXES = ("", ".sh", ".bash", ".zsh", ".sbatch", ".slurm")
_COMMENT = re.compile(r"^\s*#(?!!).*", re.M)
_SOURCED = re.compile(r"""(?:^|[\s;&|({])(?:source|\.)[ \t]+((?:\$\([^)\n]*\)|[^\s;&|)])+)""")
# The start of a path that a script works out, as in "$ROOT/env.sh" or $(dirname "$0")/env.sh.
_COMPUTED_START = re.compile(r".*(\$\w+|[})])/")


class Scripts:
    """The text of some tasks' commands, and of the shell scripts in the project that those name, at any depth."""

    def __init__(self, tasks: Sequence[Task], directory: Path, root: Path) -> None:
        self._directory, self._root = directory, root
        self._read: set[Path] = set()
        # Each text, with the folder that it is in.
        self._texts: list[tuple[str, Path]] = []
        commands = {(*task.command, *task.options.env.values()) for task in tasks if task.command}
        self._add("\n".join({word for command in commands for word in command}), directory)

    def sourced(self) -> set[Path]:
        """The project's files that are read with `source` or `.`."""
        words = ((word, folder) for text, folder in self._texts for word in _SOURCED.findall(text))
        return {path for word, folder in words for path in self._files(re.sub("[\"']", "", word), folder)}

    def mention(self, environment: Path) -> bool:
        """Whether a path in some text ends in the environment's name, or leads into it."""
        name = re.escape(environment.name)
        pattern = re.compile(rf"(?<![\w.-]){name}/|(/|=|activate\s+|-p\s+){name}(?![\w./-])")
        return any(pattern.search(text.replace("/usr/bin/env", "")) for text, _ in self._texts)

    def _add(self, text: str, folder: Path) -> None:
        self._texts.append((text := _COMMENT.sub("", text), folder))
        for word in set(re.split(r"""[\s=:;|&()<>"']+""", text)):
            for path in self._files(word, folder):
                if path.suffix in _SHELL_SUFFIXES and path not in self._read:
                    self._read.add(path)
                    with suppress(OSError), path.open("rb") as file:
                        if b"\0" not in (start := file.read(_MOST_SCRIPT_BYTES)):
                            self._add(os.fsdecode(start), path.parent)

    def _files(self, word: str, folder: Path) -> Iterator[Path]:
        """What the word may name, from the working folder, the script's folder or the top of the project."""
        name = _COMPUTED_START.sub("", word)
        if name.startswith("/") and not name.startswith(str(self._root)):
            name = name.lstrip("/")
        for start in {self._directory, folder, self._root}:
            path = os.path.normpath(f"{start}/{name}" if name[:1] != "/" else name)
            if os.path.isfile(path) and Path(path).is_relative_to(self._root):  # noqa: PTH113 (a word may be too long)
                yield Path(path)


def left_out_environments(root: Path, code: Path, home: Path) -> Iterator[Path]:
    """The virtual and conda environments under `root` that `code`, its copy, lacks."""
    for folder, _, _ in code.walk():
        for child in _folders(root / folder.relative_to(code), None):
            if child.name != ".git" and child != home and not os.path.lexists(folder / child.name):
                yield from _environments(child, _DEPTH)


def _environments(folder: Path, depth: int) -> Iterator[Path]:
    if any(os.path.lexists(folder / marker) for marker in _MARKERS):
        yield folder
    elif depth:
        for child in _folders(folder, _MOST_ENTRIES):
            yield from _environments(child, depth - 1)


def _folders(folder: Path, most_entries: int | None) -> Iterable[Path]:
    with suppress(OSError), os.scandir(folder) as entries:
        return sorted(Path(entry) for entry in islice(entries, most_entries) if os.path.isdir(entry))  # noqa: PTH112
    return ()
