"""Turns a rehearsal's outcome into the verdict that the user is shown."""

import math
from dataclasses import field, replace

from ..base.frozen import frozen_kw_only
from ..hardware.memory import MIB, context_mib, with_margin
from ..protocol import Outcome
from ..rules.failures import diagnose
from .rehearsing import Request, why_estimated

# The host memory of Python, JAX and lalamo, by whether the task is on a GPU and so loads the CUDA libraries too.
_PROCESS_MIB = {False: 700, True: 3000}


@frozen_kw_only
class Verdict:
    """What `launch check` reports about one task. A field is None if it is not known."""

    # "compiled" for the card, an "estimate" from compiling for CPU, or "not checked".
    basis: str = "not checked"
    compiles: bool | None = None
    fits: bool | None = None
    # The peak on one device, and what the device has. Both include the CUDA context.
    peak_mib: int | None = None
    available_mib: int | None = None
    host_mib: int | None = None
    disk_mib: int | None = None
    reason: str | None = None
    # Changes to the command line. Any one of them would make the task fit.
    remedies: tuple[str, ...] = ()
    chosen: dict[str, object] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    # False if the task seems not to fit, but only by an estimate.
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


def overrides(step: str, changes: dict[str, object]) -> list[str]:
    """The command-line overrides that make these changes to a step's settings."""
    return [f"steps.{step}.with.{name}={value}" for name, value in changes.items()]


def judge(request: Request, outcome: Outcome, host_limit_mib: int | None) -> Verdict:
    call, target = request.call, request.plan.target
    if outcome.unknown:
        return Verdict(reason=f"not checked: {outcome.unknown}.")
    estimate_reason = why_estimated(target)
    basis = "estimate" if estimate_reason else "compiled"
    if outcome.error:
        diagnosis = diagnose([outcome.error])
        reason = f"{outcome.error.rstrip('.')}. {diagnosis.why} {diagnosis.fix}" if diagnosis else outcome.error
        return Verdict(basis=basis, compiles=False, reason=reason)

    context = max((context_mib(card, call.device_count) for card in target.cards), default=0)
    device_mib = _mib(with_margin(outcome.peak_bytes))
    # On CPU, the devices' arrays are in host memory too.
    on_host_mib = 0 if target.on_gpu else device_mib * call.device_count
    host_mib = _PROCESS_MIB[target.on_gpu] + _mib(outcome.host_bytes) + on_host_mib
    verdict = Verdict(
        basis=basis,
        compiles=None if estimate_reason else True,
        fits=True,
        peak_mib=device_mib + context if target.on_gpu else 0,
        host_mib=host_mib,
        disk_mib=_mib(outcome.disk_bytes),
        reason=estimate_reason and f"an estimate, from compiling for CPU. {estimate_reason}",
        chosen=outcome.chosen,
        flops=outcome.flops,
    )
    if host_limit_mib is not None and host_mib > host_limit_mib:
        warning = f"it may take {host_mib} MiB of host memory, and has {host_limit_mib}. Raise resources.memory."
        verdict = replace(verdict, warnings=(warning,))
        if not target.on_gpu and on_host_mib > host_limit_mib:
            return replace(verdict, fits=False, reason=warning, warnings=())
    if not target.on_gpu:
        return verdict
    if call.memory_bytes is None:
        return replace(verdict, fits=None, reason=verdict.reason or "the card's size is not known. See docs/cards.md.")
    verdict = replace(verdict, available_mib=call.memory_bytes // MIB + context)
    if with_margin(outcome.peak_bytes) <= call.memory_bytes:
        return verdict
    reason = (
        f"it needs {verdict.peak_mib} MiB in {outcome.peak_function or 'its arrays'}, "
        f"{_mib(outcome.held_bytes)} of them for arrays that it keeps, and the card can give {verdict.available_mib}."
    )
    return replace(
        verdict,
        fits=False,
        reason=f"{reason} This is {verdict.reason}" if verdict.reason else reason,
        remedies=(" ".join(overrides(call.step, outcome.remedy)),) if outcome.remedy else (),
        is_certain=not estimate_reason or outcome.held_bytes > call.memory_bytes,
    )
