from pathlib import Path

import click

from ...base.errors import LaunchError
from ...control.reporting import write_report
from ...report.results import (
    Table,
    brief_differences,
    difference_table,
    flat_table,
    metric_tables,
    phase_tables,
    task_table,
)
from ..options import complete_runs, json_option, run_argument
from ..render.summary import print_warnings
from ..render.text import notify, print_json, printable, table, write_csv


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
    html, runs = write_report([run_id, other] if other else [run_id], html, notify)
    if not other:
        print_warnings(runs[0].tasks)
    header, rows = difference_table(*runs) if other else flat_table(runs[0], notify)
    if csv_file:
        write_csv(csv_file, [header, *rows])
    if as_json:
        listed = [dict(zip(("task", "key", "first", "second") if other else header, row, strict=True)) for row in rows]
        print_json({"run": runs[0].run.id, "html": str(html), "differences" if other else "tasks": listed})
    elif csv_file != "-":
        one = [task_table(runs[0]), *phase_tables(runs[0].tasks), *metric_tables(runs[0].tasks)]
        tables = [brief_differences(Table(header, rows))] if other else one
        shown = [table(*each) or "The two runs do not differ." for each in tables]
        click.echo("\n\n".join([*shown, printable(f"Report: {html}")]))
