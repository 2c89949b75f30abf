"""Where data comes from: files, folders and hub data sets, alone or mixed by weight."""

import filecmp
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from itertools import islice, product
from pathlib import Path, PurePath
from typing import Literal

from launcher.lane import LaneError, setting

from .models import HUB_TIMEOUT_SECONDS
from .records import Chat
from .text import KINDS, file_kind, is_compressed, read_records, read_text

type Source = Path | str


@dataclass(frozen=True, kw_only=True)
class WeightedSource:
    """One entry of a `data` setting that is written as a list."""

    source: Source = setting("a file, a folder, a hub data set or a step's output")
    weight: float = setting("its share of the sequences, relative to the other sources' weights", 1.0, minimum=1e-9)
    column: str | None = setting("the key or column that holds the text or the messages", None)
    on_bad_row: Literal["error", "skip"] = setting("stop at a row that cannot be used, or skip and count it", "error")


type Data = Source | tuple[Source | WeightedSource, ...]

DATA_HELP = (
    "a text, JSON Lines or Parquet file, a folder, `hf://datasets/owner/name`, a `qad.dataset` output, "
    "`builtin:prompts`, `builtin:starter`, `builtin:heldout`, or a list of those or of `{source, weight}`"
)
DATASET_RECORD = "dataset.json"

_BUILTIN = {f"builtin:{name}": Path(__file__).with_name(f"{name}.jsonl") for name in ("prompts", "starter", "heldout")}
_HUB_DATA = re.compile(r"hf://datasets/(?P<repo>[\w.-]+/[\w.-]+)(@(?P<revision>[^/\s]+))?(/(?P<files>.*))?")
_NOT_DATA = re.compile(r"(^|/)(\.|readme|license|dataset_info|state\.json)", re.I)
_CHECKED_RECORDS = 1000


def weighted_sources(data: Data) -> list[WeightedSource]:
    entries = data if isinstance(data, tuple) else (data,)
    return [entry if isinstance(entry, WeightedSource) else WeightedSource(source=entry) for entry in entries]


def source_folders(data: Data) -> list[Path]:
    """The sources that are folders, and so may carry a provenance record."""
    return [each.source for each in weighted_sources(data) if isinstance(each.source, Path) and each.source.is_dir()]


def is_dataset(source: Source) -> bool:
    """Whether the source is the output of a `qad.dataset` step."""
    return isinstance(source, Path) and (source / DATASET_RECORD).is_file()


def check_data(data: Data, key: str, samples: int) -> Data:
    """Finds each source, pins hub data sets to a commit, and reads the start of each file to check it."""
    try:
        checked = tuple(_checked(part, samples) for part in weighted_sources(data))
    except LaneError as error:
        raise LaneError(str(error), key=key) from None
    if not checked:
        raise LaneError("the list is empty. Name a source in it.", key=key)
    return checked if isinstance(data, tuple) else checked[0].source


def may_have_prompts(data: Data) -> bool:
    """Whether the data may hold prompts that the model has to answer. Hub data is assumed to hold some."""

    def has_prompts(part: WeightedSource) -> bool:
        if not _is_local(part.source):
            return isinstance(part.source, str)
        paths = [path for path in data_files(part.source) if file_kind(path) != "text"]
        records = (record for path in paths for record in islice(read_records(path, part.column), _CHECKED_RECORDS))
        return any(isinstance(record.content, Chat) and not record.content.is_answered for record in records)

    return any(map(has_prompts, weighted_sources(data)))


