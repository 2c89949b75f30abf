"""The rows of a CSV or TSV file whose first line names the columns."""

import csv
from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path

from launcher.lane import LaneError

from .forms import CONTENT_KEYS, KNOWN_KEYS
from .records import BadRow, RawRow
from .text import decode, split_lines

_DELIMITERS = ",\t;|"
# A quote that is never closed makes one cell of the rest of the file. This bounds the memory that it takes.
_LONGEST_CELL = 2**25
# How far down the header may be, below empty rows, a title or a spreadsheet's `sep=` line.
_HEADER_LINES = 10
_LONGEST_HEADER = 2**16
_QUOTING = 'Put "quotes" around a cell that holds a delimiter, a quote or a line break, and double each quote in it.'


def has_text_column(path: Path, column: str | None) -> bool:
    return _find_header(split_lines(decode(path)), column) is not None


def csv_rows(path: Path, column: str | None, notes: set[str]) -> Iterator[RawRow]:
    """An empty cell counts as absent. `notes` gets a warning if anything stands above the header."""
    lines = split_lines(decode(path))
    if (header := _find_header(lines, column)) is None:
        if first := next((line.strip() for line in split_lines(decode(path)) if line.strip()), ""):
            raise LaneError(
                f"{path} has no column {column or 'text'!r}. Its first line is {first[:200]!r}. Name the column "
                "with [{source: FILE, column: NAME}], or read it all as plain text with [{source: FILE, format: text}]."
            )
        return
    above, delimiter, names = header
    if len(names) == 1 and ".tsv" in map(str.lower, path.suffixes):
        delimiter = "\t"
    if any(line.strip(_DELIMITERS + ' "\n') and not line.startswith("sep=") for line in above):
        notes.add(f"the header of {path} is on line {len(above) + 1}, so the lines above it are left out.")
    if repeated := [name for name in names if name in (*KNOWN_KEYS, column) and names.count(name) > 1]:
        raise LaneError(f"{path} has two columns named {repeated[0]!r}. Rename one.")
    csv.field_size_limit(_LONGEST_CELL)
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    while True:
        first_line = len(above) + 2 + reader.line_num
        location = f"{path}, line {first_line}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            problem = f"the quotes are wrong ({error}). {_QUOTING}"
            # Which of the lines that an open quote took in were rows cannot be known, so they cannot be counted.
            if len(above) + 1 + reader.line_num > first_line:
                raise LaneError(f"{location}: {problem}") from None
            yield location, BadRow(problem)
            continue
        if not any(cell.strip() for cell in cells):
            continue
        if len(cells) > len(names) or any(names[len(cells) :]):
            yield location, BadRow(f"it has {len(cells)} cells, and the header has {len(names)}. {_QUOTING}")
        else:
            yield location, {name: cell or None for name, cell in zip(names, cells, strict=False)}


def _find_header(lines: Iterator[str], column: str | None) -> tuple[list[str], str, list[str]] | None:
    """Reads up to the first line that names a usable column. Returns the lines above, the delimiter and the names."""
    wanted: Collection[str] = CONTENT_KEYS if column is None else [column]
    above: list[str] = []
    for _, line in zip(range(_HEADER_LINES), lines, strict=False):
        splits = {each: _names(line[:_LONGEST_HEADER], each, column) for each in _DELIMITERS}
        for delimiter, names in sorted(splits.items(), key=lambda split: -len(split[1])):
            if any(name in wanted for name in names):
                return above, delimiter, names
        above.append(line)
    return None


def _names(line: str, delimiter: str, column: str | None) -> list[str]:
    """Spreadsheets' users write "Text" as often as "text", so the names that we look for match in any case."""
    spellings = {name.lower(): name for name in chain(KNOWN_KEYS, [column] if column else [])}
    names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    return [name if spellings.get(name.lower()) in names else spellings.get(name.lower(), name) for name in names]
