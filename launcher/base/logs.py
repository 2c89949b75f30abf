"""Reading the end of a log, which may be huge and need not be valid UTF-8."""

from pathlib import Path

_TAIL_BYTES = 64 * 1024


def tail(path: Path, lines: int, start: int = 0) -> list[str]:
    """The last lines after byte `start`. A line redrawn with carriage returns is given in its final state."""
    try:
        with path.open("rb") as file:
            file.seek(max(start, path.stat().st_size - _TAIL_BYTES))
            text = file.read(_TAIL_BYTES).decode(errors="replace").rstrip()
    except FileNotFoundError:
        return []
    return [line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n")[-lines:]] if text else []
