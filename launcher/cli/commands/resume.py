import click

from ...control import submitting
from ..follow import StopSignals, follow
from ..options import cost_option, detach_option, json_option, run_argument
from ..render.text import notify


@click.command()
@run_argument
@cost_option
@detach_option
@json_option
def resume(run_id: str | None, max_cost: float | None, detach: bool, as_json: bool) -> int:
    """Run what a run left unfinished, with the settings it had.

    Example: launch resume
    """
    with StopSignals(detach=detach) as stops:
        stops.listen()
        return follow(submitting.resume(run_id, notify, max_cost=max_cost), stops, as_json=as_json)
