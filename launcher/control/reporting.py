"""Writing the report of some runs."""

from collections.abc import Sequence
from pathlib import Path

from ..base.errors import LaunchError
from ..report.comparison import Arrangement, Comparison
from ..report.page import render_page
from ..report.results import Results
from ..store.history import find_run
from ..store.home import Home
from ..store.runs import Run
from .handle import RunHandle
from .history import RunFilter, list_runs
from .requests import Notify


def choose_runs(names: Sequence[str], wanted: RunFilter, notify: Notify) -> list[Run]:
    """The named runs and then those that pass the filter, oldest first. With neither, the latest run."""
    home = Home.find()
    if not (names or wanted):
        return [find_run(home, None)]
    named = [find_run(home, name) for name in names]
    passing = [Run(home, listing.run) for listing in list_runs(wanted, notify)] if wanted else []
    if wanted and not passing:
        raise LaunchError(f"no run in {home.path} passes the filter. `launch ls` lists them all.")
    return [*named, *(run for run in reversed(passing) if run not in named)]


def write_report(
    runs: Sequence[Run], arrangement: Arrangement, html: Path | None, notify: Notify
) -> tuple[Path, Comparison]:
    """Returns the page, which by default is in the first run's folder, and what it shows."""
    handles = [RunHandle(run, notify) for run in runs]
    for handle in handles:
        handle.check_outputs()
        if not all(output.is_dir() for output in handle.outputs().values()):
            notify(f"note: some curves are missing, as their outputs are not here. See `launch fetch {handle.run.id}`.")
    comparison = Comparison([Results(handle.run, handle.tasks(), handle.display) for handle in handles], arrangement)
    others = f"-and-{len(runs) - 2}-more" * (len(runs) > 2)
    html = html or runs[0].folder / (f"against-{runs[-1].id}{others}.html" if runs[1:] else "report.html")
    page, notes = render_page(comparison)
    for note in dict.fromkeys(notes):
        notify(f"note: {note}")
    html.write_text(page, encoding="utf-8", errors="replace")
    return html, comparison
