"""Checking a spec on one card or several, for `check`, `run` and `plan`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..backends.backend import Backend
from ..base.errors import Refusal
from ..check.checker import Checker
from ..check.verdict import Verdict
from ..cli.render.text import label, printable, say
from ..hardware.catalog import find_cards
from ..hardware.target import AUTO_CARD, GpuRequest
from ..spec.schema import Parallel
from ..store.costs import card_price
from ..store.home import Home
from .planning import PlannedJob, plan_spec


@dataclass(frozen=True)
class CheckedJob:
    gpu: GpuRequest | None
    job: PlannedJob
    verdicts: dict[str, Verdict]

    @property
    def is_ok(self) -> bool:
        return all(verdict.is_ok for verdict in self.verdicts.values())

    @property
    def unavailable(self) -> str | None:
        return next((planned.unavailable for planned in self.job.tasks if planned.unavailable), None)

    def total(self, name: str) -> float | None:
        known = [value for verdict in self.verdicts.values() if (value := getattr(verdict, name)) is not None]
        return sum(known) if known and self.is_ok else None

    def problems(self) -> list[str]:
        """Tasks with the same one share its lines."""
        names: dict[tuple[str, ...], list[str]] = {}
        for planned in self.job.tasks:
            if (verdict := self.verdicts.get(planned.task.id)) and not verdict.is_ok:
                advice = (f"  It would fit with: {remedy}" for remedy in verdict.remedies)
                names.setdefault((str(verdict.reason), *advice), []).append(label(planned.task))
        lines = []
        for (reason, *remedies), tasks in names.items():
            more = f" and {len(tasks) - 3} more" * (len(tasks) > 3)
            lines += [f"{', '.join(tasks[:3])}{more}: {reason}", *remedies]
        return list(map(printable, lines))


def check_job(job: PlannedJob, backend: Backend, gpu: GpuRequest | None, *, advises: bool = True) -> CheckedJob:
    """Tasks that are in the cache are left out."""

    def announce(count: int) -> None:
        say(f"Compiling {count} task{'s' * (count != 1)}{f' for {gpu}' if gpu else ''} to check the job")

    checker = Checker([planned.task for planned in job.tasks], backend, Home.find(), announce)
    plans = {planned.task.id: planned.plan for planned in job.tasks if planned.hit is None}
    return CheckedJob(gpu, job, checker.check(plans, advises=advises))


def cheapest_first(gpus: Sequence[GpuRequest], backend: Backend) -> list[GpuRequest]:
    """`auto` stands for the backend's cards. Those with no price come last, the smallest first."""
    found: list[GpuRequest] = []
    for gpu in gpus:
        names = backend.offered_cards() if gpu.card == AUTO_CARD else [gpu.card]
        if not names:
            raise Refusal(
                f"--gpu auto: {backend.name} offers no known card. List some, as in --gpu t4,l4, or use --on."
            )
        found += [GpuRequest(name, gpu.count) for name in names]

    def rank(gpu: GpuRequest) -> tuple[float, int]:
        price = card_price(backend.prices, gpu.card)
        memory = next((card.device.memory_mib or 0 for card in find_cards(gpu.card)), 0)
        return math.inf if price is None else price * gpu.count, memory * gpu.count

    return sorted(dict.fromkeys(found), key=rank)


def until_one_works(
    spec: Path, overrides: Sequence[str], gpus: Sequence[GpuRequest], parallel: Parallel | None, backend: Backend
) -> Iterator[CheckedJob]:
    for gpu in cheapest_first(gpus, backend):
        job = plan_spec(spec, overrides, gpu, parallel, backend, to_run=False)
        if any(planned.unavailable for planned in job.tasks):
            yield CheckedJob(gpu, job, {})
            continue
        yield (checked := check_job(job, backend, gpu, advises=False))
        if checked.is_ok:
            return


def choose_card(
    spec: Path, overrides: Sequence[str], gpus: Sequence[GpuRequest], parallel: Parallel | None, backend: Backend
) -> GpuRequest:
    reasons = []
    for checked in until_one_works(spec, overrides, gpus, parallel, backend):
        if checked.gpu and checked.is_ok and not checked.unavailable:
            say(f"Chose {checked.gpu}, {why_chosen(checked, backend)}")
            return checked.gpu
        reasons += [f"{checked.gpu}: {line}" for line in checked.problems()[:1] or [str(checked.unavailable)]]
    raise Refusal("\n  ".join(["none of the cards can run this job.", *reasons]))


def why_chosen(checked: CheckedJob, backend: Backend) -> str:
    is_priced = checked.gpu is not None and card_price(backend.prices, checked.gpu.card) is not None
    first = "the cheapest by the hour" if is_priced else "the smallest (the site file has no price for it)"
    is_blind = not any(verdict.peak_mib for verdict in checked.verdicts.values())
    return f"{first}. No step on it could be checked." if is_blind else f"{first} that the job fits."


def check_first(job: PlannedJob, backend: Backend, gpu: GpuRequest | None) -> dict[str, float]:
    """Refuses a job that is sure to fail. Returns each task's operations."""
    checked = check_job(job, backend, gpu)
    if any(not verdict.is_ok and verdict.is_certain for verdict in checked.verdicts.values()):
        raise Refusal("\n".join(["the job would fail. To submit it anyway, pass --no-check.", *checked.problems()]))
    for line in checked.problems():
        say(f"warning: {line}")
    for note in dict.fromkeys(
        each.reason for each in checked.verdicts.values() if each.is_ok and each.basis == "estimate"
    ):
        say(f"note: the check is {note}")
    for task_id, verdict in checked.verdicts.items():
        for warning in verdict.warnings:
            say(f"warning: {task_id}: {warning}")
    return {task_id: verdict.flops for task_id, verdict in checked.verdicts.items() if verdict.flops}
