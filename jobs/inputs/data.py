"""The `data` setting: files, folders, globs and hub data sets, alone or mixed by weight."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from launcher.lane import setting

type Source = Path | str


@dataclass(frozen=True, kw_only=True)
class WeightedSource:
    """One entry of a `data` setting that is written as a list."""

    source: Source = setting("a file, a folder, a glob, a hub data set or a step's output")
    weight: float = setting("its share of the sequences, relative to the other sources' weights", 1.0, minimum=1e-9)
    column: str | None = setting("the key or column that holds the text, the messages or the token ids", None)
    format: Literal["auto", "text"] = setting("go by each file's suffix, or read JSON and CSV as plain text", "auto")
    shuffle: bool = setting("read all of the source, and use its rows in random order", False)
    seed: int = setting("for `shuffle`", 0, minimum=0)
    on_bad_row: Literal["error", "skip"] = setting("stop at a row that cannot be used, or skip and count it", "error")
    # As paths in the settings, they are part of the cache key and are sent to a remote machine.
    files: tuple[Path, ...] = setting("what a glob matched; planning fills this in", ())


type Data = Source | tuple[Source | WeightedSource, ...]

DATA_HELP = (
    "a text, JSON, CSV, Parquet or Arrow file, a folder, a glob, `hf://datasets/owner/name`, a `qad.dataset` output, "
    "`builtin:prompts`, `builtin:starter`, `builtin:openings`, `builtin:heldout`, `builtin:heldout_long`, "
    "or a list of those or of "
    "`{source, weight, column, format, shuffle, seed, on_bad_row}`"
)
DATASET_RECORD = "dataset.json"


def weighted_sources(data: Data) -> list[WeightedSource]:
    entries = data if isinstance(data, tuple) else (data,)
    return [entry if isinstance(entry, WeightedSource) else WeightedSource(source=entry) for entry in entries]


def source_folders(data: Data) -> list[Path]:
    """The sources that are folders, and so may carry a provenance record."""
    return [each.source for each in weighted_sources(data) if isinstance(each.source, Path) and each.source.is_dir()]


def is_dataset(source: Source) -> bool:
    """Whether the source is the output of a `qad.dataset` step."""
    return isinstance(source, Path) and (source / DATASET_RECORD).is_file()


def is_local(entry: WeightedSource) -> bool:
    """Whether the source is files that can be read now, and not a hub data set, tokenized data or a later output."""
    source = entry.source
    return bool(entry.files) or (isinstance(source, Path) and source.exists() and not is_dataset(source))


def describe_data(data: Data) -> str:
    return " with ".join(str(part.source) for part in weighted_sources(data))
