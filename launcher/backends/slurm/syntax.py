"""Slurm's small languages: GRES lists, host lists and feature constraints."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import product

_GPU = re.compile(r"(?:gres[/:])?gpu(?::(?P<type>[^:=]+?))?(?::no_consume)?[:=](?P<count>\d+)")


def gres_entries(text: str) -> list[str]:
    """The entries of a GRES list, without the sockets that sinfo adds in brackets."""
    return [entry for each in re.sub(r"\([^)]*\)", "", text).split(",") if (entry := each.strip())]


def gres_name(entry: str) -> str:
    return re.split("[:=]", re.sub("^gres[/:]", "", entry))[0]


def parse_gres(text: str) -> dict[str, int]:
    """The number of GPUs of each type, which is "" where there is none."""
    found = Counter[str]()
    for match in filter(None, map(_GPU.fullmatch, gres_entries(text))):
        found[match["type"] or ""] += int(match["count"])
    return dict(+found)


def gres_count(text: str, name: str) -> int:
    """How many of this GRES there are, of all types."""
    counts = (re.search(r"[:=](\d+)(K?)$", entry) for entry in gres_entries(text) if gres_name(entry) == name)
    return sum(int(count[1]) * (1024 if count[2] else 1) for count in counts if count)


def expand_hosts(text: str) -> set[str]:
    """The names in a host list such as `login,g[01-04,7]`."""
    names: set[str] = set()
    for entry in re.findall(r"(?:\[[^\]]*\]|[^,\s])+", text):
        parts = re.split(r"\[([\d,-]+)\]", entry)
        names.update(map("".join, product(*(_numbers(part) if i % 2 else [part] for i, part in enumerate(parts)))))
    return names


def _numbers(ranges: str) -> Iterator[str]:
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranges):
        yield from (str(number).zfill(len(first)) for number in range(int(first), int(last or first) + 1))


def satisfies(features: Collection[str], constraint: str) -> bool:
    """Whether a node with these features may be part of a job with this --constraint. Slurm reads left to right."""
    if "*" in constraint:
        # A count, as in `fast*2`, binds only some of the job's nodes.
        return True
    words = iter(re.findall(r"[&|,()\[\]]|[^&|,()\[\]\s]+", constraint))

    def group() -> bool:
        result, operator = True, "&"
        for word in words:
            if word in ")]":
                break
            if word in "&|,":
                operator = word
            else:
                value = group() if word in "([" else word in features
                result = result or value if operator == "|" else result and value
        return result

    return group()


def both(first: str | None, second: str | None) -> str | None:
    """A constraint that asks for both. `second` has no `|`."""
    if first and second and "|" in first and not re.search(r"[(\[]", first):
        first = f"({first})"
    return "&".join(filter(None, [first, second])) or None
