"""Arguments that several verbs share."""

import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from functools import wraps
from pathlib import Path

import click

from ..base.errors import LaunchError
from ..control.history import RunFilter
from ..control.requests import CommandRequest, JobRequest
from ..control.secrets import declare_secrets
from ..control.selecting import named_tasks
from ..hardware.catalog import card_names
from ..hardware.target import ANY_CARD, AUTO_CARD, NO_CARD, GpuRequest
from ..spec.schema import Parallel
from ..store.history import UnknownRun, find_run
from ..store.home import Home
from ..store.runs import run_ids

# A verb's function, which returns its exit status or None for 0.
type Verb = Callable[..., int | None]


def complete_runs(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    return [run_id for run_id in run_ids(Home.find()) if run_id.startswith(typed)]


def _complete_cards(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    return [name for name in (*card_names(), ANY_CARD, AUTO_CARD, NO_CARD) if name.startswith(typed.lower())]


def run_and_task(run_id: str | None, task: str | None) -> tuple[str | None, str | None]:
    """Of `[RUN] [TASK]`, one argument alone is a step or task if the latest run has one so named, or no run is."""
    if run_id is None or task is not None or re.match(r"\d{8}-", run_id):
        return run_id, task
    with suppress(LaunchError):
        if named_tasks(find_run(Home.find(), None).record.tasks, run_id, ""):
            return None, run_id
    try:
        return find_run(Home.find(), run_id).id, None
    except UnknownRun:
        return None, run_id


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


class JobVerb(click.Command):
    """A verb with `job_request`, which takes a command after `--` in place of a spec."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        values, _, _ = self.make_parser(ctx).parse_args(args[:end])
        spec, words = values.get("spec"), args[end + 1 :]
        has_spec = isinstance(spec, str) and ("=" not in spec or os.path.exists(spec))  # noqa: PTH110 (it never raises)
        if has_spec or not words or _is_spec(words[0]):
            rest, ctx.params["command"] = super().parse_args(ctx, args), ()
            if ctx.params.get("spec") is None and not ctx.resilient_parsing:
                raise click.UsageError("Missing argument 'SPEC'. Name a spec, or give a command after --.", ctx)
            return rest
        rest = super().parse_args(ctx, args[:end])
        overrides = (*([spec] if isinstance(spec, str) else []), *ctx.params["overrides"])
        ctx.params |= {"spec": None, "overrides": overrides, "command": tuple(words)}
        return rest


def _is_spec(word: str) -> bool:
    """A spec may stand after `--` too, as one whose name starts with a dash must."""
    is_plain_file = os.path.isfile(word) and not shutil.which(word)  # noqa: PTH113 (it never raises)
    return word.endswith((".yaml", ".yml", ".json")) or (is_plain_file and not word.endswith((".py", ".sh")))


def _as_request(kind: type, *parameters: Callable[[Verb], Verb]) -> Callable[[Verb], Verb]:
    """Adds a parameter for each field of the dataclass `kind`, and passes them to the verb as one `request`."""

    def decorate(verb: Verb) -> Verb:
        @wraps(verb)
        def with_request(**values: object) -> int | None:
            request = kind(**{field.name: values.pop(field.name) for field in fields(kind)})
            if isinstance(request, JobRequest | CommandRequest):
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
_CARD_HELP = "The card, such as t4, h100:2, t4:0.25, any or none."
gpu_option = click.option(
    "--gpu", metavar="CARD[:N]", callback=_parse_gpu, shell_complete=_complete_cards, help=_CARD_HELP
)
job_request = _as_request(
    JobRequest,
    click.argument("spec", type=click.Path(path_type=Path), required=False),
    click.argument("overrides", metavar="[KEY=VALUE]... [-- COMMAND]", nargs=-1),
    click.option("-m", "--multirun", is_flag=True, help="Sweep each key=a,b and key=range(3), as Hydra does."),
    click.option("--force", metavar="STEP", multiple=True, help="Run this step or task although it is cached."),
    click.option("--only", metavar="STEP", multiple=True, help="Run only this step or task, and what it needs."),
    click.option(
        "--gpu",
        "gpus",
        metavar="CARD[:N]",
        callback=_parse_gpus,
        shell_complete=_complete_cards,
        help=f"{_CARD_HELP} Of a list, or with auto, the cheapest that fits.",
    ),
    click.option("--parallel", type=click.Choice(Parallel, case_sensitive=False), help="The mesh over several cards."),
    click.option(
        "--on", metavar="WHERE", default="local", show_default=True, help="local, slurm, modal, ssh://HOST or a site."
    ),
)
command_request = _as_request(
    CommandRequest,
    gpu_option,
    click.option("--python", metavar="PATH", help="The interpreter that the command runs, if its words do not say."),
    click.option("--spec", type=click.Path(path_type=Path), help="Take env, rewrites and rules from this file."),
    click.option("--set", "overrides", metavar="KEY=VALUE", multiple=True, help="As in rewrites.torch.blas=cublaslt."),
    click.option("--disable", metavar="RULE", multiple=True, help="Turn a rule off."),
)
run_filter = _as_request(
    RunFilter,
    click.option("--name", metavar="NAME", help="Only runs with this name, or that match a pattern such as 'tune-*'."),
    click.option("--since", metavar="TIME", help="Only runs started since, as in 7d or 2026-03-01."),
    click.option(
        "--state", "states", metavar="STATE", multiple=True, help="running, succeeded, failed, cancelled or unknown."
    ),
    click.option("--tag", "tags", metavar="TAG", multiple=True, help="Only runs with this tag."),
)
