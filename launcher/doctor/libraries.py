"""Starts JAX and PyTorch as a job would, and tries each attention backend."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..base.programs import ProbeError, ask
from ..child.environment import planned_environment
from ..rules.failures import diagnose
from ..rules.plan import Plan
from ..rules.rule import ACTIVATION_DTYPE, ATTENTION
from ..software.packages import Software
from .finding import Finding, Verdict

_TRIALS = Path(__file__).with_name("trials.py")
_MARK = "trial: "
_TIMEOUT_SECONDS = 240


def try_libraries(plan: Plan, software: Software, inherited: Mapping[str, str]) -> Iterator[Finding]:
    for library in ("jax", "torch"):
        if software.version(library):
            yield from _try(library, plan, inherited)
    if software.version("lalamo"):
        yield _lalamo_pallas(plan)


def _try(library: str, plan: Plan, inherited: Mapping[str, str]) -> Iterator[Finding]:
    environment = planned_environment(plan, inherited) | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    # With -c, the folder of the trials does not shadow the libraries.
    command = [str(plan.python), "-c", _TRIALS.read_text(), library, "gpu" if plan.target.on_gpu else "cpu"]
    try:
        answer = ask(
            [*command, plan.rewrites.get(ACTIVATION_DTYPE, "bfloat16")], environment, _TIMEOUT_SECONDS, library
        )
    except ProbeError as error:
        yield Finding(library, Verdict.PROBLEM, str(error))
        return
    for line in answer.stdout.splitlines():
        if line.startswith(_MARK):
            check, verdict, detail = json.loads(line.removeprefix(_MARK))
            yield Finding(check, Verdict(verdict), detail)
    if answer.status != 0:
        lines = answer.stderr.strip().splitlines() or [f"it exited with status {answer.status}"]
        known = diagnose(lines)
        fix = f" {known.fix.removesuffix(' See `launch doctor`.')}" if known else ""
        yield Finding(library, Verdict.PROBLEM, lines[-1] + fix)


def _lalamo_pallas(plan: Plan) -> Finding:
    """From lalamo's own gate, since below it lalamo falls back to XLA and a trial would prove nothing."""
    check, cards = "attention lalamo/pallas", plan.target.real_cards
    if plan.rewrites.get(ATTENTION) == "xla":
        why = next((rule.why for rule in plan.rules if rule.id == "attention"), "rewrites.lalamo.attention is xla")
        return Finding(check, Verdict.NO, why)
    if not cards or not all(card.capability_in((10, 0), (12, 0)) for card in cards):
        return Finding(check, Verdict.NO, "it needs a card of capability 10.x or 11.x, so lalamo uses XLA's attention")
    return Finding(check, Verdict.OK, "the card has its instructions; it serves bfloat16 decoding, and was not tried")
