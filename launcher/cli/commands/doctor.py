import os

import click

from ...base.typed import unstructure
from ...control.command import command_options
from ...control.requests import CommandRequest
from ...doctor.examine import examine
from ...doctor.finding import Verdict
from ..options import command_request, json_option
from ..render.text import print_json, table


@click.command()
@command_request
@json_option
def doctor(request: CommandRequest, as_json: bool) -> int:
    """Look for what would stop a job here. Exits with 1 if something would.

    Example: launch doctor --python .venv/bin/python
    """
    with command_options(request) as options:
        findings = list(examine(options, request.gpu, os.environ))
    is_ok = all(finding.verdict != Verdict.PROBLEM for finding in findings)
    rows = ((finding.check, finding.verdict, finding.detail) for finding in findings)
    if as_json:
        print_json({"ok": is_ok, "checks": unstructure(findings)})
    else:
        click.echo(table(("check", "verdict", "detail"), rows))
    return 0 if is_ok else 1
