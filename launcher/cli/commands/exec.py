import os
import signal
from collections.abc import Sequence

import click

from ...base.errors import LaunchError
from ...child.environment import planned_environment
from ...control.command import plan_exec
from ...control.documents import plan_document
from ...control.requests import CommandRequest
from ..options import command_request, json_option
from ..render.plan import plan_lines
from ..render.text import notify, print_json

_NOT_EXECUTABLE = 126
_NOT_FOUND = 127


@click.command(context_settings={"allow_interspersed_args": False})
@command_request
@click.option("--dry-run", is_flag=True, help="Show each change and its reason, and run nothing.")
@click.option("-q", "--quiet", is_flag=True, help="Print only warnings.")
@json_option
@click.argument("command", nargs=-1, required=True)
def exec(request: CommandRequest, command: Sequence[str], dry_run: bool, quiet: bool, as_json: bool) -> int:
    """Run one command here, under the rules for the cards that are here, or for the named one.

    The command takes this process's place, so its terminal, signals and exit status are its own.

    Example: launch exec --gpu t4 -- python train.py
    """
    if as_json and not dry_run:
        raise LaunchError("--json needs --dry-run, since stdout belongs to the command.")
    plan = plan_exec(command, request)
    for warning in plan.warnings:
        notify(f"warning: {warning.why} (rule {warning.id})")
    if dry_run:
        print_json(plan_document(plan)) if as_json else click.echo(plan_lines(plan))
        return 0
    if not quiet:
        rules = f", with the rules {', '.join(rule.id for rule in plan.rules)}" if plan.rules else ""
        notify(f"launch: runs on {plan.target}{rules}")
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), planned_environment(plan, os.environ))
    except (OSError, ValueError) as error:
        notify(f"error: cannot start {command[0]!r}: {getattr(error, 'strerror', error)}.")
        return _NOT_FOUND if isinstance(error, FileNotFoundError | ValueError) else _NOT_EXECUTABLE
