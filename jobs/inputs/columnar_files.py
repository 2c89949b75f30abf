"""The rows of a Parquet or Arrow file.

The libraries are imported late: the base install lacks them, and each would add 0.4 s to the start of `launch`.
"""

from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path

from launcher.lane import LaneError

from .records import RawRow

_ROWS_AT_ONCE = 4096


def parquet_rows(path: Path) -> Iterator[RawRow]:
    import polars

    for first in count(0, _ROWS_AT_ONCE):
        try:
            rows = polars.scan_parquet(path, glob=False).slice(first, _ROWS_AT_ONCE).collect().to_dicts()
        except (polars.exceptions.PolarsError, OSError) as error:
            raise LaneError(f"{path} is not a whole Parquet file ({error}). Write or download it again.") from None
        yield from _located(path, rows, first)
        if len(rows) < _ROWS_AT_ONCE:
            return


def arrow_rows(path: Path) -> Iterator[RawRow]:
    """Reads Arrow's file format, and the stream format that `datasets` saves, which polars can only load whole."""
    from pyarrow import ArrowException, ipc  # type: ignore[attr-defined]  # It comes from a compiled module.

    try:
        with path.open("rb") as file:
            is_stream = file.read(6) != b"ARROW1"
            file.seek(0)
            reader = ipc.open_stream(file) if is_stream else ipc.open_file(file)  # type: ignore[no-untyped-call]
            first = 0
            for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
                for start in range(0, len(batch), _ROWS_AT_ONCE):
                    yield from _located(path, batch.slice(start, _ROWS_AT_ONCE).to_pylist(), first + start)
                first += len(batch)
    except (ArrowException, OSError) as error:
        raise LaneError(f"{path} is not a whole Arrow file ({error}). Write or download it again.") from None


def _located(path: Path, rows: Iterable[dict[str, object]], first: int) -> Iterator[RawRow]:
    for number, row in enumerate(rows, start=first + 1):
        yield f"{path}, row {number}", {name: _without_filler(value) for name, value in row.items()}


def _without_filler(value: object) -> object:
    """These formats give every struct in a column the keys of all the others, as nulls. A template would print them."""
    if isinstance(value, dict):
        kept = ("content",) if value.get("role") else ()
        return {key: _without_filler(item) for key, item in value.items() if item is not None or key in kept}
    return list(map(_without_filler, value)) if isinstance(value, list) else value
