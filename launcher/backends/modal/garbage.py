"""Removing runs from the volume, with what only they used. Other machines may keep runs on the same volume."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from modal.types import FileEntry, FileEntryType

from ...store.cache_use import KEY, RUN_ID
from ...store.records import State
from ...store.runs import Run
from .records import SUMMARY
from .transfer import Store

_INPUT = r"inputs/[0-9a-f]+"
_CACHE_NAME = re.compile(rf"\.?(?P<key>{KEY})(?:\.(?P<run>{RUN_ID}))?(?:\..*)?")


def collect(
    store: Store, runs: Sequence[Run], ended: Collection[str], notify: Callable[[str], None], *, dry_run: bool
) -> Iterator[tuple[str, int]]:
    """Yields the name and the bytes of each thing removed. `ended` has the ids of runs that are known to have ended."""
    home, going = runs[0].home, {run.id for run in runs}
    folders = {Path(entry.path).name: entry for entry in store.entries(store.name(home.runs))}
    staying = [Run(home, run_id) for run_id in folders.keys() - going if re.fullmatch(RUN_ID, run_id)]
    summaries = {run.id: _text(store, run.folder / SUMMARY) for run in staying}
    unused = [folders[run_id] for run_id in sorted(going & folders.keys())]
    if running := [run_id for run_id, text in summaries.items() if run_id not in ended and _may_be_running(text)]:
        notify(f"note: the volume's cache and inputs stay, since run {min(running)} may still be using them.")
    else:
        records = "".join((*summaries.values(), *(_text(store, run.folder / "run.json") for run in staying)))
        inputs = {name for run in runs for name in re.findall(_INPUT, run.record_text()) if name not in records}
        # The runs go last, so that a `gc` that is interrupted can be repeated.
        unused[:0] = [
            *_unused_cache(store.entries(store.name(home.cache)), set(re.findall(KEY, records)), summaries),
            *(entry for entry in store.entries("inputs") if entry.path.strip("/") in inputs),
        ]
    for entry in unused:
        is_folder = entry.type == FileEntryType.DIRECTORY
        inside = store.entries(entry.path, recursive=True) if is_folder else [entry]
        if not dry_run:
            store.remove_entry(entry.path)
        yield entry.path.strip("/"), sum(each.size for each in inside if each.type == FileEntryType.FILE)


def _unused_cache(entries: Sequence[FileEntry], keys: Collection[str], runs: Collection[str]) -> Iterator[FileEntry]:
    # Seals go first: without its seal, half an entry is no cache hit.
    for entry in sorted(entries, key=lambda entry: not entry.path.endswith(".seal")):
        name = Path(entry.path).name
        if match := _CACHE_NAME.fullmatch(name):
            is_working_folder = match["run"] and entry.type == FileEntryType.DIRECTORY
            if match["run"] not in runs and (is_working_folder or match["key"] not in keys):
                yield entry
        elif name.startswith(".trash-"):
            yield entry


def _text(store: Store, path: Path) -> str:
    with suppress(FileNotFoundError):
        return store.read(path).decode(errors="replace")
    return ""


def _may_be_running(summary: str) -> bool:
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        return any(State(status["state"]).is_active for status in json.loads(summary)["statuses"].values())
    return True
