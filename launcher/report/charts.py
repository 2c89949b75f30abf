"""Charts and the graph of steps, as SVG. Every text that goes in is escaped here."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from itertools import count

from .results import Curve

_WIDTH, _HEIGHT = 560, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 20, 14, 44
# Okabe and Ito's, which stay apart for the colour-blind.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#999999")
_MOST_SERIES = 28
_NODE_WIDTH, _NODE_HEIGHT, _COLUMN, _ROW = 150, 44, 195, 60
_GAP = _COLUMN - _NODE_WIDTH
_NODE_LETTERS = 19


def _ticks(values: Sequence[float]) -> list[float]:
    """Round numbers that span the values."""
    low, high = min(values), max(values)
    if high - low <= 1e-9 * max(abs(low), abs(high), 1e-200):
        low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 6)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def chart(title: str, across: str, series: Mapping[str, Curve], *, joined: bool = True) -> str:
    shown = dict(list(series.items())[:_MOST_SERIES])
    xs, ys = (_ticks([point[axis] for curve in shown.values() for point in curve]) for axis in (0, 1))

    def x(value: float) -> float:
        return round(_LEFT + (value - xs[0]) / (xs[-1] - xs[0]) * (_WIDTH - _LEFT - _RIGHT), 1)

    def y(value: float) -> float:
        return round(_HEIGHT - _BOTTOM - (value - ys[0]) / (ys[-1] - ys[0]) * (_HEIGHT - _TOP - _BOTTOM), 1)

    parts, legend = [f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 6}">{escape(across)}</text>'], []
    parts += [f'<text x="{x(tick)}" y="{_HEIGHT - _BOTTOM + 18}">{tick:.6g}</text>' for tick in xs]
    for tick in ys:
        parts.append(f'<path class="grid" d="M{_LEFT} {y(tick)}H{_WIDTH - _RIGHT}"/>')
        parts.append(f'<text class="end" x="{_LEFT - 6}" y="{y(tick) + 4}">{tick:.6g}</text>')
    for index, (name, curve) in enumerate(shown.items()):
        colour, tip = _COLOURS[index % len(_COLOURS)], escape(name)
        if joined:
            points = " ".join(f"{x(step)},{y(value)}" for step, value in curve)
            parts.append(f'<polyline stroke="{colour}" points="{points}"><title>{tip}</title></polyline>')
        for step, value in curve if len(curve) < 40 or not joined else ():
            dot = f'cx="{x(step)}" cy="{y(value)}" r="{2.5 if joined else 5}" fill="{colour}"'
            parts.append(f"<circle {dot}><title>{tip}: {value:.4g} at {step:.6g}</title></circle>")
        legend.append(f'<li><b style="color:{colour}">&#9679;</b> {tip}</li>')
    legend += [f"<li>and {len(series) - len(shown)} more, which are not drawn</li>"] * (len(series) > len(shown))
    return (
        f'<figure><figcaption>{escape(title)}</figcaption><svg role="img" aria-label="{escape(title)}" '
        f'viewBox="0 0 {_WIDTH} {_HEIGHT}">{"".join(parts)}</svg><ul>{"".join(legend)}</ul></figure>'
    )


def _without_shortcuts(needs: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """An edge that others imply would pass behind their steps, and seem to be theirs."""
    before: dict[str, set[str]] = {}
    direct = {}
    for step, others in needs.items():
        implied = {earlier for other in others for earlier in before.get(other, ())}
        before[step], direct[step] = implied | {*others}, [other for other in others if other not in implied]
    return direct


def graph(needs: Mapping[str, Sequence[str]], states: Mapping[str, tuple[str, str]]) -> str:
    """`states` gives each step's state and a line to show under its name."""
    needs = _without_shortcuts(needs)
    columns: dict[str, int] = {}
    for step in needs:
        columns[step] = 1 + max((columns.get(other, -1) for other in needs[step]), default=-1)
    taken: set[tuple[int, int]] = set()
    places = {}
    for step, column in columns.items():
        # Its edges run along its own row, which stays free as far as they go.
        span = range(column, max([column + 1, *(columns[other] for other in needs if step in needs[other])]))
        row = next(row for row in count() if not any((each, row) in taken for each in span))
        taken |= {(each, row) for each in span}
        places[step] = 2 + column * _COLUMN, 2 + row * _ROW
    parts = []
    for step, (left, top) in places.items():
        for start, height in (places[other] for other in needs[step]):
            start, height, end = start + _NODE_WIDTH, height + _NODE_HEIGHT // 2, top + _NODE_HEIGHT // 2
            bend = f"H{left - _GAP}C{left} {height} {left - _GAP} {end} {left} {end}"
            parts.append(f'<path class="edge" d="M{start} {height}{bend}"/>')
    for step, (left, top) in places.items():
        (state, line), middle = states[step], left + _NODE_WIDTH / 2
        name = step if len(step) <= _NODE_LETTERS else f"{step[: _NODE_LETTERS - 1]}…"
        parts.append(
            f'<g class="node {escape(state)}"><title>{escape(step)}</title>'
            f'<rect x="{left}" y="{top}" width="{_NODE_WIDTH}" height="{_NODE_HEIGHT}" rx="6"/>'
            f'<text class="name" x="{middle}" y="{top + 18}">{escape(name)}</text>'
            f'<text x="{middle}" y="{top + 35}">{escape(line)}</text></g>'
        )
    width = max(left for left, _ in places.values()) + _NODE_WIDTH + 2
    height = max(top for _, top in places.values()) + _NODE_HEIGHT + 2
    return f'<svg role="img" aria-label="The graph" width="{width}" height="{height}">{"".join(parts)}</svg>'
