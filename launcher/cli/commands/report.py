from pathlib import Path

import click

from ...base.errors import LaunchError
from ...control.history import RunFilter
from ...control.reporting import choose_runs, write_report
from ...report.comparison import Arrangement
from ...report.differences import difference_table
from ...report.flat import flat_table
from ..options import complete_runs, json_option, run_filter
from ..render.report import report_document, report_text
from ..render.summary import print_warnings
from ..render.text import notify, print_json, write_csv


@click.command()
@click.argument("names", metavar="[RUN]...", nargs=-1, shell_complete=complete_runs)
@run_filter
@click.option("--sort", metavar="METRIC", help="List the tasks by this metric, lowest first.")
@click.option("--descending", is_flag=True, help="With --sort, highest first.")
@click.option("--over", metavar="KEY", multiple=True, help="Average over this key. By default over any called seed.")
@click.option("-o", "--html", type=click.Path(dir_okay=False, path_type=Path), help="By default in the run's folder.")
@click.option("--csv", "csv_file", metavar="FILE", is_flag=False, flag_value="-", help="Also as CSV; alone, on stdout.")
@json_option
def report(
    names: tuple[str, ...],
    request: RunFilter,
    sort: str | None,
    descending: bool,
    over: tuple[str, ...],
    html: Path | None,
    csv_file: str | None,
    as_json: bool,
) -> None:
    """Write a report on some runs as one HTML page, and print its tables. The latest run by default.

    Example: launch report --name tune --since 7d --sort loss -o report.html
    """
    if as_json and csv_file == "-":
        raise LaunchError("--json and --csv would both write to stdout. Give --csv a file.")
    if descending and not sort:
        raise LaunchError("--descending needs a metric to sort by. Add --sort METRIC.")
    arrangement = Arrangement(sort=sort, descending=descending, over=over)
    html, comparison = write_report(choose_runs(names, request, notify), arrangement, html, notify)
    runs = comparison.runs
    if len(runs) == 1:
        print_warnings(runs[0].tasks)
    # Naming two runs, and no more than that, asks how they differ.
    differences = difference_table(*runs) if len(names) == len(runs) == 2 and not (sort or over) else None
    if csv_file:
        header, rows = differences or flat_table(comparison, notify)
        write_csv(csv_file, [header, *rows])
    if as_json:
        print_json(report_document(comparison, differences, html))
    elif csv_file != "-":
        click.echo(report_text(comparison, differences, html))
