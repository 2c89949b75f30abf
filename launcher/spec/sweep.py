"""A spec's `sweep` as axes, every combination of whose steps is a point.

The section arrives with its keys flattened, as in `vars.seed`, `zip.vars.rate` and `random.points`.
"""

import hashlib
import math
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ..base import yaml_text
from ..base.errors import BadValue, Key, LaunchError
from ..base.scalars import as_number
from ..base.typed import Plain, structure
from .sweep_syntax import MAX_TASKS, call_in, swept_values
from .tree import RawSpec

ZIP, RANDOM = "zip.", "random."

_POINTS, _SEED = f"{RANDOM}points", f"{RANDOM}seed"
_SIGNIFICANT_DIGITS = 6
_RANDOM_FORMS = '"uniform(0,1)", "loguniform(1e-5,1e-2)", "choice(a,b)" or a list'


class Column(NamedTuple):
    """The values of one swept key."""

    key: str
    # Where the sweep has it, for errors.
    place: Key
    values: list[Plain]


# Columns of one length, which are taken side by side.
type Axis = list[Column]


def read_value(text: str, origin: str) -> Plain:
    """One value from the command line. It is YAML if it starts with a bracket or a quote, and otherwise one scalar."""
    is_yaml = text.startswith(("[", "{", '"', "'"))
    return yaml_text.read_text(text, origin)[0] if is_yaml else text and yaml_text.scalar(text)


def read_swept(text: str, origin: str) -> list[Plain] | None:
    """The values that a text such as `a,b` or `range(3)` stands for, or None if it is one value."""
    if (texts := swept_values(text)) is None:
        return None
    return [read_value(each if each[0] in "[{'\"" else each.replace("\\,", ","), origin) for each in texts]


def read_axes(sweep: Plain, pinned: Collection[str]) -> list[Axis]:
    """In the order in which they were written. The `pinned` keys are left out."""
    if not isinstance(sweep, dict):
        raise BadValue(("sweep",), "expected keys with lists of values, as in `vars.samples: [32, 128]`.")
    axes: dict[str, Axis] = {}
    places: dict[str, str] = {}
    for name, given in sweep.items():
        kind = next((prefix for prefix in (ZIP, RANDOM) if name.startswith(prefix)), "")
        key, place = name.removeprefix(kind), ("sweep", name)
        if given is None or key in pinned or name in (_POINTS, _SEED):
            continue
        if f"{name}." in (ZIP, RANDOM):
            raise BadValue(place, f"expected the keys to sweep, as in `{name}: {{vars.a: [1, 2], vars.b: [3, 4]}}`.")
        if places.setdefault(key, name) != name:
            raise BadValue(place, f"this key is also swept as sweep.{places[key]}. Remove one.")
        with _reporting_at(place, given):
            values = _drawn(sweep, key, given) if kind == RANDOM else _listed(given)
        axes.setdefault(kind or name, []).append(Column(key, place, values))
    if sweep.get(_POINTS) is not None and not any(name.startswith(RANDOM) for name in sweep.keys() - {_POINTS, _SEED}):
        raise BadValue(("sweep", "random"), 'there is nothing to draw. Add a key, as in `vars.rate: "uniform(0,1)"`.')
    _check_sizes(list(axes.values()))
    return list(axes.values())


@contextmanager
def _reporting_at(place: Key, given: Plain) -> Iterator[None]:
    try:
        yield
    except BadValue:
        raise
    except (ValueError, LaunchError) as error:
        # YAML has split an unquoted call at its comma.
        is_cut = isinstance(given, str) and re.fullmatch(r"\w+\([^()]*", given)
        problem = 'inside {...}, put a call in quotes, as in "range(1,5)".' if is_cut else str(error)
        raise BadValue(place, problem) from None


def _listed(given: Plain) -> list[Plain]:
    values = read_swept(given, "a value") if isinstance(given, str) and call_in(given) else given
    if not isinstance(values, list) or not values:
        raise ValueError("expected a list of one value or more, as in [32, 128], or a range, as in range(3).")
    return values


def _drawn(sweep: RawSpec, key: str, given: Plain) -> list[Plain]:
    """Each value depends only on the seed, the key and the point's number, so more points or keys change no other."""
    if sweep.get(_POINTS) is None:
        raise BadValue(("sweep", "random"), "say how many points to draw, as in `points: 20`.")
    points = structure(int, sweep[_POINTS], ("sweep", _POINTS))
    seed = structure(int, sweep.get(_SEED) or 0, ("sweep", _SEED))
    if not 1 <= points <= MAX_TASKS:
        raise BadValue(("sweep", _POINTS), f"use from 1 to {MAX_TASKS} points.")
    quantile = _quantile_function(given)
    digests = (hashlib.sha256(ascii((seed, key, index)).encode()).digest() for index in range(points))
    return [quantile(int.from_bytes(digest[:6]) / 2**48) for digest in digests]


def _quantile_function(given: Plain) -> Callable[[float], Plain]:
    """It turns a uniform number from 0 up to 1 into a draw."""
    name, arguments = (isinstance(given, str) and call_in(given)) or ("", [])
    if isinstance(given, list) or name in ("choice", "range"):
        choices = _listed(given)
        return lambda share: choices[int(share * len(choices))]
    if name not in ("uniform", "loguniform") or len(arguments) != 2:
        raise ValueError(f"expected {_RANDOM_FORMS}.")
    low, high = (as_number(float, argument) for argument in arguments)
    if low >= high or (name == "loguniform" and low <= 0):
        raise ValueError(f"write {name}(LOW,HIGH), with LOW below HIGH{' and above zero' * (name == 'loguniform')}.")

    def quantile(share: float) -> float:
        value = low ** (1 - share) * high**share if name == "loguniform" else low * (1 - share) + high * share
        return min(max(float(f"{value:.{_SIGNIFICANT_DIGITS}g}"), low), high)

    return quantile


def _check_sizes(axes: list[Axis]) -> None:
    for first, *others in axes:
        for column in others:
            if len(column.values) != len(first.values):
                lengths = f"this has {len(column.values)} values, and {first.key} has {len(first.values)}"
                raise BadValue(column.place, f"{lengths}. The lists in `zip` must be equally long.")
    if (total := math.prod(len(axis[0].values) for axis in axes)) > MAX_TASKS:
        points = f"{total} points are" if total < 10**18 else "its points are"
        raise BadValue(("sweep",), f"{points} more than the {MAX_TASKS} that a run may have. Split it up.")
