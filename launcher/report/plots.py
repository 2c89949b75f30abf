"""Which charts a report has: the tasks' curves together, a lane's own scatters, and each metric against each key."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

from ..base.text import shorten
from ..lane import Curve, Scatter
from ..spec.schema import describe_point
from ..store.curves import MOST_CURVES, Points, read_curves
from ..store.metrics import is_number
from .charts import COLOURS, Chart, Style
from .comparison import Comparison, Entry

_MOST_SWEEP_CHARTS = 24
_LONGEST_TICK = 14


def curve_charts(comparison: Comparison) -> tuple[list[Chart], list[str]]:
    """The charts, and notes on what they leave out. Tasks share a chart if their lanes describe it alike."""
    files_by_omission: dict[str, dict[object, None]] = defaultdict(dict)
    curves: dict[Curve, dict[str, Points]] = defaultdict(dict)
    scatters: dict[Scatter, dict[str, Points]] = defaultdict(dict)
    for entry in comparison.distinct:
        label, display = comparison.label(entry), entry.results.display(entry.task)
        logged = read_curves(entry.results.run, entry.task.id, entry.status)
        if logged.omission:
            files_by_omission[logged.omission][logged.path] = None
        for name, points in logged.by_name.items():
            if (curve := display.curves.get(name, Curve(name))) in curves or len(curves) < MOST_CURVES:
                curves[curve][label] = points
            else:
                files_by_omission[f"only the first {MOST_CURVES} are drawn"][logged.path] = None
        for scatter in display.scatters:
            x, y = entry.numbers.get(scatter.x_metric), entry.numbers.get(scatter.y_metric)
            if x is not None and y is not None:
                scatters[scatter][label] = [(x, y)]
    charts = [Chart(scatter.title, scatter.x_label, series, Style.DOTS) for scatter, series in scatters.items()]
    notes = [
        f"curves are left out of {next(iter(files))}{f' and {len(files) - 1} more' * (len(files) > 1)}: {omission}."
        for omission, files in files_by_omission.items()
    ]
    return charts + [Chart(curve.title, curve.x_label, series) for curve, series in curves.items()], notes


def sweep_charts(comparison: Comparison) -> tuple[list[Chart], list[str]]:
    """Each step's metrics against each key that varies among its tasks. The metric that is sorted by comes first."""
    wanted = sorted(_plottable(comparison), key=lambda each: each[0] != comparison.sort)
    charts = [_sweep_chart(comparison, *each) for each in islice(wanted, _MOST_SWEEP_CHARTS)]
    note = (
        f"only {len(charts)} of {len(wanted)} charts of a metric against a key are drawn. --sort puts a metric first."
    )
    return charts, [note] * (len(wanted) > len(charts))


def _plottable(comparison: Comparison) -> Iterator[tuple[str, str, list[Entry]]]:
    entries: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for entry in (entry for entry in comparison.distinct if entry.task.shard is None):
        for metric in entry.numbers:
            entries[entry.task.step, metric].append(entry)
    for (_, metric), measured in entries.items():
        keys = dict.fromkeys(key for entry in measured for key in entry.point)
        varied = [key for key in keys if len({repr(entry.point[key]) for entry in measured if key in entry.point}) > 1]
        # Seeds show as the scatter in the other charts.
        for key in [key for key in varied if key not in comparison.seed_keys] or varied:
            yield metric, key, [entry for entry in measured if key in entry.point]


def _sweep_chart(comparison: Comparison, metric: str, key: str, entries: Sequence[Entry]) -> Chart:
    """A dot for each task, and if the other keys take few values, a line through the means for each of those."""
    values = [entry.point[key] for entry in entries]
    names = [] if all(map(is_number, values)) else sorted(set(map(str, values)))
    place_of = {name: float(index) for index, name in enumerate(names)}
    series: dict[str, Points] = defaultdict(list)
    for entry, value in zip(entries, values, strict=True):
        others = {name: each for name, each in comparison.without_seeds(entry).items() if name != key}
        x = value if is_number(value) and not names else place_of[str(value)]
        series[describe_point(others)].append((x, entry.numbers[metric]))
    has_lines = len(series) <= len(COLOURS) and any(len({x for x, _ in each}) > 1 for each in series.values())
    if not has_lines:
        series = {"": [point for points in series.values() for point in points]}
    shown = key.removeprefix("vars.")
    return Chart(
        f"{entries[0].task.step}: {metric} against {shown}",
        shown,
        dict(sorted(series.items())),
        Style.DOTS_AND_MEANS if has_lines else Style.DOTS,
        x_names=[shorten(name, _LONGEST_TICK) for name in names],
    )
