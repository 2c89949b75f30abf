"""From a rehearsal's outcome to what the user is told."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from ..hardware.memory import MIB, context_mib, with_margin
from ..protocol import Outcome
from ..rules.failures import diagnose
from .rehearsing import Request, why_estimated

# Python, JAX and lalamo, and on a card the CUDA libraries too.
_PROCESS_MIB = {False: 700, True: 3000}


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What is not known is None."""

    # "compiled" for the card, an "estimate" from compiling for CPU, or "not checked".
    basis: str = "not checked"
    compiles: bool | None = None
    fits: bool | None = None
    # For one device, with the CUDA context in both.
    peak_mib: int | None = None
    available_mib: int | None = None
    host_mib: int | None = None
    disk_mib: int | None = None
    reason: str | None = None
    # Each of these alone would make it fit.
    remedies: tuple[str, ...] = ()
    chosen: dict[str, Any] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    # False where an estimate alone says that it does not fit.
    is_certain: bool = True
    flops: float | None = None
    seconds: float | None = None
    time_basis: str | None = None
    cost: float | None = None

    @property
    def is_ok(self) -> bool:
        return self.compiles is not False and self.fits is not False


def _mib(size: float) -> int:
    return math.ceil(size / MIB)


def overrides(step: str, changes: dict[str, Any]) -> list[str]:
    return [f"steps.{step}.with.{name}={value}" for name, value in changes.items()]


def judge(request: Request, outcome: Outcome, host_limit_mib: int | None) -> Verdict:
    call, target = request.call, request.plan.target
    if outcome.unknown:
        return Verdict(reason=f"not checked: {outcome.unknown}.")
    estimated = why_estimated(target)
    basis = "estimate" if estimated else "compiled"
    if outcome.error:
        known = diagnose([outcome.error])
        reason = f"{outcome.error.rstrip('.')}. {known.why} {known.fix}" if known else outcome.error
        return Verdict(basis=basis, compiles=False, reason=reason)

    context = max((context_mib(card, call.device_count) for card in target.cards), default=0)
    arrays = _mib(with_margin(outcome.peak_bytes))
    host = _PROCESS_MIB[target.on_gpu] + _mib(outcome.host_bytes) + (0 if target.on_gpu else arrays * call.device_count)
    verdict = Verdict(
        basis=basis,
        compiles=None if estimated else True,
        fits=True,
        peak_mib=arrays + context if target.on_gpu else 0,
        host_mib=host,
        disk_mib=_mib(outcome.disk_bytes),
        reason=estimated and f"an estimate, from compiling for CPU. {estimated}",
        chosen=outcome.chosen,
        flops=outcome.flops,
    )
    if host_limit_mib is not None and host > host_limit_mib:
        warning = f"it may take {host} MiB of host memory, and has {host_limit_mib}. Raise resources.memory."
        verdict = replace(verdict, warnings=(warning,))
        if not target.on_gpu and arrays * call.device_count > host_limit_mib:
            return replace(verdict, fits=False, reason=warning, warnings=())
    if not target.on_gpu:
        return verdict
    if call.memory_bytes is None:
        return replace(verdict, fits=None, reason=verdict.reason or "the card's size is not known. See docs/cards.md.")
    verdict = replace(verdict, available_mib=call.memory_bytes // MIB + context)
    if with_margin(outcome.peak_bytes) <= call.memory_bytes:
        return verdict
    reason = (
        f"it needs {verdict.peak_mib} MiB in {outcome.peak_step or 'its arrays'}, {_mib(outcome.held_bytes)} of them "
        f"for arrays that it keeps, and the card can give {verdict.available_mib}."
    )
    return replace(
        verdict,
        fits=False,
        reason=f"{reason} This is {verdict.reason}" if verdict.reason else reason,
        remedies=(" ".join(overrides(call.step, outcome.remedy)),) if outcome.remedy else (),
        is_certain=not estimated or outcome.held_bytes > call.memory_bytes,
    )
