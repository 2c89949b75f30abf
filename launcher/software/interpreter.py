"""Finds which Python a command will run by parsing the command and its scripts, without running them."""

import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path

from ..base.frozen import frozen_kw_only
from ..base.programs import ProbeError, ask

_PYTHON = re.compile(r"(python|pypy)(\d+(\.\d+)?t?)?")
_SHELLS = ("sh", "bash", "zsh", "dash", "ksh")
# Programs whose arguments are another command to run.
_WRAPPERS = ("env", "exec", "nice", "nohup", "time", "timeout", "stdbuf", "taskset", "numactl", "srun", "mpirun")
# Shell words that can come before a command.
_KEYWORDS = ("if", "then", "else", "do", "while", "!", "{", "export")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.S)
_UV_FOLDER_OPTIONS = ("--project", "--directory")
_MAX_SCRIPT_BYTES = 64 * 1024
_MAX_NESTING = 4

type _Which = Callable[..., str | None]


@frozen_kw_only
class Interpreter:
    path: str
    # The console script or `-m` package that it runs, such as "lalamo", or else "python".
    program: str = "python"
    # The part of the command that makes Python ignore the inherited PYTHONPATH, such as "python -I".
    isolated_by: str | None = None


def find_interpreter(command: Sequence[str], environment: Mapping[str, str]) -> Interpreter | None:
    """The first Python that the command starts, through wrappers, shell scripts and `uv run`."""
    return interpreter_finder(environment)(command)


def interpreter_finder(environment: Mapping[str, str]) -> Callable[[Sequence[str]], Interpreter | None]:
    """`find_interpreter` for many commands. It caches file look-ups, so do not keep it while files may change."""
    variables, which, read = dict(environment), cache(shutil.which), cache(_read_start)
    return lambda command: _CommandParser(dict(variables), which, read).command(list(command), 0)


def default_interpreter(environment: Mapping[str, str]) -> str | None:
    path = environment.get("PATH")
    return shutil.which("python", path=path) or shutil.which("python3", path=path)


