"""The geometry of the charts and of the graph of steps. figures.html draws them as SVG."""

import math
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from itertools import chain, count, groupby, repeat
from statistics import median
from typing import NamedTuple

from ..store.curves import Points, thinned

# Okabe and Ito's, which stay apart for the colour-blind.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c6d31")

# The series after those with a colour are drawn in grey, each through fewer points, to keep the page small.
_MOST_GREY_SERIES = 500
_GREY_POINTS = 20_000
_MOST_TICKS = 7
# An axis is logarithmic if its values are positive, and the largest is this many times the smallest.
_LOGARITHMIC_RATIO = 100


class Axis:
    """Maps values to pixels, from `start` at its first tick to `end` at its last."""

    def __init__(self, values: Sequence[float], start: int, end: int, *, may_be_logarithmic: bool = True) -> None:
        self.start, self.end = start, end
        low, high = min(values), max(values)
        # Evenly spaced values, such as the steps of a training run, stay so however far they reach.
        is_skewed = low > 1e-300 and high >= _LOGARITHMIC_RATIO * low and median(values) - low < (high - low) / 4
        self._is_logarithmic = may_be_logarithmic and is_skewed
        ticks = _powers_of_ten(low, high) if self._is_logarithmic else _round_numbers(low, high)
        self._bounds = ticks[0], ticks[-1]
        # Each value with its label.
        self.ticks = [(tick, f"{tick:.6g}") for tick in ticks]

    def label_places(self, names: Sequence[str]) -> None:
        """For values that are the numbers of these names."""
        self._is_logarithmic, self._bounds = False, (-0.5, len(names) - 0.5)
        self.ticks = [(float(index), name) for index, name in enumerate(names)][:: math.ceil(len(names) / _MOST_TICKS)]

    def __call__(self, value: float) -> float:
        low, high, at = (math.log10(each) if self._is_logarithmic else each for each in (*self._bounds, value))
        return round(self.start + (at - low) / (high - low) * (self.end - self.start), 1)


def _round_numbers(low: float, high: float) -> list[float]:
    if high - low <= 1e-9 * max(abs(low), abs(high), 1e-200):
        margin = abs(high) / 10 if abs(high) > 1e-200 else 1
        low, high = low - margin, high + margin
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    spacing = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 6)
    return [index * spacing for index in range(math.floor(low / spacing), math.ceil(high / spacing) + 1)]


def _powers_of_ten(low: float, high: float) -> list[float]:
    first, last = math.floor(math.log10(low) + 1e-9), math.ceil(math.log10(high) - 1e-9)
    return [10.0**power for power in (*range(first, last, math.ceil((last - first) / (_MOST_TICKS - 1))), last)]


class Style(Enum):
    LINES = auto()
    DOTS = auto()
    # A dot for each point, and a line through the mean at each x.
    DOTS_AND_MEANS = auto()


class Series(NamedTuple):
    name: str
    # None for grey.
    colour: str | None
    line: Points
    dots: Points


class Chart:
    width, height = 560, 300

    def __init__(
        self,
        title: str,
        x_label: str,
        series: Mapping[str, Points],
        style: Style = Style.LINES,
        x_names: Sequence[str] = (),
    ) -> None:
        """With `x_names`, each x is the number of a name."""
        self.title, self.x_label, self.dot_radius = title, x_label, 2.5 if style == Style.LINES else 4
        drawn = list(series.items())[: len(COLOURS) + _MOST_GREY_SERIES]
        self.left_out, most_grey = len(series) - len(drawn), _GREY_POINTS // len(drawn)
        self.series = [
            _series(name, colour, points if colour or style != Style.LINES else thinned(points, most_grey), style)
            for (name, points), colour in zip(drawn, chain(COLOURS, repeat(None)), strict=False)
        ]
        xs, ys = zip(*(point for each in self.series for point in (*each.line, *each.dots)), strict=True)
        # The margins leave room for the labels.
        self.x = Axis(xs, 64, self.width - 20, may_be_logarithmic=style != Style.LINES)
        self.y = Axis(ys, self.height - 44, 14)
        if x_names:
            self.x.label_places(x_names)


def _series(name: str, colour: str | None, points: Points, style: Style) -> Series:
    if style == Style.LINES:
        return Series(name, colour, points, points if len(points) < (40 if colour else 2) else [])
    groups = ((x, [y for _, y in group]) for x, group in groupby(sorted(points), key=lambda point: point[0]))
    means = [(x, math.fsum(y / len(ys) for y in ys)) for x, ys in groups]
    return Series(name, colour, means if style == Style.DOTS_AND_MEANS else [], points)


class Node(NamedTuple):
    column: int
    row: int
    # The steps to draw an edge from.
    needs: list[str]


def lay_out_graph(needs: Mapping[str, Sequence[str]]) -> dict[str, Node]:
    """Puts each step on a grid, to the right of all that it needs. `needs` lists the steps in such an order."""
    ancestors: dict[str, set[str]] = {}
    direct: dict[str, list[str]] = {}
    columns: dict[str, int] = {}
    for step, others in needs.items():
        # An edge that other edges imply would pass behind their steps, and seem to be theirs, so it is not drawn.
        implied = {earlier for other in others for earlier in ancestors.get(other, ())}
        ancestors[step], direct[step] = implied | {*others}, [other for other in others if other not in implied]
        columns[step] = 1 + max((columns.get(other, -1) for other in direct[step]), default=-1)
    taken: set[tuple[int, int]] = set()
    nodes = {}
    for step, column in columns.items():
        # A step's edges run along its own row, which stays free as far as they go.
        span = range(column, max([column + 1, *(columns[other] for other in direct if step in direct[other])]))
        row = next(row for row in count() if not any((each, row) in taken for each in span))
        taken |= {(each, row) for each in span}
        nodes[step] = Node(column, row, direct[step])
    return nodes
