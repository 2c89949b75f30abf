import os

import click

from ...base.errors import LaunchError
from ...base.typed import unstructure
from ...base.units import Duration
from ...control.command import command_options
from ...control.requests import CommandRequest
from ...control.trying_site import examine_site
from ...doctor.examine import examine
from ...doctor.finding import Finding, Verdict
from ...hardware.target import GpuRequest
from ..options import command_request, json_option
from ..render.text import notify, print_json, table

_DEFAULT_TIMEOUT = "10m"


@click.command()
@command_request
@click.option("--on", metavar="WHERE", help="Submit one tiny job to slurm, modal or a site, and report what it finds.")
@click.option("--timeout", metavar="TIME", help=f"With --on, when to cancel that job. {_DEFAULT_TIMEOUT} by default.")
@json_option
def doctor(request: CommandRequest, on: str | None, timeout: str | None, as_json: bool) -> int:
    """Look for what would stop a job here, or on a site. Exits with 1 if something would.

    Example: launch doctor --python .venv/bin/python
    """
    findings = _examine_here(request, timeout) if on in (None, "local") else _examine_site(request, str(on), timeout)
    is_ok = all(finding.verdict != Verdict.PROBLEM for finding in findings)
    rows = ((finding.check, finding.verdict, finding.detail) for finding in findings)
    if as_json:
        print_json({"ok": is_ok, "checks": unstructure(findings)})
    else:
        click.echo(table(("check", "verdict", "detail"), rows))
    return 0 if is_ok else 1


def _examine_here(request: CommandRequest, timeout: str | None) -> list[Finding]:
    if timeout is not None:
        raise LaunchError("--timeout limits the job that --on submits. Name a site with --on, or leave it out.")
    with command_options(request) as options:
        return list(examine(options, request.gpu, os.environ))


def _examine_site(request: CommandRequest, name: str, timeout: str | None) -> list[Finding]:
    if request.python or request.spec or request.overrides or request.disable:
        raise LaunchError("--python, --spec, --set and --disable describe a command here. Leave them out with --on.")
    try:
        limit = Duration.parse(timeout or _DEFAULT_TIMEOUT)
    except ValueError as error:
        raise LaunchError(f"--timeout: {error}") from None
    return examine_site(name, request.gpu or GpuRequest(), limit, notify)
