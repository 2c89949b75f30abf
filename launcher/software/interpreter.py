"""Which Python a command will run, read from its words. Nothing in the command is executed."""

import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from ..base.programs import ProbeError, ask

_PYTHON = re.compile(r"(python|pypy)(\d+(\.\d+)?t?)?")
_SHELLS = ("sh", "bash", "zsh", "dash", "ksh")
# Programs that run the rest of their words, and shell words that come before a command.
_WRAPPERS = ("env", "exec", "nice", "nohup", "time", "timeout", "stdbuf", "taskset", "numactl", "srun", "mpirun")
_KEYWORDS = ("if", "then", "else", "do", "while", "!", "{", "export")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.S)
_UV_PLACES = ("--project", "--directory", "--python", "-p")
_MOST_SCRIPT_BYTES = 64 * 1024
_MOST_NESTING = 4


@dataclass(frozen=True, kw_only=True)
class Interpreter:
    path: str
    # The name of the program that it runs as, such as "python" or "lalamo".
    program: str = "python"
    # What in the command would keep PYTHONPATH from reaching it.
    isolated_by: str | None = None


def find_interpreter(command: Sequence[str], environment: Mapping[str, str]) -> Interpreter | None:
    """The first Python that the command starts, through wrappers, shell scripts and `uv run`."""
    return interpreter_finder(environment)(command)


def interpreter_finder(environment: Mapping[str, str]) -> Callable[[Sequence[str]], Interpreter | None]:
    """For many commands at one moment: it looks at each file once."""
    variables, which, head = dict(environment), cache(shutil.which), cache(_head)
    return lambda command: _Reader(dict(variables), which, head).command(list(command), 0)


def default_interpreter(environment: Mapping[str, str]) -> str | None:
    return next(
        filter(None, (shutil.which(name, path=environment.get("PATH")) for name in ("python", "python3"))), None
    )


class _Reader:
    def __init__(self, environment: dict[str, str], which: Callable[..., Any], head: Callable[[str], str]) -> None:
        self._environment, self._which, self._head = environment, which, head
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
                # Variables before a program are set for it alone.
                self._isolated_by = isolated_before
                return None
        return None

    def _expanded(self, text: str) -> str:
        def value(match: re.Match[str]) -> str:
            return self._environment.get(match[1] or match[2], match[0])

        return os.path.expanduser(re.sub(r"\$(\w+)|\$\{(\w+)\}", value, text))  # noqa: PTH111 (this one never raises)

    def _assign(self, name: str, value: str) -> None:
        if name == "PYTHONPATH" and not re.search(r"\$\{?PYTHONPATH", value):
            self._isolated_by = f"PYTHONPATH={value}"
        self._environment[name] = self._expanded(value)

    def _program(self, word: str, arguments: list[str], depth: int) -> Interpreter | None:
        path, name = self._which(self._expanded(word), path=self._environment.get("PATH")), Path(word).name
        if path is None or depth > _MOST_NESTING:
            return None
        if _PYTHON.fullmatch(Path(path).name):
            return self._python(path, arguments)
        if name == "uv" and "run" in arguments:
            return self._uv_run(path, arguments, depth)
        if name in _SHELLS:
            for index, argument in enumerate(arguments):
                if re.fullmatch(r"-[a-z]*c[a-z]*", argument):
                    return self._script("".join(arguments[index + 1 : index + 2]), depth)
            return self._script(next(filter(None, map(self._head, arguments)), ""), depth)
        text = self._head(path)
        if not text.startswith("#!"):
            return None
        first = text[2:].partition("\n")[0].split()
        # pip and uv start a script this way where the interpreter's path is long or has spaces.
        if relay := re.search(r"^'''exec' (.*)", text, re.M):
            first = next(_commands(relay[1]), [])[:1]
        found = self.command([*first, path], depth + 1)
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
        """`uv python find` names the project's environment, and unlike `uv run` it installs nothing."""
        words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word])]
        query = ["--no-project"] if "--no-project" in words else []
        for option, value in pairwise(words):
            if option in _UV_PLACES:
                query += [option, value] if option in _UV_PLACES[:2] else [value]
        python = _uv_python([uv, "python", "find", *query], self._environment)
        if python is None:
            return None
        self._assign("PATH", f"{Path(python).parent}:$PATH")
        rest = arguments[arguments.index("run") + 1 :]
        found = self.command(["exec", *rest], depth + 1)
        return replace(found, path=python) if found else Interpreter(path=python, isolated_by=self._isolated_by)


def _uv_python(query: Sequence[str], environment: Mapping[str, str]) -> str | None:
    try:
        return ask(query, environment, 30).checked().strip()
    except ProbeError:
        return None


def _head(path: str) -> str:
    try:
        if Path(path).is_file():
            with Path(path).open(errors="replace") as file:
                return file.read(_MOST_SCRIPT_BYTES).partition("\0")[0]
    except (OSError, ValueError):
        pass
    return ""


def _commands(script: str) -> Iterator[list[str]]:
    """A script's simple commands, up to any point where its quoting is beyond `shlex`."""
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
