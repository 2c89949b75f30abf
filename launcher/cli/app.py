"""The `launch` command. Each verb is a module of `commands`, imported only when it is used."""

import atexit
import errno
import importlib
import io
import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from gc import set_threshold
from itertools import takewhile

import click

from ..base.errors import LaunchError, suggest
from ..base.secrets import hide
from .render.text import printable

_VERBS = (
    *("init", "check", "plan", "run", "exec", "shell"),
    *("ls", "status", "logs", "cancel", "resume", "fetch", "report", "gc"),
    *("devices", "rules", "lanes", "doctor", "completion"),
)
_INTERRUPTED = 130


class _Verbs(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_VERBS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _VERBS:
            raise click.UsageError(f"there is no command {cmd_name!r}. {suggest(cmd_name, _VERBS)}", ctx)
        verb: click.Command = getattr(importlib.import_module(f"{__package__}.commands.{cmd_name}"), cmd_name)
        return verb


@click.group(cls=_Verbs, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="launch")
def launch() -> None:
    """Run one job spec on any GPU.

    \b
    Example: launch run configs/qad.yaml --gpu t4
    Exit status: 0 done, 1 a task failed, 2 bad spec or usage, 3 refused for this target.
    """


def main(arguments: Sequence[str] | None = None) -> None:
    # Imports and planning make many objects and hardly any garbage, so collecting less often starts sooner.
    set_threshold(100_000)
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A child's metrics may hold characters that this terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = launch.main(arguments, prog_name="launch", standalone_mode=False, obj=["launch", *arguments]) or 0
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
            message, status = hide(str(error)), getattr(error, "exit_status", 1)
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                message += ". Free some space, as with `launch gc`, and go on. What has finished is kept."
            click.echo("\n".join(map(printable, f"error: {message}".split("\n"))), err=True)
        if "--json" in takewhile("--".__ne__, arguments):
            click.echo(json.dumps({"error": hide(message)}))
    sys.exit(status)


def program() -> None:
    """`main`, as a whole process. It ends without freeing its modules one by one, which takes 15 ms."""
    statuses: list[int] = []

    def end() -> None:
        for status in statuses:
            with suppress(OSError, ValueError):
                sys.stdout.flush()
                sys.stderr.flush()
            os._exit(status)

    # Python waits for threads first, and then calls the last handler first. So those of libraries all run before this.
    atexit.register(end)
    try:
        main()
    except SystemExit as stop:
        if isinstance(stop.code, int):
            statuses.append(stop.code)
        raise
