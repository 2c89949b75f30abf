import click

from ...control import submitting
from ...control.reasons import reasons_to_run
from ...control.requests import JobRequest
from ..options import JobVerb, job_request, json_option
from ..render.job import job_document, job_text
from ..render.text import notify, print_json


@click.command(cls=JobVerb)
@job_request
@json_option
def plan(request: JobRequest, as_json: bool) -> None:
    """Show what `run` would do, and why. The card need not be here.

    Example: launch plan configs/qad.yaml --gpu t4
    """
    job = submitting.plan(request, notify)
    requests = job.backend.requests([planned.task for planned in job.tasks if planned.hit is None])
    reasons = reasons_to_run(job)
    print_json(job_document(job, requests, reasons)) if as_json else click.echo(job_text(job, requests, reasons))
