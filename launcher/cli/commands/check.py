import click

from ...base.errors import Refusal
from ...control import checking
from ...control.requests import JobRequest
from ..options import JobVerb, job_request, json_option
from ..render.check import check_document, check_text
from ..render.text import notify, print_json


@click.command(cls=JobVerb)
@job_request
@json_option
def check(request: JobRequest, as_json: bool) -> int:
    """Compile the job for a card that need not be here: will it run, will it fit, and what will it cost.

    Example: launch check configs/qad.yaml --gpu t4,l4,h100
    """
    tried, best = checking.check(request, notify)
    if as_json:
        print_json(check_document(tried, best, is_auto=request.is_auto))
    else:
        click.echo(check_text(tried, best, is_auto=request.is_auto))
    return 0 if best else Refusal.exit_status
