"""Durations and sizes, written as Slurm writes them (1:30:00) or as people do (1h30m)."""

import math
import re
from decimal import Decimal
from typing import Self

from .frozen import frozen

# The most shared memory, in bytes, that a GPU kernel can request, by the name of a generation of cards.
SHARED_MEMORY_TIERS = {"ada": 101376, "default": 102400, "ampere": 166912, "hopper": 232448}

_NUMBER = r"\d{1,12}(?:\.\d+)?"
_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}


@frozen
class Duration:
    seconds: float

    @classmethod
    def parse(cls, text: str) -> Self:
        seconds = _seconds(text.strip().lower())
        if not seconds:
            raise ValueError(f"{text!r} is not a duration above zero. Write 45s, 90m, 1h30m, 1:30:00 or 2-12:00:00.")
        return cls(seconds)

    def __str__(self) -> str:
        return f"{Decimal(str(self.seconds)).normalize():f}s"


def _seconds(text: str) -> float | None:
    # As in Slurm: minutes, minutes:seconds, hours:minutes:seconds, or days-hours[:minutes[:seconds]].
    if re.fullmatch(_NUMBER, text):
        return 60 * float(text)
    if clock := re.fullmatch(r"(?:(\d{1,6})-)?(\d{1,9}(?::[0-5]?\d){0,2})", text):
        parts = [int(part) for part in clock[2].split(":")]
        units = (3600, 60, 1) if clock[1] or len(parts) == 3 else (60, 1)
        return 86400.0 * int(clock[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
    term = rf"({_NUMBER})\s*([a-z]+)\s*"
    terms = re.findall(term, text)
    if re.fullmatch(f"(?:{term})+", text) and all(unit in _SECONDS for _, unit in terms):
        return sum(float(number) * _SECONDS[unit] for number, unit in terms)
    return None


@frozen
class Size:
    mib: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """As in Slurm, units are powers of 1024 and a bare number is MiB."""
        match = re.fullmatch(rf"({_NUMBER})\s*(?:([kmgt])i?b?)?", text.strip().lower())
        if match is None or not float(match[1]):
            raise ValueError(f"{text!r} is not a size above zero. Write 512M or 32G.")
        return cls(math.ceil(float(match[1]) * 1024 ** ("kmgt".index(match[2] or "m") - 1)))

    def __str__(self) -> str:
        return f"{self.mib // 1024}G" if self.mib % 1024 == 0 else f"{self.mib}M"


@frozen
class SharedMemory:
    """A limit on a GPU kernel's shared memory, written in bytes or as a name in `SHARED_MEMORY_TIERS`."""

    bytes: int

    @classmethod
    def parse(cls, text: str) -> Self:
        name = text.strip().lower()
        if name not in SHARED_MEMORY_TIERS and not re.fullmatch(r"[0-9]{1,9}", name):
            raise ValueError(f"{text!r} is neither bytes nor a tier. Choose from: {', '.join(SHARED_MEMORY_TIERS)}.")
        return cls(SHARED_MEMORY_TIERS.get(name) or int(name))

    def __str__(self) -> str:
        return str(self.bytes)
