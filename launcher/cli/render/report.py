"""What `launch report` prints."""

from pathlib import Path

from ...report.comparison import Comparison, Mean
from ...report.differences import brief_differences
from ...report.flat import flat_table
from ...report.results import Table, phase_tables, run_table, task_table
from .text import notify, printable, table


def report_document(comparison: Comparison, differences: Table | None, html: Path) -> dict[str, object]:
    ids, (header, rows) = [results.run.id for results in comparison.runs], flat_table(comparison, notify)
    document = {
        "run": ids[0],
        "runs": ids,
        "html": str(html),
        "tasks": [dict(zip(header, row, strict=True)) for row in rows],
        "means": list(map(_mean_document, comparison.means)),
    }
    if differences is None:
        return {**document}
    keys = ("task", "key", "first", "second")
    return {**document, "differences": [dict(zip(keys, row, strict=True)) for row in differences.rows]}


def _mean_document(mean: Mean) -> dict[str, object]:
    metrics = {name: {"mean": each.mean, "std": each.std, "count": each.size} for name, each in mean.metrics.items()}
    return mean._asdict() | {"metrics": metrics}


def report_text(comparison: Comparison, differences: Table | None, html: Path) -> str:
    first, *others = comparison.runs
    if differences:
        shown = [table(*brief_differences(differences)) or "The two runs do not differ."]
    else:
        overview = [run_table(comparison.runs)] if others else [task_table(first), *phase_tables(first.tasks)]
        shown = [table(*each) for each in (*overview, *comparison.metric_tables(), *comparison.mean_tables())]
    return "\n\n".join([*shown, printable(f"Report: {html}")])
