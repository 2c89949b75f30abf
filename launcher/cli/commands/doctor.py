import os
from typing import Any

import click

from ...base.typed import unstructure
from ...doctor.examine import examine
from ...doctor.finding import Verdict
from ..options import command_options, json_option, read_options
from ..render.text import print_json, table


@click.command()
@command_options
@json_option
def doctor(as_json: bool, **choices: Any) -> int:
    """Look for what would stop a job here. Exits with 1 if something would.

    Example: launch doctor --python .venv/bin/python
    """
    with read_options(**choices) as (options, gpu):
        findings = list(examine(options, gpu, os.environ))
    is_ok = all(finding.verdict != Verdict.PROBLEM for finding in findings)
    if as_json:
        print_json({"ok": is_ok, "checks": unstructure(findings)})
    else:
        click.echo(
            table(("check", "verdict", "detail"), ((each.check, each.verdict, each.detail) for each in findings))
        )
    return 0 if is_ok else 1
