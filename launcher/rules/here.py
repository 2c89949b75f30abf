"""Planning on this machine: probes the cards and packages, runs the rules, and has jaxlib check the XLA flags."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from importlib.util import find_spec

from ..base.errors import BadValue, LaunchError, Refusal
from ..base.programs import ask
from ..hardware.device import Device
from ..hardware.probes import probe
from ..hardware.target import GpuRequest, Target, target_here
from ..software.packages import Software
from ..software.runtime import HOST, Runtime
from ..spec.schema import Options, Task
from . import xla_flags
from .custom import with_site_rules
from .engine import XLA_FLAGS, flag_errors, make_plan
from .plan import Plan

# -P keeps the working directory's modules from shadowing ours.
LANE_COMMAND = (sys.executable, "-P", "-m", "launcher.child")

_READY = "launch: jaxlib is loaded"
_PARSE_SCRIPT = f"from jaxlib import xla_client; print({_READY!r}, flush=True); xla_client.CompileOptions()"
# LLVM rejects a bad --xla_backend_extra_options only at the first compilation.
_COMPILE_SCRIPT = f"import jax; print({_READY!r}, flush=True); jax.jit(lambda x: x + 1)(1.0)"
_TIMEOUT_SECONDS = 300


def software_for(
    command: Sequence[str], options: Options, target: Target, inherited: Mapping[str, str], runtime: Runtime = HOST
) -> Software:
    """Describes the Python that the command will run.

    If the command shows no Python, the one on PATH is inspected instead. That takes time, so it is done only where a
    rule is likely to depend on the packages.
    """
    environment = {**inherited, **options.env}
    may_load_plugin = target.on_gpu or target.cpu_fallback or (target.unrestricted and find_spec("jax_plugins"))
    guess = bool(may_load_plugin or options.rules.add or environment.get(XLA_FLAGS))
    python = None if command == LANE_COMMAND else options.python
    return runtime.inspect(command, environment, python=python, guess=guess)


def task_software(task: Task, target: Target, inherited: Mapping[str, str], runtime: Runtime = HOST) -> Software:
    return software_for(LANE_COMMAND if task.lane else task.command, task.options, target, inherited, runtime)


def plan_here(options: Options, target: Target, software: Software, inherited: Mapping[str, str]) -> Plan:
    """`make_plan`, after reading any file that XLA_FLAGS names."""

    def inlined(env: Mapping[str, str]) -> dict[str, str]:
        return {**env, XLA_FLAGS: xla_flags.inline_file(env[XLA_FLAGS])} if XLA_FLAGS in env else dict(env)

    with flag_errors(in_spec=False):
        inherited = inlined(inherited)
    with flag_errors(in_spec=True):
        options = replace(options, env=inlined(options.env))
    return make_plan(options, target, software, inherited)


def target_for(gpu: GpuRequest | None, inherited: Mapping[str, str]) -> Target:
    return target_here(gpu, probe(inherited) if gpu is None or gpu.count else ())


def plan_command(
    command: Sequence[str],
    options: Options,
    gpu: GpuRequest | None,
    inherited: Mapping[str, str],
    *,
    devices: Sequence[Device] | None = None,
) -> Plan:
    """The plan for one command that is about to run on this machine, with its XLA flags checked.

    It chooses among `devices`, or else among all the visible cards.
    """
    gpu = gpu or (options.resources.gpu if options.resources.gpu.count else None)
    options, target = (
        with_site_rules(options),
        target_for(gpu, inherited) if devices is None else target_here(gpu, devices),
    )
    software = software_for(command, options, target, inherited)
    plan = plan_here(options, target, software, inherited)
    check_flags(plan, options, software, inherited)
    return plan


def raise_refusals(plan: Plan, what: str) -> None:
    """Raises the plan's first refusal, if it has any. `what` names the task or command in the message."""
    for refusal in plan.refusals:
        raise Refusal(f"{what} is refused by the rule {refusal.id!r}: {refusal.why}")


def check_flags(plan: Plan, options: Options, software: Software, inherited: Mapping[str, str]) -> None:
    """Raises if the job's jaxlib rejects the plan's XLA_FLAGS. In the job, XLA would exit without an exception."""
    if not plan.env.get(XLA_FLAGS) or plan.python is None or not software.version("jaxlib") or software.is_in_image:
        return
    environment = {**inherited, **plan.env, "JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    if (message := _flag_error(plan.python, tuple(environment.items()))) is None:
        return
    problem = f"jaxlib {software.packages['jaxlib']} in {plan.python} rejects it: {message}"

    def is_mentioned(flags: str) -> bool:
        """Whether jaxlib's message is about one of these flags: it names the flag, or an item of a list flag."""
        words = [word.lstrip("-").rpartition("=")[2] for word in xla_flags.settings(xla_flags.parse(flags))]
        return any(word.strip("-") in message for word in words)

    for rule in plan.rules:
        if is_mentioned(" ".join(change for change in rule.changes if change.startswith("--"))):
            raise LaunchError(
                f"the rule {rule.id!r} sets a flag, and {problem} Correct it, or put it in rules.disable."
            )
    own = options.env.get(XLA_FLAGS)
    if own is not None and (XLA_FLAGS not in inherited or is_mentioned(xla_flags.inline_file(own))):
        raise BadValue(("env", XLA_FLAGS), f"{problem} Remove or correct that flag.")
    raise LaunchError(f"{XLA_FLAGS} in the environment: {problem} Remove or correct that flag.")


@cache
def _flag_error(python: str, variables: tuple[tuple[str, str], ...]) -> str | None:
    """Has jaxlib parse XLA_FLAGS in a subprocess. Returns its error message, or None if it accepts them."""
    environment = dict(variables)
    flags = xla_flags.parse(environment[XLA_FLAGS])
    # Leave out --xla_dump_to, so that this check writes nothing into the job's dump folder.
    environment[XLA_FLAGS] = xla_flags.render({name: flags[name] for name in flags if name != "xla_dump_to"})
    # At a higher log level, XLA prints only its usage text and hides the error.
    environment["TF_CPP_MIN_LOG_LEVEL"] = "0"
    script = _COMPILE_SCRIPT if "xla_backend_extra_options" in flags else _PARSE_SCRIPT
    answer = ask([python, "-c", script], environment, _TIMEOUT_SECONDS)
    # If jaxlib fails to import, the flags are not the cause. The job will report that error itself if it uses JAX.
    if answer.status == 0 or not answer.says(_READY):
        return None
    lines = answer.stderr.strip().splitlines() or [f"status {answer.status}"]
    errors = (line for line in lines if any(word in line for word in ("Unknown", "interpret", "Illegal", "option")))
    return next(errors, lines[-1]).rpartition("] ")[2].partition("Try:")[0].strip().rstrip(".") + "."
