import click

from ...backends.local import LocalBackend
from ...control.requests import JobRequest
from ...control.submitting import submit
from ..follow import StopSignals, follow
from ..options import JobVerb, cost_option, detach_option, job_request, json_option
from ..render.text import notify


@click.command(cls=JobVerb)
@job_request
@click.option("--check/--no-check", default=None, help="Compile for the card first. By default for another machine.")
@click.option("--tag", "tags", metavar="TAG", multiple=True, help="A word to find the run by, with `launch ls`.")
@cost_option
@detach_option
@json_option
def run(
    request: JobRequest, check: bool | None, tags: tuple[str, ...], max_cost: float | None, detach: bool, as_json: bool
) -> int:
    """Run a spec or a command, and wait for it.

    \b
    Example: launch run configs/qad.yaml vars.samples=64 --gpu t4:2 --parallel tensor
    Example: launch run -m -- python train.py lr=1e-3,1e-2
    """
    LocalBackend.may_fork, words = True, click.get_current_context().obj or ()
    with StopSignals(detach=detach) as stops:
        handle = submit(
            request, notify, check=check, max_cost=max_cost, tags=tags, command_line=words, before_start=stops.listen
        )
        return follow(handle, stops, as_json=as_json)
