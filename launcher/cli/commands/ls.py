import click

from ...base.text import shorten
from ...control.history import RunFilter, list_runs
from ...store.home import Home
from ..options import json_option, run_filter
from ..render.text import local_time, notify, print_json, table

_HEADER = ("run", "name", "state", "started", "backend", "tasks", "commit", "tags", "overrides")
_SHORT_COMMIT = 8
_LONGEST_OVERRIDES = 80


@click.command()
@run_filter
@json_option
def ls(request: RunFilter, as_json: bool) -> None:
    """List this project's runs, newest first.

    Example: launch ls --name tune --since 7d --state succeeded
    """
    runs = list(list_runs(request, notify))
    if as_json:
        print_json({"runs": [run._asdict() for run in runs]})
    elif runs:
        rows = (
            (
                *(run.run, run.name, run.state, local_time(run.created), run.backend, run.tasks),
                (run.commit or "")[:_SHORT_COMMIT],
                " ".join(run.tags),
                shorten(" ".join(run.overrides), _LONGEST_OVERRIDES),
            )
            for run in runs
        )
        click.echo(table(_HEADER, rows))
    else:
        notify(f"There are no {'such ' * bool(request)}runs in {Home.find().path}.")
