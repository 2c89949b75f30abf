"""When evaluation data overlaps the training data so much that it is refused, and what planning can know of that."""

import filecmp
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from launcher.lane import LaneError, Origin

from ...inputs.data import Data, WeightedSource, describe_data, is_local, weighted_sources
from ...inputs.data_checks import CHECKED_ROWS, first_records, resolve
from ...inputs.folders import select_files
from ...inputs.records import Chat, Opening, Record, Tokens

USE_OTHER_TEXT = "Evaluate on text that the model has not seen."

_REFUSED_SHARE = 0.25


def is_real_overlap(seen: int, total: int) -> bool:
    """Unrelated data sets share a greeting or a licence. More than one row, and more than a quarter, is no accident."""
    return seen == total > 0 or seen > max(1, _REFUSED_SHARE * total)


def check_held_out(data: Data, training: Data, samples: int) -> None:
    """Refuses `data` if much of it is copies of the training files, or its first rows repeat theirs."""
    try:
        trained = [resolve(entry) for entry in weighted_sources(training)]
        local = list(filter(is_local, trained))
        by_size = defaultdict(list)
        for path in (path for entry in local for path in select_files(entry).files):
            by_size[path.stat().st_size].append(path)
        seen = {_identity(record) for entry in local for record in first_records(entry, CHECKED_ROWS)}
    except LaneError as error:
        raise LaneError(str(error), key="held_out_from") from None
    for entry in weighted_sources(data):
        copies: list[Path | str] = []
        if is_local(entry):
            sizes = {path: path.stat().st_size for path in select_files(entry).files}
            same = [path for path in sizes if any(filecmp.cmp(path, each, False) for each in by_size[sizes[path]])]
            if sum(map(sizes.__getitem__, same)) > _REFUSED_SHARE * sum(sizes.values()):
                copies = [max(same, key=sizes.__getitem__)]
        elif any(entry.source == other.source for other in trained):
            copies = [entry.source]
        if copies:
            raise LaneError(f"{copies[0]} is the training text. {USE_OTHER_TEXT}", key="data")
    _check_rows(data, samples, seen)


def check_against_earlier_steps(model: object, data: Data, samples: int, origin: Origin) -> None:
    """Refuses `data` if its first rows repeat those that the model's earlier steps are sure to read."""
    _check_rows(data, samples, set(map(_identity, _training_records(model, origin))))


def _training_records(output: object, origin: Origin) -> Iterator[Record]:
    settings = origin(output) if isinstance(output, Path) else None
    # Only the settings of the built-in lanes have a known meaning.
    if settings is None or not type(settings).__module__.startswith(__name__.partition(".")[0] + "."):
        return
    if hasattr(settings, "samples"):
        yield from _certain_records(settings.data, settings.samples, settings.tokens)
    else:
        for key in ("model", "sketch", "data"):
            yield from _training_records(getattr(settings, key, None), origin)


def _certain_records(data: Data, samples: int, tokens: int) -> Iterator[Record]:
    """The records that a lane reaches even if each byte of text is a token."""
    for entry, remaining in _shares(data, samples):
        for record in first_records(entry, remaining) if is_local(entry) and not entry.shuffle else ():
            if remaining <= 0:
                break
            yield record
            length = len(record.encode()) if isinstance(record, str) else len(getattr(record, "ids", ()))
            remaining -= 1 + length // (tokens - 1)


def _check_rows(data: Data, samples: int, seen: set[str]) -> None:
    shares = _shares(data, samples)
    # Which rows the other sources give is not known yet, so they count as unseen.
    known = [(entry, rows) for entry, rows in shares if seen and is_local(entry) and not entry.shuffle]
    unknown = sum(rows for _, rows in shares) - sum(rows for _, rows in known)
    records = [record for entry, rows in known for record in first_records(entry, rows) if record]
    repeated = sum(_identity(record) in seen for record in records)
    if is_real_overlap(repeated, len(records) + unknown):
        raise LaneError(
            f"{repeated} of the first {len(records)} prompts and texts of {describe_data(data)} overlap the text that "
            f"the model is calibrated or trained on. {USE_OTHER_TEXT}",
            key="data",
        )


def _shares(data: Data, samples: int) -> list[tuple[WeightedSource, int]]:
    entries = weighted_sources(data)
    return [(entry, int(samples * entry.weight / sum(each.weight for each in entries))) for entry in entries]


def _identity(record: Record) -> str:
    """What makes two records the same row: a chat's prompt, or all of a text."""
    if isinstance(record, Chat):
        prompt = record.messages[:-1] if record.is_answered else record.messages
        return json.dumps([prompt, record.tools], sort_keys=True)
    if isinstance(record, Opening):
        return record.text
    if isinstance(record, Tokens):
        return str(record.ids[: record.start] if record.start > 1 else record.ids)
    return record
