"""Arguments that several verbs share."""

import re
from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from pathlib import Path

import click

from ..base.errors import LaunchError
from ..control.requests import CommandRequest, JobRequest
from ..control.secrets import declare_secrets
from ..hardware.catalog import card_names
from ..hardware.target import ANY_CARD, AUTO_CARD, NO_CARD, GpuRequest
from ..spec.schema import Parallel
from ..store.home import Home
from ..store.runs import run_ids

# A verb's function, which returns its exit status or None for 0.
type Verb = Callable[..., int | None]


def complete_runs(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    return [run_id for run_id in run_ids(Home.find()) if run_id.startswith(typed)]


def _complete_cards(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    return [name for name in (*card_names(), ANY_CARD, AUTO_CARD, NO_CARD) if name.startswith(typed.lower())]


def run_and_task(run_id: str | None, task: str | None) -> tuple[str | None, str | None]:
    """Of `[RUN] [TASK]`, one argument alone is a step or task, unless it looks like a run's id."""
    return (None, run_id) if task is None and not re.match(r"\d{8}-", run_id or "") else (run_id, task)


def _parse_gpu(context: click.Context, parameter: click.Parameter, text: str | None) -> GpuRequest | None:
    try:
        return None if text is None else GpuRequest.parse(text)
    except ValueError as error:
        raise LaunchError(f"--gpu: {error}") from None


def _parse_gpus(context: click.Context, parameter: click.Parameter, text: str | None) -> list[GpuRequest | None]:
    return [] if text is None else [_parse_gpu(context, parameter, part) for part in text.split(",")]


def _parse_cost(context: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
    if text is not None and not (re.fullmatch(r"\d*\.?\d+(e-?\d+)?", text) and float(text)):
        raise LaunchError(f"--max-cost: {text!r} is not a number above zero. Write it as 12.50, with no currency.")
    return None if text is None else float(text)


def _as_request(kind: type, *parameters: Callable[[Verb], Verb]) -> Callable[[Verb], Verb]:
    """Adds a parameter for each field of the dataclass `kind`, and passes them to the verb as one `request`."""

    def decorate(verb: Verb) -> Verb:
        @wraps(verb)
        def with_request(**values: object) -> int | None:
            request = kind(**{field.name: values.pop(field.name) for field in fields(kind)})
            declare_secrets(request.spec, request.overrides)
            return verb(request=request, **values)

        decorated: Verb = with_request
        for parameter in reversed(parameters):
            decorated = parameter(decorated)
        return decorated

    return decorate


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document on stdout.")
detach_option = click.option("--detach", is_flag=True, help="Return at once. The run outlives this terminal.")
run_argument = click.argument("run_id", metavar="[RUN]", required=False, shell_complete=complete_runs)
task_argument = click.argument("task", metavar="[TASK]", required=False)
cost_option = click.option(
    "--max-cost", metavar="AMOUNT", callback=_parse_cost, help="Stop at this cost, by the site's prices."
)
_CARD_HELP = "The card, such as t4, h100:2, any or none."
job_request = _as_request(
    JobRequest,
    click.argument("spec", type=click.Path(path_type=Path)),
    click.argument("overrides", metavar="[KEY=VALUE]...", nargs=-1),
    click.option(
        "--gpu",
        "gpus",
        metavar="CARD[:N]",
        callback=_parse_gpus,
        shell_complete=_complete_cards,
        help=f"{_CARD_HELP} Of a list, or with auto, the cheapest that fits.",
    ),
    click.option("--parallel", type=click.Choice(Parallel, case_sensitive=False), help="The mesh over several cards."),
    click.option("--on", metavar="WHERE", default="local", show_default=True, help="local, slurm, modal or a site."),
)
command_request = _as_request(
    CommandRequest,
    click.option("--gpu", metavar="CARD[:N]", callback=_parse_gpu, shell_complete=_complete_cards, help=_CARD_HELP),
    click.option("--python", metavar="PATH", help="The interpreter that the command runs, if its words do not say."),
    click.option("--spec", type=click.Path(path_type=Path), help="Take env, rewrites and rules from this file."),
    click.option("--set", "overrides", metavar="KEY=VALUE", multiple=True, help="As in rewrites.torch.blas=cublaslt."),
    click.option("--disable", metavar="RULE", multiple=True, help="Turn a rule off."),
)