def check_amount(data: Data, samples: int, tokens: int) -> None:
    """Refuses plain text that is too short whatever the tokenizer. The lane counts exactly once it has one."""
    sources = [part.source for part in weighted_sources(data)]
    if not all(map(_is_local, sources)):
        return
    paths = [path for source in sources for path in data_files(source)]
    if all(file_kind(path) == "text" and not is_compressed(path) for path in paths):
        sizes = [path.stat().st_size for path in paths]
        if sum(2 * size // (tokens - 1) + 1 for size in sizes) < samples:
            raise LaneError(
                f"{describe_data(data)} has {sum(sizes)} bytes, too few for {samples} sequences of {tokens} tokens. "
                "Ask for fewer or shorter ones, or give more text.",
                key="samples",
            )


def check_held_out(data: Data, training: Data) -> None:
    """Refuses evaluation data that is, or has a copy of, one of the training files."""

    def expanded(data: Data) -> list[Source]:
        sources = [_resolve(part.source) for part in weighted_sources(data)]
        return [each for source in sources for each in (data_files(source) if _is_local(source) else [source])]

    try:
        trained = expanded(training)
    except LaneError as error:
        raise LaneError(str(error), key="held_out_from") from None
    for source, other in product(expanded(data), trained):
        if source == other or (_is_local(source) and _is_local(other) and filecmp.cmp(source, other, shallow=False)):
            raise LaneError(f"{source} is the training text. Evaluate on text that the model has not seen.", key="data")


def describe_data(data: Data) -> str:
    return " with ".join(str(part.source) for part in weighted_sources(data))


def data_files(source: Source) -> Iterator[Path]:
    """A source's files, sorted by name. A hub's files are downloaded only as they are reached."""
    if isinstance(source, str):
        yield from _downloads(source)
    elif source.is_dir():
        paths = sorted(path for path in source.rglob("*") if _is_data(path.relative_to(source)) and path.is_file())
        if not paths:
            raise LaneError(f"{source} holds no data. Put files in it that end in {', '.join(KINDS)}.")
        yield from paths
    else:
        yield source


def _is_local(source: Source) -> bool:
    """Whether the source is a file or folder of text that can be read now."""
    return isinstance(source, Path) and source.exists() and not is_dataset(source)


def _is_data(path: PurePath) -> bool:
    return file_kind(path, otherwise=None) is not None and not _NOT_DATA.search(path.as_posix())


def _resolve(source: Source) -> Source:
    """Turns a `builtin:` name into its file, and pins a hub data set to a commit."""
    if isinstance(source, Path):
        return source
    if source in _BUILTIN:
        return _BUILTIN[source]
    if match := _HUB_DATA.fullmatch(source):
        commit, _ = _hub_files(source)
        return f"hf://datasets/{match['repo']}@{commit}/{match['files'] or ''}"
    raise LaneError(f"there is no file {source!r} in {Path.cwd()}. Give {DATA_HELP.replace('`', '')}.")


def _checked(part: WeightedSource, samples: int) -> WeightedSource:
    source = _resolve(part.source)
    if _is_local(source) and not any(_has_text(path, part.column, samples) for path in data_files(source)):
        raise LaneError(f"{source} is empty. Give a file with some text in it.")
    return replace(part, source=source)


def _has_text(path: Path, column: str | None, samples: int) -> bool:
    if file_kind(path) == "text":
        return bool(next(read_text(path), "").strip())
    return bool(list(islice(read_records(path, column), min(samples, _CHECKED_RECORDS))))


@cache
def _hub_files(source: str) -> tuple[str, list[str]]:
    """A hub data set's commit and selected files. It is cached so that all steps of a run get the same commit."""
    import huggingface_hub as hub  # The base install lacks it: see the note in models.py.

    match = _HUB_DATA.fullmatch(source)
    assert match is not None
    try:
        info = hub.HfApi().dataset_info(match["repo"], revision=match["revision"], timeout=HUB_TIMEOUT_SECONDS)
    except Exception as error:  # The type of a network error depends on the hub client's version.
        raise LaneError(
            f"the hub does not give the data set {match['repo']} ({str(error).splitlines()[0]}). Check the spelling "
            "and the network; for a gated or private one, set HF_TOKEN."
        ) from None
    names = sorted(file.rfilename for file in info.siblings or () if _is_data(PurePath(file.rfilename)))
    if pattern := match["files"]:
        selected = [name for name in names if fnmatchcase(name, pattern) or name.startswith(pattern.rstrip("/") + "/")]
    else:
        selected = [name for name in names if re.search(r"(?<![a-z])train", name)] or names
    if not selected:
        raise LaneError(f"{source} matches no data file. It has: {', '.join(names[:8]) or 'none'}.")
    return str(info.sha), selected


def _downloads(source: str) -> Iterator[Path]:
    import huggingface_hub as hub  # The base install lacks it: see the note in models.py.

    repo = source.removeprefix("hf://datasets/").partition("@")[0]
    commit, names = _hub_files(source)
    for name in names:
        try:
            path = hub.hf_hub_download(repo, name, repo_type="dataset", revision=commit)
        except Exception as error:
            raise LaneError(f"cannot download {name} of {repo}: {error}") from None
        yield Path(path)
