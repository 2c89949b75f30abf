"""Starts JAX and PyTorch as a job would, and tries each attention backend."""

import json
import signal
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..base.programs import Answer, ProbeError, ask
from ..child.environment import planned_environment
from ..rules.failures import diagnose
from ..rules.plan import Plan
from ..rules.rule import ACTIVATION_DTYPE, ATTENTION
from ..software.packages import Software
from .finding import Finding, Verdict

_TRIALS = Path(__file__).with_name("trials.py")
# trials.py prints each result as JSON after this prefix.
_RESULT_PREFIX = "trial: "
_TIMEOUT_SECONDS = 240


def try_libraries(plan: Plan, software: Software, inherited: Mapping[str, str]) -> Iterator[Finding]:
    for library in ("jax", "torch"):
        if software.version(library):
            yield from _run_trials(library, plan, inherited)
    if software.version("lalamo"):
        yield _lalamo_pallas(plan)


def _run_trials(library: str, plan: Plan, inherited: Mapping[str, str]) -> Iterator[Finding]:
    """Runs trials.py for one library, in the job's Python and the planned environment."""
    environment = planned_environment(plan, inherited) | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    arguments = [library, "gpu" if plan.target.on_gpu else "cpu", plan.rewrites.get(ACTIVATION_DTYPE, "bfloat16")]
    # The script is passed with -c, which keeps its folder off sys.path. Warnings are off, as they would bury an error.
    command = [str(plan.python), "-W", "ignore", "-c", _TRIALS.read_text(), *arguments]
    try:
        answer = ask(command, environment, _TIMEOUT_SECONDS, library)
    except ProbeError as error:
        yield Finding(library, Verdict.PROBLEM, str(error))
        return
    for line in answer.stdout.splitlines():
        if line.startswith(_RESULT_PREFIX):
            check, verdict, detail = json.loads(line.removeprefix(_RESULT_PREFIX))
            yield Finding(check, Verdict(verdict), detail)
    if answer.status != 0:
        known = diagnose(answer.stderr.splitlines())
        fix = f" {known.fix.removesuffix(' See `launch doctor`.')}" if known else ""
        yield Finding(library, Verdict.PROBLEM, _error_of(answer) + fix)


def _error_of(answer: Answer) -> str:
    """The exception that ended the process, or else its signal or exit status with the last line that it logged."""
    _, traceback, rest = answer.stderr.rpartition("Traceback (most recent call last):")
    # A traceback's frames are indented, and the exception is not.
    lines = [line for line in rest.splitlines() if line[:1].strip()]
    if answer.status < 0:
        return ": ".join([f"it died of signal {-answer.status} ({signal.strsignal(-answer.status)})", *lines[-1:]])
    return " ".join(lines) if traceback else ": ".join([f"it exited with status {answer.status}", *lines[-1:]])


def _lalamo_pallas(plan: Plan) -> Finding:
    """Judged from the card's capability. A trial would always pass, as lalamo falls back to XLA on other cards."""
    check, cards = "attention lalamo/pallas", plan.target.real_cards
    if plan.rewrites.get(ATTENTION) == "xla":
        why = next((rule.why for rule in plan.rules if rule.id == "attention"), "rewrites.lalamo.attention is xla")
        return Finding(check, Verdict.NO, why)
    if not cards or not all(card.capability_in((10, 0), (12, 0)) for card in cards):
        return Finding(check, Verdict.NO, "it needs a card of capability 10.x or 11.x, so lalamo uses XLA's attention")
    return Finding(check, Verdict.OK, "the card has its instructions; it serves bfloat16 decoding, and was not tried")
