"""The verdicts of `launch check`. `tried` is the job on each card, and `best` the cheapest on which it works."""

from collections.abc import Sequence
from typing import NamedTuple

from ...base.secrets import hide
from ...base.typed import unstructure
from ...check.timing import PAST_RUNS, ROUGH
from ...check.verdict import Verdict
from ...control.checking import CheckedJob
from ...control.documents import describe_task
from ...store.costs import money
from .text import clock, printable, table

_ANSWERS = {True: "yes", False: "NO", None: "?"}
_INTERNAL_FIELDS = ("is_certain", "flops")


class _CardTotals(NamedTuple):
    gpu: str | None
    ok: bool
    peak_mib: int | None
    available_mib: int | None
    seconds: float | None
    cost: float | None
    time_basis: str | None


def _totals(checked: CheckedJob) -> _CardTotals:
    verdicts, gpu = checked.verdicts.values(), checked.job.gpu
    largest = max(verdicts, key=lambda verdict: verdict.peak_mib or 0, default=Verdict())
    # The total is rough if any of its terms is.
    basis = next((basis for basis in (ROUGH, PAST_RUNS) if any(each.time_basis == basis for each in verdicts)), None)
    is_ok, seconds, cost = bool(verdicts) and checked.is_ok, checked.total("seconds"), checked.total("cost")
    return _CardTotals(str(gpu) if gpu else None, is_ok, largest.peak_mib, largest.available_mib, seconds, cost, basis)


def check_document(tried: Sequence[CheckedJob], best: CheckedJob | None, *, is_auto: bool) -> dict[str, object]:
    tasks = [
        describe_task(planned.task)
        | {"gpu": str(planned.task.options.resources.gpu), "target": str(planned.plan.target)}
        | {name: value for name, value in unstructure(verdict).items() if name not in _INTERNAL_FIELDS}
        for checked in ([best] if is_auto and best else tried)
        for planned, verdict in checked.tasks()
    ]
    cards = [_totals(checked)._asdict() for checked in tried]
    return {"ok": bool(best), "gpu": best and _totals(best).gpu, "cards": cards, "tasks": tasks}


def check_text(tried: Sequence[CheckedJob], best: CheckedJob | None, *, is_auto: bool) -> str:
    parts = [_task_table(tried[0]) if len(tried) == 1 else _card_table(tried)]
    parts += ["\n".join(_notes(checked, names_card=len(tried) > 1)) for checked in tried]
    if best:
        parts.append(f"Take {best.job.gpu}, {best.why_chosen()}" if is_auto or len(tried) > 1 else _conclusion(best))
    return hide("\n\n".join(filter(None, parts)))


def _time_and_cost(estimate: Verdict | _CardTotals) -> tuple[str, str]:
    time = "" if estimate.seconds is None else f"{clock(estimate.seconds)} ({estimate.time_basis})"
    return time, money(estimate.cost)


def _task_table(checked: CheckedJob) -> str:
    rows = []
    for planned, verdict in checked.tasks():
        answers = _ANSWERS[verdict.compiles], _ANSWERS[verdict.fits]
        sizes = verdict.peak_mib, verdict.available_mib, verdict.host_mib, verdict.disk_mib
        notes = [f"{key}={value}" for key, value in verdict.chosen.items()]
        notes += [] if verdict.basis == "compiled" else [f"({verdict.basis})"]
        rows.append((planned.task.label, *answers, *sizes, *_time_and_cost(verdict), " ".join(notes)))
    targets = dict.fromkeys(str(planned.plan.target) for planned in checked.job.tasks if planned.plan.target.on_gpu)
    header = "task", "compiles", "fits", "peak MiB", "of", "host MiB", "disk MiB", "time", "cost", "note"
    return f"{printable(checked.job.name)} on {'; '.join(targets) or 'CPU'}\n\n{table(header, rows)}"


def _card_table(tried: Sequence[CheckedJob]) -> str:
    cards = map(_totals, tried)
    rows = ((card.gpu, _ANSWERS[card.ok], card.peak_mib, card.available_mib, *_time_and_cost(card)) for card in cards)
    return table(("card", "runs", "peak MiB", "of", "time", "cost"), rows)


def _notes(checked: CheckedJob, *, names_card: bool) -> list[str]:
    steps_by_note: dict[str, dict[str, None]] = {}
    for planned, verdict in checked.tasks():
        for note in filter(None, [verdict.reason if verdict.is_ok else None, *verdict.warnings]):
            steps_by_note.setdefault(note, {})[planned.task.step] = None
    notes = (f"{', '.join(steps)}: {note}" for note, steps in steps_by_note.items())
    lines = [printable(line) for line in (*checked.problems(), *notes)]
    return [f"On {checked.job.gpu}:", *(f"  {line}" for line in lines)] if names_card and lines else lines


def _conclusion(checked: CheckedJob) -> str:
    verdicts, bases = checked.verdicts.values(), {verdict.basis for verdict in checked.verdicts.values()}
    conclusion = "The job compiles and fits." if bases == {"compiled"} else "No problem was found."
    if bases == {"not checked"}:
        conclusion = "No step could be checked."
    time, cost = _time_and_cost(_totals(checked))
    which = "Its tasks" if all(verdict.seconds for verdict in verdicts) else "The tasks with a time"
    return f"{conclusion} {which} take {time} in all{cost and f', and cost {cost}'}." if time else conclusion
