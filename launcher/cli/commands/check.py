from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from ...backends.registry import choose_backend
from ...base.errors import Refusal
from ...base.typed import unstructure
from ...check.timing import ROUGH
from ...check.verdict import Verdict
from ...control.checking import CheckedJob, cheapest_first, check_job, until_one_works, why_chosen
from ...control.planning import plan_spec
from ...hardware.target import AUTO_CARD, GpuRequest
from ...spec.schema import Parallel
from ..options import job_arguments, json_option
from ..render.summary import describe_task
from ..render.text import clock, label, money, print_json, printable, say, table

_ANSWERS = {True: "yes", False: "NO", None: "?"}
_INTERNAL = ("is_certain", "flops")


@click.command()
@job_arguments
@json_option
def check(
    spec: Path,
    overrides: Sequence[str],
    gpus: Sequence[GpuRequest],
    parallel: Parallel | None,
    backend: str,
    as_json: bool,
) -> int:
    """Compile the job for a card that need not be here: will it run, will it fit, and what will it cost.

    Example: launch check configs/qad.yaml --gpu t4,l4,h100
    """
    site = choose_backend(backend)
    if is_auto := any(gpu.card == AUTO_CARD for gpu in gpus):
        jobs = list(until_one_works(spec, overrides, gpus, parallel, site))
    else:
        asked: list[GpuRequest | None] = [*gpus] or [None]
        plans = {gpu: plan_spec(spec, overrides, gpu, parallel, site, to_run=False) for gpu in asked}
        jobs = [check_job(job, site, gpu, advises=len(plans) == 1) for gpu, job in plans.items()]
    working = {checked.gpu: checked for checked in jobs if checked.verdicts and checked.is_ok}
    best = next((working[gpu] for gpu in [*cheapest_first(gpus, site), None] if gpu in working), None)
    for problem in dict.fromkeys(checked.unavailable for checked in jobs if checked.unavailable and site.is_remote):
        say(printable(f"note: `launch run` would refuse: {problem}"))
    if as_json:
        shown = [best] if is_auto and best else jobs
        tasks = [task for checked in shown for task in _tasks(checked)]
        print_json(
            {"ok": bool(best), "gpu": best and best.gpu and str(best.gpu), "cards": [*map(_card, jobs)], "tasks": tasks}
        )
    else:
        parts = [_task_table(jobs[0])] if len(jobs) == 1 else [_card_table(jobs)]
        parts += ["\n".join(_notes(checked, named=len(jobs) > 1)) for checked in jobs]
        if best and (is_auto or len(jobs) > 1):
            parts.append(f"Take {best.gpu}, {why_chosen(best, site)}")
        elif best:
            parts.append(_ending(best))
        click.echo("\n\n".join(filter(None, parts)))
    return 0 if best else Refusal.exit_status


def _tasks(checked: CheckedJob) -> list[dict[str, Any]]:
    return [
        describe_task(planned.task)
        | {"gpu": str(planned.task.options.resources.gpu), "target": str(planned.plan.target)}
        | {name: value for name, value in unstructure(verdict).items() if name not in _INTERNAL}
        for planned in checked.job.tasks
        if (verdict := checked.verdicts.get(planned.task.id))
    ]


def _card(checked: CheckedJob) -> dict[str, Any]:
    verdicts = checked.verdicts.values()
    largest = max(verdicts, key=lambda verdict: verdict.peak_mib or 0, default=Verdict())
    return {
        "gpu": checked.gpu and str(checked.gpu),
        "ok": bool(verdicts) and checked.is_ok,
        "peak_mib": largest.peak_mib,
        "available_mib": largest.available_mib,
        "seconds": checked.total("seconds"),
        "cost": checked.total("cost"),
        "time_basis": min((each.time_basis for each in verdicts if each.time_basis), key=ROUGH.__ne__, default=None),
    }


def _time(seconds: float | None, basis: str | None) -> str:
    return "" if seconds is None else f"{clock(seconds)} ({basis})"


def _task_table(checked: CheckedJob) -> str:
    def row(name: str, verdict: Verdict) -> tuple[Any, ...]:
        sizes = verdict.peak_mib, verdict.available_mib, verdict.host_mib, verdict.disk_mib
        answers = _ANSWERS[verdict.compiles], _ANSWERS[verdict.fits]
        note = " ".join(f"{key}={value}" for key, value in verdict.chosen.items())
        note += f" ({verdict.basis})" * (verdict.basis != "compiled")
        return name, *answers, *sizes, _time(verdict.seconds, verdict.time_basis), money(verdict.cost), note.strip()

    rows = (
        row(label(each.task), verdict) for each in checked.job.tasks if (verdict := checked.verdicts.get(each.task.id))
    )
    targets = dict.fromkeys(str(planned.plan.target) for planned in checked.job.tasks if planned.plan.target.on_gpu)
    header = "task", "compiles", "fits", "peak MiB", "of", "host MiB", "disk MiB", "time", "cost", "note"
    return f"{printable(checked.job.name)} on {'; '.join(targets) or 'CPU'}\n\n{table(header, rows)}"


def _card_table(jobs: Sequence[CheckedJob]) -> str:
    rows = (
        (each["gpu"], _ANSWERS[each["ok"]], each["peak_mib"], each["available_mib"], time, money(each["cost"]))
        for each in map(_card, jobs)
        for time in [_time(each["seconds"], each["time_basis"])]
    )
    return table(("card", "runs", "peak MiB", "of", "time", "cost"), rows)


def _notes(checked: CheckedJob, *, named: bool) -> list[str]:
    steps: dict[str, dict[str, None]] = {}
    for planned in checked.job.tasks:
        if verdict := checked.verdicts.get(planned.task.id):
            for note in filter(None, [verdict.reason if verdict.is_ok else None, *verdict.warnings]):
                steps.setdefault(note, {})[planned.task.step] = None
    lines = [*checked.problems(), *(printable(f"{', '.join(names)}: {note}") for note, names in steps.items())]
    return [f"On {checked.gpu}:", *(f"  {line}" for line in lines)] if named and lines else lines


def _ending(checked: CheckedJob) -> str:
    card, verdicts = _card(checked), checked.verdicts.values()
    if all(verdict.basis == "not checked" for verdict in verdicts):
        ending = "No step could be checked."
    else:
        ending = (
            "No problem was found."
            if any(each.basis != "compiled" for each in verdicts)
            else "The job compiles and fits."
        )
    if card["seconds"] is None:
        return ending
    cost = "" if card["cost"] is None else f", and cost {money(card['cost'])}"
    which = "Its tasks" if all(verdict.seconds for verdict in verdicts) else "The tasks with a time"
    return f"{ending} {which} take {_time(card['seconds'], card['time_basis'])} in all{cost}."
