"""What can be learnt about data when a run is planned, by finding its sources and reading their first rows."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from launcher.lane import LaneError

from .data import DATA_HELP, Data, WeightedSource, describe_data, is_dataset, is_local, weighted_sources
from .file_kinds import is_plain_text
from .folders import glob_matches, select_files
from .hub_data import is_hub_data, pin_hub_data
from .reader import SourceReader
from .records import Opening, PlainText, Record, is_prompt
from .text import is_compressed

# Planning reads no more of a source than about this many rows.
CHECKED_ROWS = 1000

_BUILTIN = {
    f"builtin:{name}": Path(__file__).with_name(f"{name}.jsonl")
    for name in ("prompts", "starter", "openings", "heldout", "heldout_long")
}
# A rough length of a row of plain text, for judging how far into a source a lane will read.
_ROW_CHARACTERS = 1024


def check_data(data: Data, key: str, samples: int) -> Data:
    """Finds each source, pins hub data sets to a commit, expands globs, and reads the first rows to check them."""
    try:
        checked = tuple(_checked(entry, samples) for entry in weighted_sources(data))
    except LaneError as error:
        raise LaneError(str(error), key=key) from None
    if not checked:
        raise LaneError("the list is empty. Name a source in it.", key=key)
    return checked if isinstance(data, tuple) or checked[0].files else checked[0].source


def data_warnings(data: Data, samples: int) -> list[str]:
    """What is left out of the local sources, as far as their first rows show. `data` has been checked."""
    warnings: list[str] = []
    for entry in filter(is_local, weighted_sources(data)):
        for _ in first_records(entry, samples, warnings.append):
            pass
    return warnings


def may_have_prompts(data: Data) -> bool:
    """Whether the data may hold prompts that the model has to answer. Hub data is assumed to hold some."""

    def has_prompts(entry: WeightedSource) -> bool:
        if not is_local(entry):
            return isinstance(entry.source, str)
        paths = [path for path in select_files(entry).files if not is_plain_text(path)]
        files = (replace(entry, source=path, files=(), on_bad_row="skip") for path in paths)
        records = (record for file in files for record in first_records(file, CHECKED_ROWS))
        try:
            return any(map(is_prompt, records))
        except LaneError:
            # The lane reports a damaged file if it reads that far.
            return True

    return any(map(has_prompts, weighted_sources(data)))


def starts_with_prompts(data: Data, samples: int) -> bool:
    """Whether the first rows of the local sources show that the model would have to answer prompts."""
    entries = weighted_sources(data)
    rows = samples if len(entries) == 1 else 1
    in_order = (entry for entry in entries if is_local(entry) and not entry.shuffle)
    return any(is_prompt(record) for entry in in_order for record in first_records(entry, rows))


def holds_openings(entry: WeightedSource) -> bool:
    """Whether a local source's first row is a text for the model to continue."""
    return is_local(entry) and isinstance(next(first_records(entry, 1), None), Opening)


def check_amount(data: Data, samples: int, tokens: int) -> None:
    """Refuses plain text that is too short whatever the tokenizer. The lane counts exactly once it has one."""
    entries = weighted_sources(data)
    if not all(map(is_local, entries)):
        return
    paths = [path for entry in entries for path in select_files(entry).files]
    if all(is_plain_text(path) and not is_compressed(path) for path in paths):
        sizes = [path.stat().st_size for path in paths]
        if sum(2 * size // (tokens - 1) + 1 for size in sizes) < samples:
            raise LaneError(
                f"{describe_data(data)} has {sum(sizes)} bytes, too few for {samples} sequences of {tokens} tokens. "
                "Ask for fewer or shorter ones, or give more text.",
                key="samples",
            )


def resolve(entry: WeightedSource) -> WeightedSource:
    """Turns a `builtin:` name into its file, pins a hub data set to a commit, and finds a glob's files."""
    source = entry.source
    if isinstance(source, Path) or entry.files:
        return entry
    if source in _BUILTIN:
        return replace(entry, source=_BUILTIN[source])
    if is_hub_data(source):
        return replace(entry, source=pin_hub_data(source))
    if not re.search(r"[*?[]", source):
        raise LaneError(f"there is no file {source!r} in {Path.cwd()}. Give {DATA_HELP.replace('`', '')}.")
    if not (files := glob_matches(source)):
        raise LaneError(f"no file matches {source!r}. A relative glob starts from {Path.cwd()}.")
    return replace(entry, files=files)


def first_records(entry: WeightedSource, rows: int, warn: Callable[[str], None] = lambda _: None) -> Iterator[Record]:
    """The records that about the first `rows` rows come from, unshuffled. Of a plain text, only its start."""
    reader = SourceReader(replace(entry, shuffle=False), warn)
    remaining = CHECKED_ROWS if entry.shuffle else min(rows, CHECKED_ROWS)
    for document in reader.documents():
        content = document.content
        record = next(iter(content.pieces), "") if isinstance(content, PlainText) else content
        yield record
        if not isinstance(record, str):
            remaining -= 1
        elif record.strip():
            remaining -= 1 + len(record) // _ROW_CHARACTERS
        if remaining <= 0:
            break
    reader.report()


def _checked(entry: WeightedSource, samples: int) -> WeightedSource:
    entry = resolve(entry)
    if entry.seed and not entry.shuffle:
        raise LaneError(f"the `seed` of {entry.source} does nothing without `shuffle: true`. Add that, or remove it.")
    if is_dataset(entry.source) and (entry.shuffle or entry.column or entry.format != "auto"):
        raise LaneError(
            f"{entry.source} is a qad.dataset output, which is read as it is. Move `shuffle`, `column` and `format` "
            "to the step that makes it."
        )
    if any(map(is_dataset, entry.files)):
        raise LaneError(f"{entry.source} matches a qad.dataset output. List each of those as a source of its own.")
    if is_local(entry):
        filled = sum(not isinstance(record, str) or bool(record.strip()) for record in first_records(entry, samples))
        if not filled:
            raise LaneError(f"{entry.source} is empty. Give a file with some text in it.")
    return entry
