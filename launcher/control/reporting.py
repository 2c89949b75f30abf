"""Writing the report of a run, or of two runs that are compared."""

from collections.abc import Sequence
from pathlib import Path

from ..report.page import render_page
from ..report.results import Results
from .handle import RunHandle
from .requests import Notify


def write_report(run_ids: Sequence[str | None], html: Path | None, notify: Notify) -> tuple[Path, list[Results]]:
    """Returns the page, which by default is in the first run's folder, and each run's results."""
    handles = [RunHandle.open(run_id, notify) for run_id in run_ids]
    for handle in handles:
        handle.check_outputs()
        if not all(output.is_dir() for output in handle.outputs().values()):
            notify(f"note: some curves are missing, as their outputs are not here. See `launch fetch {handle.run.id}`.")
    runs = [Results(handle.run, handle.tasks(), handle.display) for handle in handles]
    html = html or runs[0].run.folder / (f"against-{runs[1].run.id}.html" if runs[1:] else "report.html")
    page, notes = render_page(runs)
    for note in dict.fromkeys(notes):
        notify(f"note: {note}")
    html.write_text(page, encoding="utf-8", errors="replace")
    return html, runs
