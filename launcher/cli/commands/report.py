import csv
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

from ...base.errors import LaunchError
from ...control.handle import RunView
from ...report.page import page
from ...report.results import Results, differences, metric_tables, rows, task_table
from ...store.home import Home
from ...store.runs import Run
from ..options import complete_runs, json_option, run_argument
from ..render.text import print_json, printable, say, table


@click.command()
@run_argument
@click.argument("other", metavar="[OTHER]", required=False, shell_complete=complete_runs)
@click.option("-o", "--html", type=click.Path(dir_okay=False, path_type=Path), help="By default in the run's folder.")
@click.option("--csv", "csv_file", metavar="FILE", is_flag=False, flag_value="-", help="Also as CSV; alone, on stdout.")
@json_option
def report(run_id: str | None, other: str | None, html: Path | None, csv_file: str | None, as_json: bool) -> None:
    """Write a run's report as one HTML page, and print its table. Two runs are compared.

    Example: launch report -o report.html --csv results.csv
    """
    if as_json and csv_file == "-":
        raise LaunchError("--json and --csv would both write to stdout. Give --csv a file.")
    views = [RunView(Run.find(Home.find(), name)) for name in [run_id, *filter(None, [other])]]
    runs = [Results(view.run, view.statuses) for view in views]
    for view in views:
        if any((output := view.run.output(status)) and not output.is_dir() for status in view.statuses.values()):
            say(f"note: some curves are missing, as their outputs are not here. See `launch fetch {view.run.id}`.")
    html = html or views[0].run.folder / (f"against-{other}.html" if other else "report.html")
    html.write_text(page(runs), encoding="utf-8", errors="replace")
    header: Sequence[str]
    if other:
        header, cells = ("task", "key", str(run_id), other), [[*each] for each in differences(*runs)]
    else:
        found = rows(runs[0])
        header, cells = [*found[0]], [[*each.values()] for each in found]
    if csv_file:
        _write_csv(csv_file, [header, *cells])
    if as_json:
        listed = [
            dict(zip(("task", "key", "first", "second") if other else header, each, strict=True)) for each in cells
        ]
        print_json({"run": views[0].run.id, "html": str(html), "differences" if other else "tasks": listed})
    elif csv_file != "-":
        tables = [([*header], cells)] if other else [task_table(runs[0]), *metric_tables(runs[0])]
        shown = [table(*each) or "The two runs do not differ." for each in tables]
        click.echo("\n\n".join([*shown, printable(f"Report: {html}")]))


def _write_csv(name: str, lines: Sequence[Sequence[Any]]) -> None:
    def inert(value: Any) -> Any:
        """A spreadsheet would run text that starts like a formula."""
        text = printable(value) if isinstance(value, str) else None
        return value if text is None else "'" * text.startswith(("=", "+", "-", "@", "\t")) + text

    with nullcontext(sys.stdout) if name == "-" else Path(name).open("w", newline="", errors="replace") as file:
        csv.writer(file).writerows(map(inert, line) for line in lines)
