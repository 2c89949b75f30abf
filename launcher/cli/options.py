"""Arguments that several verbs share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ..errors import LaunchError
from ..hardware.target import GpuRequest
from ..spec.schema import Parallel

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document on stdout.")
detach_option = click.option("--detach", is_flag=True, help="Return at once. The run outlives this terminal.")
run_argument = click.argument("run_id", metavar="[RUN]", required=False)


def _parse_gpu(context: click.Context, parameter: click.Parameter, text: str | None) -> GpuRequest | None:
    try:
        return None if text is None else GpuRequest.parse(text)
    except ValueError as error:
        raise LaunchError(f"--gpu: {error}") from None


def job_arguments(command: Callable[..., Any]) -> Callable[..., Any]:
    decorators = [
        click.argument("spec", type=click.Path(path_type=Path)),
        click.argument("overrides", metavar="[KEY=VALUE]...", nargs=-1),
        click.option(
            "--gpu", metavar="CARD[:N]", callback=_parse_gpu, help="The card, such as t4, h100:2, any or none."
        ),
        click.option(
            "--parallel", type=click.Choice(Parallel, case_sensitive=False), help="The mesh over several cards."
        ),
        click.option("--on", "backend", metavar="BACKEND", default="local", show_default=True, help="Where to run."),
    ]
    for decorator in reversed(decorators):
        command = decorator(command)
    return command
