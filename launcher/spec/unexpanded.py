"""Finds a task's own variables, such as $LAUNCH_OUTPUT, in places where no shell will expand them."""

import re
from collections.abc import Iterator, Sequence

from ..base.errors import BadValue, Key
from .schema import Task

_VARIABLE = re.compile(r"\$[{(]?(LAUNCH_(?:OUTPUT|SHARDS?|ATTEMPT))\b")
# Programs that give the word after `-c` to a shell.
_SHELL = re.compile(r"(ba|da|a|z|k|mk|c|tc|fi|rba)?sh[\d.-]*|pwsh|su|runuser|flock|script|nix-shell")
_SCRIPT_OPTION = re.compile(r"-[A-Za-z]*c[A-Za-z]*|--command|--run")
# Programs that expand variables in any of their arguments.
_EXPANDS_ARGUMENTS = ("ssh", "make", "parallel", "watch", "tmux", "sbatch")
# Code that expands variables in text that it is given, or starts a shell.
_EXPANDING_CODE = re.compile(
    r"(^|[\s;&|(])(eval\s|envsubst\b|\w*sh\s+-\w*c\b)|expandvars\(|\b(system|popen|getoutput|execSync)\(|shell\s*=\s*True"
)


def unexpanded_variables(task: Task) -> Iterator[BadValue]:
    """A warning for each word, `env` value and lane setting that would reach the program with the `$` still in it."""
    if any(map(_EXPANDING_CODE.search, task.command)):
        return
    expanded = _expanded_words(task.command)
    words = {str(index): word for index, word in enumerate(task.command) if index not in expanded}
    for key, text in _texts({"command": words, "env": task.options.env, "with": task.settings}, ("steps", task.step)):
        if match := _VARIABLE.search(text):
            is_output = match[1] == "LAUNCH_OUTPUT"
            fix = "Write ${output}." if is_output else "Read the variable in the program, or use [sh, -c, '...']."
            yield BadValue(key, f"no shell will expand ${match[1]} here, so it is passed on as it is written. {fix}")


def _expanded_words(command: Sequence[str]) -> set[int]:
    """The places of the words that a shell reads as a script. The shell may come after `env`, `srun` and the like."""
    expanded, after_shell, awaits_script = set[int](), False, False
    for index, word in enumerate(command):
        program = word.rpartition("/")[2]
        if program in _EXPANDS_ARGUMENTS or (program == "env" and "-S" in command[index + 1 : index + 2]):
            return expanded | set(range(index, len(command)))
        if awaits_script:
            # Options may stand between `-c` and the script, as in `bash -c -o pipefail SCRIPT`.
            if not word.startswith(("-", "+")) and not re.fullmatch(r"[-+][a-z]*[oO]", command[index - 1]):
                expanded.add(index)
                after_shell = awaits_script = False
        elif after_shell and _SCRIPT_OPTION.fullmatch(word):
            awaits_script = True
        elif _SHELL.fullmatch(program):
            after_shell = True
        elif word.endswith((".sh", ".bash")):
            after_shell = False
    return expanded


def _texts(value: object, key: Key) -> Iterator[tuple[Key, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(item, (*key, str(name)))
