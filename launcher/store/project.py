"""Which of a project's files count as its code. docs/cache.md states the rule for users."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from urllib.parse import unquote

from ..base.errors import BadValue
from ..base.files import expand_glob, read_json, write_json
from .digests import digest_of
from .home import Home, repository_around

# A folder with more entries than this is not searched for code.
MOST_ENTRIES = 100_000

_SOURCE = re.compile(
    r"\.(pyi?|pyx|pxd|ipynb|sh|bash|zsh|r|jl|[mc]?js|ts|pl|rb|lua|m|go|rs|java|scala|sql|awk|mk|smk|so|jinja2?|j2"
    r"|c|cc|cpp|cxx|cuh?|h|hpp|f90)$|^(makefile|snakefile|justfile)$",
    re.I,
)
# People write these. A job may save a copy of one, but seldom rewrites it.
_CONFIG = re.compile(r"\.(ya?ml|toml|ini|cfg|conf|gin|jsonnet|libsonnet|json5|env|lock)$|^requirements.*\.txt$", re.I)
_RESULTS = re.compile(r"(^|[_.-])(results?|metrics|scores|history|summary|logs?|predictions)([_.-]|$)", re.I)
_RESULT_FOLDERS = {"outputs", "multirun", "logs", "runs", "results", "checkpoints", "wandb", "lightning_logs", "mlruns"}
_NEVER_SEARCHED = {"__pycache__", "node_modules", "site-packages"}
# A folder that holds one of these is a Python environment or a state folder.
_NOT_THE_PROJECT = {"pyvenv.cfg", "conda-meta", "gc.lock"}
_JOB_SPEC = re.compile(rb"""steps["']?:\s*(#.*\s*)*(\{|\n)(?s:.*)\b(command|lane)["']?:|^extends:""", re.M)
_REDIRECTION = re.compile(r">+\s*\S+|\btee\s+(-\w+\s+)*\S+")


class TooManyFiles(Exception):
    pass


class Project:
    """The git repository around a working folder, or else that folder."""

    def __init__(self, directory: Path, home: Home) -> None:
        self.directory = directory
        self.root = repository_around(directory) or directory
        self._home = home
        self._results_file = home.path / "projects" / f"{digest_of(str(self.root))[:24]}.json"
        self._is_file = cache(os.path.isfile)

    @cached_property
    def files(self) -> list[str]:
        """The source and config files, without job specs and what jobs have written. Raises `TooManyFiles`."""
        return [path for path in self.candidates if not self.is_result(path) and not _is_job_spec(path)]

    @cached_property
    def candidates(self) -> list[str]:
        """Every file that is source or config by its name."""
        return [path for path in _walk(self.root, self._home, self._ignored) if self._is_code(path)]

    def _is_code(self, path: str) -> bool:
        *folders, name = path.removeprefix(f"{self.root}/").split("/")
        if is_source(path):
            return path in self._tracked or "wandb" not in folders
        if not (_CONFIG.search(name) or name.endswith(".json")):
            return False
        in_configs = any(folder.startswith("conf") for folder in folders)
        looks_written = not _RESULT_FOLDERS.isdisjoint(folders) or (name.endswith(".json") and _RESULTS.search(name))
        return in_configs or not looks_written or (path in self._tracked and not name.endswith(".json"))

    def named_by(self, command: Sequence[str], cwd: str | None = None) -> list[str]:
        """The paths that a command's words may name, as in `train.py`, `--config=a.txt` or `sh -c "cat b"`."""
        pieces = (re.split(r"""[\s=,;|&()<"']+""", _REDIRECTION.sub("", word)) for word in command)
        parts = chain(command, *pieces)
        names = (part for part in dict.fromkeys(parts) if part and "$" not in part and not part.endswith(".log"))
        paths = (os.path.normpath(f"{cwd or self.directory}/{name}" if name[0] != "/" else name) for name in names)
        return [path for path in paths if not path.startswith(("/dev/", "/proc/", "/sys/", f"{self._home.path}/"))]

    def existing(self, paths: Iterable[str]) -> list[str]:
        """Those that are files, and that no job has written."""
        return [path for path in paths if self._is_file(path) and not self.is_result(path)]

    def matching(self, pattern: str) -> list[str]:
        """The files that a path or glob of a step's `code` stands for, with all the files in a folder that it names."""
        matches = map(Path, map(os.path.normpath, expand_glob(pattern, self.directory)))
        return [
            path for match in matches for path in (_walk(match, self._home, ()) if match.is_dir() else [str(match)])
        ]

    def library_files(self, folder: Path) -> list[str]:
        """The source in a folder outside the project from which a command imports."""
        return list(filter(is_source, _walk(folder, self._home, ())))

    def is_result(self, path: str) -> bool:
        """Whether a job wrote the file, and nobody has changed it since."""
        return path in self._results and self._results[path] == _modified(path) and path not in self._tracked

    def learn_results(self, counted: Collection[str], results: Collection[str], named: Iterable[str]) -> None:
        """After a run: takes the files that appeared while it ran for what its jobs wrote.

        At its start, `counted` were the files that were not results, and `results` those that were. A result that has
        been rewritten stays one, unless it is of a kind that people write.
        """
        learned = {path: stamp for path, stamp in self._results.items() if stamp == _modified(path)}
        for path in (*self.candidates, *filter(self._is_file, named)):
            if path not in counted and not is_source(path) and not (path in results and _CONFIG.search(path)):
                learned[path] = _modified(path)
        if learned != self._results:
            self._results_file.parent.mkdir(exist_ok=True)
            write_json(self._results_file, learned)

    @cached_property
    def _results(self) -> dict[str, int]:
        """The modification time at which jobs left each file. Losing this record only makes steps run again."""
        with suppress(OSError, ValueError, BadValue):
            return read_json(dict[str, int], self._results_file)
        return {}

    @cached_property
    def _tracked(self) -> set[str]:
        return self._git_lists("--cached")

    @cached_property
    def _ignored(self) -> set[str]:
        return self._git_lists("--others", "--ignored", "--exclude-standard", "--directory")

    def _git_lists(self, *options: str) -> set[str]:
        """With no answer from git, no folder counts as ignored and no file as tracked."""
        if not ((self.root / ".git").exists() and shutil.which("git")):
            return set()
        listing = subprocess.run(["git", "ls-files", "-z", *options], cwd=self.root, capture_output=True, check=False)
        return {f"{self.root}/{name.rstrip('/')}" for name in os.fsdecode(listing.stdout).split("\0") if name}


def is_source(path: str) -> bool:
    name = path.rpartition("/")[2]
    return bool(_SOURCE.search(name)) or ("." not in name and os.access(path, os.X_OK))


def editable_folders(search_path: Iterable[str]) -> Iterator[Path]:
    """The folders, other than the standard library and site-packages, from which an interpreter imports."""
    for folder in map(Path, search_path):
        if folder.name in ("site-packages", "dist-packages"):
            # An editable install need not be on the path. It may be found by a hook that one of these files starts.
            for hook in folder.glob("__editable__.*-*.pth"):
                with suppress(OSError, ValueError, KeyError):
                    name = hook.stem.removeprefix("__editable__.")
                    url = json.loads((folder / f"{name}.dist-info/direct_url.json").read_bytes())["url"]
                    if not name.startswith("launch-"):
                        yield Path(unquote(url.removeprefix("file://")))
        elif folder.is_dir() and folder.name != "lib-dynload" and not (folder / "os.py").exists():
            yield folder


def _modified(path: str) -> int:
    with suppress(OSError):
        return Path(path).stat().st_mtime_ns
    return 0


def _is_job_spec(path: str) -> bool:
    """What a spec says of a step is in that step's key already, and its other steps must not be."""
    name = path.rpartition("/")[2]
    if not name.endswith((".yaml", ".yml")):
        return False
    with suppress(OSError), Path(path).open("rb") as file:
        # Without its zero bytes, UTF-16 reads as ASCII.
        return name == "launch-site.yaml" or bool(_JOB_SPEC.search(file.read(2**16).translate(None, b"\0\r")))
    return False


def _walk(top: Path, home: Home, skipped_folders: Collection[str]) -> Iterator[str]:
    """The readable files under `top`, through links, but not in hidden folders, environments or state folders."""
    waiting, visited, entries_seen = [str(top)], {os.path.realpath(home.path)}, 0
    while waiting:
        folder = waiting.pop()
        if (real := os.path.realpath(folder)) in visited or not os.access(folder, os.R_OK | os.X_OK):
            continue
        visited.add(real)
        with suppress(FileNotFoundError), os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
            if (entries_seen := entries_seen + len(entries)) > MOST_ENTRIES:
                raise TooManyFiles(f"{top} has more than {MOST_ENTRIES} files")
            if folder != str(top) and any(entry.name in _NOT_THE_PROJECT for entry in entries):
                continue
            for entry in entries:
                # One link that leads nowhere, or in a circle, must not end the search.
                with suppress(OSError):
                    if entry.is_file():
                        yield entry.path
                    elif entry.is_dir() and not (
                        entry.name.startswith(".") or entry.name in _NEVER_SEARCHED or entry.path in skipped_folders
                    ):
                        waiting.append(entry.path)
