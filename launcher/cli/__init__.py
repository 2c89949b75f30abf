"""The `launch` command. Each verb is a module here, imported only when it is used."""

import importlib
import json
import os
import sys
from collections.abc import Sequence
from itertools import takewhile

import click

from ..errors import LaunchError, suggest

_VERBS = (
    "run",
    "exec",
    "plan",
    "check",
    "status",
    "logs",
    "cancel",
    "resume",
    "fetch",
    "devices",
    "rules",
    "lanes",
    "doctor",
)
_INTERRUPTED = 130


class _Verbs(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_VERBS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _VERBS:
            raise click.UsageError(f"there is no command {cmd_name!r}. {suggest(cmd_name, _VERBS)}", ctx)
        return getattr(importlib.import_module(f"{__name__}.{cmd_name}"), cmd_name)


@click.group(cls=_Verbs, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="launch")
def launch() -> None:
    """Run one job spec on any GPU.

    \b
    Example: launch run configs/qad.yaml --gpu t4
    Exit status: 0 done, 1 a task failed, 2 bad spec or usage, 3 refused for this target.
    """


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        status = launch.main(arguments, prog_name="launch", standalone_mode=False) or 0
        sys.stdout.flush()
    except click.Abort:
        status = _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    except (click.ClickException, LaunchError, OSError) as error:
        if isinstance(error, click.ClickException):
            message, status = error.format_message(), error.exit_code
            error.show()
        else:
            message, status = str(error), getattr(error, "exit_status", 1)
            click.echo(f"error: {message}", err=True)
        if "--json" in takewhile("--".__ne__, arguments):
            click.echo(json.dumps({"error": message}))
    sys.exit(status)
