"""Choosing the files to read from a folder or from the matches of a glob."""

import glob
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from launcher.lane import LaneError

from .csv_files import has_text_column
from .data import WeightedSource
from .file_kinds import DATA_SUFFIXES, file_kind, is_about_the_data


@dataclass(frozen=True)
class Selection:
    files: list[Path]
    left_out: list[Path]


def glob_matches(pattern: str) -> tuple[Path, ...]:
    """What a pattern matches, by name. A folder is not listed if something inside it is."""
    names = glob.glob(os.path.expanduser(pattern), recursive=True)  # noqa: PTH111, PTH207 (it may be absolute)
    matches = {Path(name).absolute() for name in names if Path(name).exists()}
    # A folder that `datasets` saved is read through its own records, so it stays whole.
    saved = {path for path in matches if path.is_dir() and _saved_parts(path, strict=False) is not None}
    matches = {path for path in matches if saved.isdisjoint(path.parents)}
    return tuple(sorted(matches - {parent for path in matches for parent in path.parents}))


def select_files(entry: WeightedSource) -> Selection:
    """The files of a local source, in order of name."""
    roots, left_out = entry.files or (Path(entry.source),), list[Path]()
    names_its_files = not any(root.is_dir() for root in roots)
    if names_its_files and not (entry.files and str(entry.source).endswith("*")):
        return Selection(list(roots), [])
    found = [path for root in roots for path in _walk(root, left_out)]
    candidates = [path for path in found if not is_about_the_data(path)]
    files = _data_among(candidates, entry)
    if not files and names_its_files:
        files = candidates
    if not files:
        raise LaneError(
            f"{entry.source} holds no data{f' (it has {name_some(found, entry)})' if found else ''}. Give a folder of "
            f"source code or of files that end in {', '.join(DATA_SUFFIXES)}, or name other files with a glob."
        )
    return Selection(files, sorted({*left_out, *found}.difference(files)))


def name_some(paths: list[Path], entry: WeightedSource, most: int = 12) -> str:
    """The paths for a message. Hidden files and READMEs come last, as nobody misses those."""
    root = Path(entry.source)
    ordered = sorted(paths, key=lambda path: path.name.startswith(".") or is_about_the_data(path))
    names = [str(path.relative_to(root) if path.is_relative_to(root) else path) for path in ordered[:most]]
    return ", ".join(names) + (f" and {len(paths) - most} more" if len(paths) > most else "")


def _data_among(paths: list[Path], entry: WeightedSource) -> list[Path]:
    """Source code is read only where there is more of it than of data, and not as the script beside a data set."""
    known = [path for path in paths if file_kind(path) not in (None, "packed")]
    if entry.format == "text":
        return [path for path in known if file_kind(path) not in ("parquet", "arrow")]
    code = [path for path in known if file_kind(path) == "code"]
    if code and 2 * _size(code) >= _size(known):
        # In a repository these are settings and fixtures.
        return [path for path in known if path.suffix.lower() != ".json" and file_kind(path) != "csv"]
    data = [path for path in known if file_kind(path) != "code"]
    # A table with no text may be an index of the other files. If there are no others, reading it says what it lacks.
    return [path for path in data if file_kind(path) != "csv" or _may_have_text(path, entry.column)] or data


def _may_have_text(path: Path, column: str | None) -> bool:
    try:
        return has_text_column(path, column)
    except LaneError:
        return False


def _size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _walk(path: Path, left_out: list[Path]) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    try:
        children = sorted(path.iterdir())
    except OSError as error:
        raise LaneError(f"cannot read {path}: {error.strerror}.") from None
    if (parts := _saved_parts(path)) is not None:
        left_out += [child for child in children if child not in parts and not is_about_the_data(child)]
        children = parts
    for child in children:
        if child.name.startswith(".") or not (child.is_file() or (child.is_dir() and not child.is_symlink())):
            left_out.append(child)
        else:
            yield from _walk(child, left_out)


def _saved_parts(folder: Path, *, strict: bool = True) -> list[Path] | None:
    """If `datasets` saved the folder: its Arrow files, or the folder of its training split."""
    match _json_or_none(folder / "dataset_dict.json"), _json_or_none(folder / "state.json"):
        case {"splits": [_, *others] as splits}, _:
            if strict and others and "train" not in splits:
                raise LaneError(f"{folder} has no split `train`. Name one of {splits}, as in {folder / splits[0]}.")
            parts = [folder / ("train" if "train" in splits else splits[0])]
        case _, {"_data_files": list(files)}:
            parts = [folder / file["filename"] for file in files]
        case _:
            return None
    if strict and (missing := [part for part in parts if not part.exists()]):
        raise LaneError(f"{folder} lacks {missing[0].name}. Save or copy the data set again.")
    return parts


def _json_or_none(path: Path) -> object:
    try:
        return json.loads(path.read_bytes()) if path.is_file() else None
    except (OSError, ValueError) as error:
        raise LaneError(f"{path} is damaged ({error}). Save or copy the data set again.") from None
