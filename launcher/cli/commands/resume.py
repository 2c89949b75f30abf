import click

from ...backends.local import LocalBackend
from ...control import resuming
from ...store.history import find_run
from ...store.home import Home
from ..follow import StopSignals, follow
from ..options import cost_option, detach_option, json_option, run_argument
from ..render.text import notify


@click.command()
@run_argument
@click.argument("overrides", metavar="[KEY=VALUE]...", nargs=-1)
@click.option("--code", "takes_code", is_flag=True, help="Go on from the checkpoints with today's code.")
@cost_option
@detach_option
@json_option
def resume(
    run_id: str | None,
    overrides: tuple[str, ...],
    takes_code: bool,
    max_cost: float | None,
    detach: bool,
    as_json: bool,
) -> int:
    """Run what a run left unfinished, from its checkpoints. Overrides may change its resources and retries.

    Example: launch resume --code resources.time=8h
    """
    if run_id and "=" in run_id:
        overrides, run_id = (run_id, *overrides), None
    LocalBackend.may_fork, words = True, click.get_current_context().obj or ()
    request = resuming.ResumeRequest(overrides=overrides, takes_code=takes_code, max_cost=max_cost, command_line=words)
    with StopSignals(detach=detach) as stops:
        stops.listen()
        return follow(resuming.resume(find_run(Home.find(), run_id), request, notify), stops, as_json=as_json)
