"""Arguments that several verbs share."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import click

from ..base.errors import BadValue, Key, LaunchError, suggest
from ..hardware.catalog import card_names
from ..hardware.target import ANY_CARD, AUTO_CARD, NO_CARD, GpuRequest, UnknownCard
from ..spec.schema import Options, Parallel, Task
from ..store.home import Home
from ..store.runs import Run, run_ids


def complete_runs(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    return [run_id for run_id in run_ids(Home.find()) if run_id.startswith(typed)]


def _complete_cards(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    return [name for name in (*card_names(), ANY_CARD, AUTO_CARD, NO_CARD) if name.startswith(typed.lower())]


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document on stdout.")
detach_option = click.option("--detach", is_flag=True, help="Return at once. The run outlives this terminal.")
run_argument = click.argument("run_id", metavar="[RUN]", required=False, shell_complete=complete_runs)
task_argument = click.argument("task", metavar="[TASK]", required=False)


def chosen_tasks(run_id: str | None, name: str | None) -> tuple[Run, list[Task]]:
    """One argument alone is a step or task, unless it looks like a run's id."""
    if name is None and run_id is not None and not re.match(r"\d{8}-", run_id):
        run_id, name = None, run_id
    run = Run.find(Home.find(), run_id)
    chosen = [task for task in run.record.tasks if name is None or f"{task.id}.".startswith(f"{name}.")]
    if not chosen:
        steps = dict.fromkeys(task.step for task in run.record.tasks)
        raise LaunchError(f"run {run.id} has no step or task {name!r}. {suggest(str(name), steps)}")
    return run, chosen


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


cost_option = click.option(
    "--max-cost", metavar="AMOUNT", callback=_parse_cost, help="Stop at this cost, by the site's prices."
)
_gpus_option = click.option(
    "--gpu",
    "gpus",
    metavar="CARD[:N]",
    callback=_parse_gpus,
    shell_complete=_complete_cards,
    help="The card, such as t4, h100:2, any or none. Of a list, or with auto, the cheapest that fits.",
)
_gpu_option = click.option(
    "--gpu",
    metavar="CARD[:N]",
    callback=_parse_gpu,
    shell_complete=_complete_cards,
    help="The card, such as t4, h100:2, any or none.",
)
_parallel_option = click.option(
    "--parallel", type=click.Choice(Parallel, case_sensitive=False), help="The mesh over several cards."
)


def _all_of(*decorators: Callable[..., Any]) -> Callable[..., Any]:
    return lambda command: reduce(lambda decorated, decorator: decorator(decorated), reversed(decorators), command)


job_arguments = _all_of(
    click.argument("spec", type=click.Path(path_type=Path)),
    click.argument("overrides", metavar="[KEY=VALUE]...", nargs=-1),
    _gpus_option,
    _parallel_option,
    click.option(
        "--on", "backend", metavar="WHERE", default="local", show_default=True, help="local, slurm, modal or a site."
    ),
)
command_options = _all_of(
    _gpu_option,
    click.option(
        "--python", metavar="PATH", help="The interpreter whose packages count, if it is not the evident one."
    ),
    click.option("--spec", type=click.Path(path_type=Path), help="Take env, rewrites and rules from this file."),
    click.option("--set", "overrides", metavar="KEY=VALUE", multiple=True, help="As in rewrites.torch.blas=cublaslt."),
    click.option("--disable", metavar="RULE", multiple=True, help="Turn a rule off."),
)


@contextmanager
def read_options(
    gpu: GpuRequest | None, python: str | None, spec: Path | None, overrides: Sequence[str], disable: Sequence[str]
) -> Iterator[tuple[Options, GpuRequest | None]]:
    """Takes what `command_options` gathered. An error in the block gets the place of the setting that caused it."""
    # Verbs that read no spec are spared these imports.
    from ..spec.document import Document
    from ..spec.graph import shared_options

    document = Document(spec, overrides)
    with document.locating_errors():
        options = shared_options(document)
        rules = replace(options.rules, disable=(*options.rules.disable, *disable))
        try:
            yield replace(options, rules=rules, python=python or options.python), gpu
        except UnknownCard as error:
            raise blame_card(error, gpu, ()) from None


def blame_card(error: UnknownCard, flag: GpuRequest | None, scope: Key) -> LaunchError:
    return LaunchError(f"--gpu: {error}") if flag else BadValue((*scope, "resources", "gpu"), str(error))