class _CommandParser:
    """Follows a command as a shell would, and keeps track of the variables that it assigns on the way."""

    def __init__(self, environment: dict[str, str], which: _Which, read: Callable[[str], str]) -> None:
        self._environment, self._which, self._read = environment, which, read
        self._isolated_by: str | None = None

    def command(self, words: list[str], depth: int) -> Interpreter | None:
        wrapped, isolated_before = False, self._isolated_by
        for index, word in enumerate(words):
            name, rest = Path(word).name, words[index + 1 :]
            if assignment := _ASSIGNMENT.fullmatch(word):
                self._assign(*assignment.groups())
            elif name in _WRAPPERS or word in _KEYWORDS:
                wrapped = wrapped or name in _WRAPPERS
                if name == "env" and rest[:1] in (["-i"], ["-"], ["--ignore-environment"]):
                    self._isolated_by = "env -i"
            elif word in ("source", ".") and rest and Path(rest[0]).name == "activate":
                self._assign("PATH", f"{Path(rest[0]).parent}:$PATH")
                return None
            elif found := self._program(word, rest, depth):
                return found
            elif not wrapped:
                # In `NAME=value program`, the assignment does not outlive that program.
                self._isolated_by = isolated_before
                return None
        return None

    def _expanded(self, text: str) -> str:
        def value(match: re.Match[str]) -> str:
            return self._environment.get(match[1] or match[2], match[0])

        return os.path.expanduser(re.sub(r"\$(\w+)|\$\{(\w+)\}", value, text))  # noqa: PTH111 (Path.expanduser can raise)

    def _assign(self, name: str, value: str) -> None:
        if name == "PYTHONPATH" and not re.search(r"\$\{?PYTHONPATH", value):
            self._isolated_by = f"PYTHONPATH={value}"
        self._environment[name] = self._expanded(value)

    def _program(self, word: str, arguments: list[str], depth: int) -> Interpreter | None:
        path, name = self._which(self._expanded(word), path=self._environment.get("PATH")), Path(word).name
        if path is None or depth > _MAX_NESTING:
            return None
        if _PYTHON.fullmatch(Path(path).name):
            return self._python(path, arguments)
        if name == "uv" and "run" in arguments:
            return self._uv_run(path, arguments, depth)
        if name in _SHELLS:
            for index, argument in enumerate(arguments):
                if re.fullmatch(r"-[a-z]*c[a-z]*", argument):
                    return self._script("".join(arguments[index + 1 : index + 2]), depth)
            return self._script(next(filter(None, map(self._read, arguments)), ""), depth)
        text = self._read(path)
        if not text.startswith("#!"):
            return None
        shebang = text[2:].partition("\n")[0].split()
        # If the interpreter's path is long or has spaces, pip and uv write a shell script that execs Python.
        if exec_line := re.search(r"^'''exec' (.*)", text, re.M):
            shebang = next(_commands(exec_line[1]), [])[:1]
        found = self.command([*shebang, path], depth + 1)
        return found and (replace(found, program=name) if found.program == "python" else found)

    def _python(self, path: str, arguments: list[str]) -> Interpreter:
        isolated_by, program = self._isolated_by, "python"
        for index, argument in enumerate(arguments):
            if re.fullmatch(r"-[bBdOqsuvPx]*[IES][A-Za-z]*", argument):
                isolated_by = f"python {argument}"
            if argument == "-m":
                program = "".join(arguments[index + 1 : index + 2]).partition(".")[0]
            if argument in ("-c", "-m") or not (argument.startswith("-") or arguments[index - 1] in ("-W", "-X")):
                break
        return Interpreter(path=str(Path(path).absolute()), program=program, isolated_by=isolated_by)

    def _script(self, text: str, depth: int) -> Interpreter | None:
        return next(filter(None, (self.command(words, depth + 1) for words in _commands(text))), None)

    def _uv_run(self, uv: str, arguments: list[str], depth: int) -> Interpreter | None:
        """Asks `uv python find` which interpreter `uv run` would use. Unlike `uv run`, that installs nothing."""
        words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word])]
        query = ["--no-project"] if "--no-project" in words else []
        for option, value in pairwise(words):
            if option in (*_UV_FOLDER_OPTIONS, "--python", "-p"):
                query += [option, value] if option in _UV_FOLDER_OPTIONS else [value]
        try:
            python = ask([uv, "python", "find", *query], self._environment, timeout=30).checked().strip()
        except ProbeError:
            return None
        self._assign("PATH", f"{Path(python).parent}:$PATH")
        rest = arguments[arguments.index("run") + 1 :]
        found = self.command(["exec", *rest], depth + 1)
        return replace(found, path=python) if found else Interpreter(path=python, isolated_by=self._isolated_by)


def _read_start(path: str) -> str:
    """The text at the start of a file, or an empty string if it cannot be read."""
    with suppress(OSError, ValueError):
        if Path(path).is_file():
            with Path(path).open(errors="replace") as file:
                return file.read(_MAX_SCRIPT_BYTES).partition("\0")[0]
    return ""


def _commands(script: str) -> Iterator[list[str]]:
    """Splits a shell script into commands, each a list of words. Stops at quoting that `shlex` cannot parse."""
    uncommented = re.sub(r"^\s*#.*", "", script.replace("\\\n", " "), flags=re.M)
    lexer = shlex.shlex(uncommented, posix=True, punctuation_chars="();|&\n")
    lexer.whitespace, lexer.commenters, lexer.whitespace_split = " \t\r", "", True
    words: list[str] = []
    try:
        for word in lexer:
            if word.strip("();|&\n"):
                words.append(word)
            elif words:
                yield words
                words = []
    except ValueError:
        return
    yield words
