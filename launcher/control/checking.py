"""Checking a job on one card or several, and choosing the cheapest card that it fits."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..backends import Backend
from ..backends.registry import choose_backend
from ..base.errors import Refusal
from ..base.frozen import frozen
from ..check.checker import Checker
from ..check.verdict import Verdict
from ..hardware.catalog import find_cards
from ..hardware.target import AUTO_CARD, GpuRequest
from ..store.costs import card_price
from ..store.home import Home
from .planning import PlannedJob, PlannedTask, plan_spec
from .requests import JobRequest, Notify

_MOST_TASKS_NAMED = 3


@frozen
class CheckedJob:
    job: PlannedJob
    # By task id. It is empty if the backend lacks the card, and leaves out tasks that are in the cache.
    verdicts: dict[str, Verdict]

    @property
    def is_ok(self) -> bool:
        return all(verdict.is_ok for verdict in self.verdicts.values())

    def tasks(self) -> Iterator[tuple[PlannedTask, Verdict]]:
        return ((each, self.verdicts[each.task.id]) for each in self.job.tasks if each.task.id in self.verdicts)

    def total(self, field: str) -> float | None:
        """The sum of the verdicts' `seconds` or `cost`. None if no task has one, or if the job would fail."""
        known = [value for verdict in self.verdicts.values() if (value := getattr(verdict, field)) is not None]
        return sum(known) if known and self.is_ok else None

    def problems(self) -> list[str]:
        """Lines that say why tasks would fail, and what would make them fit. Tasks that fail alike share theirs."""
        labels_by_problem: dict[tuple[str, ...], list[str]] = {}
        for planned, verdict in self.tasks():
            if not verdict.is_ok:
                advice = (f"  It would fit with: {remedy}" for remedy in verdict.remedies)
                labels_by_problem.setdefault((str(verdict.reason), *advice), []).append(planned.task.label)
        lines = []
        for (reason, *remedies), labels in labels_by_problem.items():
            more = f" and {len(labels) - _MOST_TASKS_NAMED} more" if len(labels) > _MOST_TASKS_NAMED else ""
            lines += [f"{', '.join(labels[:_MOST_TASKS_NAMED])}{more}: {reason}", *remedies]
        return lines

    def why_chosen(self) -> str:
        is_priced = self.job.gpu is not None and card_price(self.job.backend.prices, self.job.gpu.card) is not None
        first = "the cheapest by the hour" if is_priced else "the smallest (the site file has no price for it)"
        is_unchecked = not any(verdict.peak_mib for verdict in self.verdicts.values())
        return f"{first}. No step on it could be checked." if is_unchecked else f"{first} that the job fits."


def check(request: JobRequest, notify: Notify) -> tuple[list[CheckedJob], CheckedJob | None]:
    """The job on each card that was tried, and the cheapest of those on which it works."""
    backend = choose_backend(request.on, notify)
    if request.is_auto:
        tried = list(_until_one_works(request, backend, notify))
    else:
        gpus: Sequence[GpuRequest | None] = request.gpus or [None]
        jobs = [plan_spec(request, backend, gpu, to_run=False) for gpu in dict.fromkeys(gpus)]
        tried = [_check_job(job, notify, advises=len(jobs) == 1) for job in jobs]
    for problem in dict.fromkeys(each for checked in tried for each in checked.job.unavailable if backend.is_remote):
        notify(f"note: `launch run` would refuse: {problem}")
    working = {checked.job.gpu: checked for checked in tried if checked.verdicts and checked.is_ok}
    return tried, next(
        (working[gpu] for gpu in [*_cheapest_first(request.gpus, backend), None] if gpu in working), None
    )


def choose_card(request: JobRequest, backend: Backend, notify: Notify) -> GpuRequest | None:
    """The cheapest of the request's cards that the job fits. Raises `Refusal` if there is none."""
    reasons = []
    for checked in _until_one_works(request, backend, notify):
        if checked.is_ok and not checked.job.unavailable:
            notify(f"Chose {checked.job.gpu}, {checked.why_chosen()}")
            return checked.job.gpu
        reasons.append(f"{checked.job.gpu}: {(checked.problems() or checked.job.unavailable)[0]}")
    raise Refusal("\n  ".join(["none of the cards can run this job.", *reasons]))


def check_before_submitting(job: PlannedJob, notify: Notify) -> dict[str, float]:
    """Refuses a job that is sure to fail. Returns the floating-point operations of each task, by its id."""
    checked = _check_job(job, notify, advises=True)
    verdicts = checked.verdicts
    if any(not verdict.is_ok and verdict.is_certain for verdict in verdicts.values()):
        raise Refusal("\n".join(["the job would fail. To submit it anyway, pass --no-check.", *checked.problems()]))
    for line in checked.problems():
        notify(f"warning: {line}")
    for reason in dict.fromkeys(each.reason for each in verdicts.values() if each.is_ok and each.basis == "estimate"):
        notify(f"note: the check is {reason}")
    # On a remote backend, the lanes were compared with their host memory when their requests were worked out.
    for task_id, verdict in () if job.backend.is_remote else verdicts.items():
        for warning in verdict.warnings:
            notify(f"warning: {task_id}: {warning}")
    return {task_id: verdict.flops for task_id, verdict in verdicts.items() if verdict.flops}


def _check_job(job: PlannedJob, notify: Notify, *, advises: bool) -> CheckedJob:
    to_run = [planned for planned in job.tasks if planned.hit is None]
    return CheckedJob(job, check_tasks(job, to_run, notify, advises=advises))


def check_tasks(job: PlannedJob, tasks: Sequence[PlannedTask], notify: Notify, *, advises: bool) -> dict[str, Verdict]:
    """The verdicts on some of the job's tasks, by id."""

    def announce(count: int) -> None:
        notify(f"Compiling {count} task{'s' * (count != 1)}{f' for {job.gpu}' if job.gpu else ''} to check the job")

    checker = Checker([planned.task for planned in job.tasks], job.backend, Home.find(), announce)
    return checker.check({planned.task.id: planned.plan for planned in tasks}, advises=advises)


def _cheapest_first(gpus: Sequence[GpuRequest], backend: Backend) -> list[GpuRequest]:
    """`auto` stands for all the backend's cards. Cards with no price come last, the smallest first."""
    candidates: list[GpuRequest] = []
    for gpu in gpus:
        names = backend.offered_cards() if gpu.card == AUTO_CARD else [gpu.card]
        if not names:
            raise Refusal(
                f"--gpu auto: {backend.name} offers no known card. List some, as in --gpu t4,l4, or use --on."
            )
        candidates += [replace(gpu, card=name) for name in names]

    def rank(gpu: GpuRequest) -> tuple[float, int]:
        price = card_price(backend.prices, gpu.card)
        memory = next((card.device.memory_mib or 0 for card in find_cards(gpu.card)), 0)
        return math.inf if price is None else price * gpu.count * gpu.share, memory * gpu.count

    return sorted(dict.fromkeys(candidates), key=rank)


def _until_one_works(request: JobRequest, backend: Backend, notify: Notify) -> Iterator[CheckedJob]:
    for gpu in _cheapest_first(request.gpus, backend):
        job = plan_spec(request, backend, gpu, to_run=False)
        checked = CheckedJob(job, {}) if job.unavailable else _check_job(job, notify, advises=False)
        yield checked
        if checked.is_ok and not job.unavailable:
            return
