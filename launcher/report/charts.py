"""The geometry of the charts and of the graph of steps. figures.html draws them as SVG."""

import math
from collections.abc import Mapping, Sequence
from itertools import count
from typing import NamedTuple

from .curves import Points

_MOST_SERIES = 28


class Axis:
    """Maps values to pixels, from `start` at its first tick to `end` at its last."""

    def __init__(self, values: Sequence[float], start: int, end: int) -> None:
        low, high = min(values), max(values)
        if high - low <= 1e-9 * max(abs(low), abs(high), 1e-200):
            margin = abs(high) / 10 if abs(high) > 1e-200 else 1
            low, high = low - margin, high + margin
        unit = 10.0 ** math.floor(math.log10((high - low) / 5))
        spacing = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 6)
        # Round numbers that span the values.
        self.ticks = [index * spacing for index in range(math.floor(low / spacing), math.ceil(high / spacing) + 1)]
        self.start, self.end = start, end

    def __call__(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)


class Chart:
    width, height = 560, 300

    def __init__(self, title: str, x_label: str, series: Mapping[str, Points], *, has_lines: bool = True) -> None:
        self.title, self.x_label, self.has_lines = title, x_label, has_lines
        self.series = list(series.items())[:_MOST_SERIES]
        self.left_out = len(series) - len(self.series)
        xs, ys = zip(*(point for _, points in self.series for point in points), strict=True)
        # The margins leave room for the labels.
        self.x, self.y = Axis(xs, 64, self.width - 20), Axis(ys, self.height - 44, 14)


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
