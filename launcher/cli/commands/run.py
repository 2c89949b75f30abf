import click

from ...control.requests import JobRequest
from ...control.submitting import submit
from ..follow import StopSignals, follow
from ..options import cost_option, detach_option, job_request, json_option
from ..render.text import notify


@click.command()
@job_request
@click.option("--check/--no-check", default=None, help="Compile for the card first. By default on Slurm and Modal.")
@cost_option
@detach_option
@json_option
def run(request: JobRequest, check: bool | None, max_cost: float | None, detach: bool, as_json: bool) -> int:
    """Run a spec, and wait for it.

    Example: launch run configs/qad.yaml vars.samples=64 --gpu t4:2 --parallel tensor
    """
    with StopSignals(detach=detach) as stops:
        handle = submit(request, notify, check=check, max_cost=max_cost, before_start=stops.listen)
        return follow(handle, stops, as_json=as_json)
