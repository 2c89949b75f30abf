"""A job that is one command, as in `launch run -m -- python train.py lr=1e-3,1e-2`, with no YAML."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ..base import yaml_text
from ..base.errors import LaunchError
from ..base.files import open_regular
from ..base.typed import OWN_OUTPUT, Plain
from .document import Document
from .sweep_syntax import swept_values
from .tree import RawSpec, value_at, with_value

STEP = "main"

# Hydra's `+key=value` and argparse's `--key=value`.
_SETTING = re.compile(r"(?P<name>(?:\+\+?|--?|~)?(?P<key>\w[\w.@/:-]*))=(?P<value>.*)", re.S)
_HYDRA_APP = re.compile(rb"^\s*@hydra\.main\b", re.M)
_HYDRA_OWN_FOLDER = re.compile(r"\+*hydra\.run\.dir=.*|-m|--multirun")
_MOST_SCRIPT_BYTES = 2**20


class CommandDocument(Document):
    """The command's words reach it as they are, apart from `${output}` and the values that are swept."""

    def __init__(self, words: Sequence[str], overrides: Sequence[str] = (), *, multirun: bool = False) -> None:
        self._words = [word.replace("${output}", OWN_OUTPUT) for word in words]
        self._swept = dict(_swept_words(self._words)) if multirun else {}
        variables = {_variable(setting): "" for setting, _ in self._swept.values()}
        if len(variables) < len(self._swept):
            raise LaunchError("the command sweeps one key twice. List all its values in one word.")
        # The document sweeps each value's number, since it would interpolate the value itself.
        sweep: RawSpec = {_variable(setting): [*range(len(values))] for setting, values in self._swept.values()}
        spec: RawSpec = {"name": _name(words), "steps": {STEP: {"command": [STEP]}}, "sweep": sweep}
        for variable in variables:
            spec["vars"] = with_value(spec.get("vars"), tuple(variable.split(".")[1:]), "")
        super().__init__(None, overrides, multirun=multirun, spec=spec)
        if multirun:
            self.warnings += _unswept_options(self._words)
        self._gives_hydra_a_folder = bool(self._swept) and _shares_hydras_folder(words)

    def points(self) -> Iterator[tuple[RawSpec, RawSpec]]:
        for numbers, spec in super().points():
            if value_at(spec, ("steps", STEP, "command"), None) != [STEP]:
                raise LaunchError("an override cannot change the command after --. Change its own words.")
            point, words = dict(numbers), list(self._words)
            for index, (setting, values) in self._swept.items():
                if not isinstance(number := numbers.get(_variable(setting)), int):
                    raise LaunchError(f"{_variable(setting)} is swept by the command's own word. Change it there.")
                value = values[number]
                # Hydra takes quotes and backslashes off a value itself, and an option parser does not.
                words[index] = f"{setting['name']}={_bare(value) if setting['name'][0] == '-' else value}"
                point[_variable(setting)] = yaml_text.scalar(_bare(value)) if _bare(value) else ""
            if self._gives_hydra_a_folder:
                words.insert(max(self._swept) + 1, f'hydra.run.dir="{OWN_OUTPUT}"')
            steps = with_value(spec["steps"], (STEP, "command"), list[Plain](words))
            yield point, spec | {"steps": steps}


def fixed_settings(words: Sequence[str]) -> dict[str, str]:
    """The values of the command's `key=value` words, under the names that they have in a point."""
    return {_variable(setting): _bare(setting["value"]) for _, setting in _settings(words)}


def setting_words(words: Sequence[str]) -> list[str]:
    return [setting[0] for _, setting in _settings(words)]


def _settings(words: Sequence[str]) -> Iterator[tuple[int, re.Match[str]]]:
    for index, word in enumerate(words):
        # After -c comes a program's text.
        if index and not re.fullmatch(r"-[a-zA-Z]*c", words[index - 1]) and (setting := _SETTING.fullmatch(word)):
            yield index, setting


def _swept_words(words: Sequence[str]) -> Iterator[tuple[int, tuple[re.Match[str], list[str]]]]:
    """By its place, each word that sweeps, with the text of its values."""
    for index, setting in _settings(words):
        try:
            values = swept_values(setting["value"])
        except ValueError as error:
            raise LaunchError(f"the command line: {setting['name']}: {error}") from None
        if values:
            yield index, (setting, values)


def _variable(setting: re.Match[str]) -> str:
    return "vars." + re.sub(r"[@/:]", "_", setting["key"]).strip(".")


def _bare(value: str) -> str:
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    return value[1:-1] if is_quoted else value.replace("\\,", ",")


def _unswept_options(words: Sequence[str]) -> Iterator[str]:
    for option, value in zip(words, words[1:], strict=False):  # noqa: RUF007
        if re.fullmatch(r"--\w[\w.-]*", option) and re.fullmatch(r"[^\s=-][^\s=]*,[^\s=]+|range\(.*\)", value):
            yield f"{option} {value} is passed on as one value. To sweep it, write {option}={value}."


def _name(words: Sequence[str]) -> str:
    """The script's name, or else the program's."""
    script = next((word for word in words if re.fullmatch(r"[\w./-]+\.(py|sh)", word)), words[0])
    return re.sub(r"[^\w.-]", "_", Path(script).stem) or STEP


def _shares_hydras_folder(words: Sequence[str]) -> bool:
    """Hydra names a run's folder by the second, so points that start together would write over each other."""
    if not any(map(_HYDRA_OWN_FOLDER.fullmatch, words)):
        for script in (word for word in words if word.endswith(".py")):
            with suppress(OSError), open_regular(Path(script)) as file:
                return bool(_HYDRA_APP.search(file.read(_MOST_SCRIPT_BYTES)))
    return False
