"""Merges the sbatch options of the job, the site file and the user's environment. The earlier of those wins.

sbatch lets a variable override a script, so the variables are written into the script and kept from sbatch.
"""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ...base.errors import Refusal
from ...base.units import Duration, Size
from ...spec.schema import Resources
from .settings import Settings
from .syntax import gres_entries, gres_name
from .variables import options_in

# What decides the cards, or what running and following a job depends on.
_OURS = (
    *("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket", "tres-per-task", "clusters"),
    *("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "array", "job-name", "chdir", "output", "error"),
    *("open-mode", "export", "signal", "requeue", "no-requeue", "wait", "wrap", "test-only", "quiet", "time-min"),
)
_NEED_A_GPU = ("cpus-per-gpu", "mem-per-gpu", "gpu-bind", "gpu-freq")
# sbatch takes only one option of each group.
_MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
_CPUS = ("cpus-per-task", "cpus-per-gpu")


@dataclass(kw_only=True)
class Options:
    """Everything in a job's request that does not depend on where it is placed."""

    # By long name. "true" is an option without a value, and "false" one that must be left out.
    values: dict[str, str] = field(default_factory=dict)
    # Where each value that is not the job's own comes from.
    sources: dict[str, str] = field(default_factory=dict)
    # What was set aside, and why.
    notes: list[str] = field(default_factory=list)
    # The only partitions to use, and the ones to try first, each in order of preference.
    partitions: tuple[str, ...] = ()
    preferred: tuple[str, ...] = ()
    # For each node.
    cpus: int = 1
    memory_mib: int = 0
    # The time to ask for if the job states none.
    seconds: float | None = None

    def get(self, name: str) -> str | None:
        return None if self.values.get(name) == "false" else self.values.get(name)

    def is_from_environment(self, name: str) -> bool:
        return self.sources.get(name, "").startswith("SBATCH_")

    def set_aside(self, name: str, reason: str) -> None:
        if self.get(name) is not None:
            self.notes.append(f"{self.sources.pop(name)} ({self.values.pop(name)}) is not used: {reason}.")

    def take[T](self, name: str, parse: Callable[[str], T]) -> T | None:
        if (text := self.get(name)) is None:
            return None
        try:
            value = parse(text)
        except ValueError:
            raise Refusal(f"{self.sources[name]} is {text!r}, which sbatch's --{name} does not take.") from None
        del self.values[name]
        return value


def merge_options(resources: Resources, settings: Settings, environment: Mapping[str, str] = os.environ) -> Options:
    options = _given(settings, environment)
    for name in _OURS:
        options.set_aside(name, f"launch decides --{name}")
    for name in () if resources.gpu.count and resources.gpu.share == 1 else _NEED_A_GPU:
        options.set_aside(name, "the step has only a share of a GPU" if resources.gpu.count else "the step has no GPU")
    entries = gres_entries(options.get("gres") or "")
    if any(gres_name(entry) == "gpu" for entry in entries):
        options.notes.append(f"the GPUs in {options.sources['gres']} are not used: resources.gpu decides the cards.")
    options.values["gres"] = ",".join(entry for entry in entries if gres_name(entry) not in ("gpu", "none", "NONE"))
    is_preference = options.is_from_environment("partition")
    named = tuple(name.strip() for name in (options.take("partition", str) or "").split(",") if name.strip())
    options.partitions, options.preferred = () if is_preference else named, named
    if resources.time:
        options.set_aside("time", "resources.time decides the time")
    options.seconds = options.take("time", _seconds)
    _merge_cpus(options, resources)
    _merge_memory(options, resources)
    return options


def _given(settings: Settings, environment: Mapping[str, str]) -> Options:
    further = {name.lstrip("-").replace("_", "-"): value for name, value in settings.sbatch.items()}
    keys = {"partition": ",".join(settings.partitions), "account": settings.account, "qos": settings.qos}
    options = Options()
    for name, value, source in (
        *options_in(environment),
        *((name, value, f"the site's sbatch.{name}") for name, value in further.items()),
        *((name, value, f"the site's {name}") for name, value in keys.items() if value),
    ):
        for rival in next((group for group in (_MEMORY, _CPUS) if name in group and value != "false"), (name,)):
            if (rival, options.values.get(rival)) != (name, value):
                options.set_aside(rival, f"{source} comes first")
        options.values[name], options.sources[name] = value, source
    return options


def _merge_cpus(options: Options, resources: Resources) -> None:
    """The job gets the larger of its own number and the one given."""
    given = options.take("cpus-per-task", int) or (options.take("cpus-per-gpu", int) or 0) * resources.gpu.count
    if (cpus := max(given, resources.cpus or 0)) and "cpus-per-task" not in options.values:
        options.cpus, options.values["cpus-per-task"] = cpus, str(cpus)


def _merge_memory(options: Options, resources: Resources) -> None:
    """The job gets the larger amount, in the form that was given, since some sites allow only one form."""
    name = next((name for name in _MEMORY if options.get(name)), "mem")
    options.memory_mib = resources.memory.mib if resources.memory else 0
    # Zero asks for all of a node's memory.
    if options.values.get(name) in ("0", "false"):
        return
    shares = {"mem": 1, "mem-per-cpu": options.cpus, "mem-per-gpu": resources.gpu.count}[name]
    given = options.take(name, Size.parse)
    if each := max(given.mib if given else 0, math.ceil(options.memory_mib / shares)):
        options.memory_mib, options.values[name] = each * shares, f"{each}M"


def _seconds(text: str) -> float:
    return math.inf if text.lower() in ("0", "-1", "infinite", "unlimited") else Duration.parse(text).seconds


def srun_command(nodes: int, environment: Mapping[str, str] = os.environ) -> tuple[str, ...]:
    """Starts one process on each node of the job that we are in, with all the CPUs that the job has there."""
    # srun does not inherit sbatch's --cpus-per-task in every version. Without one, a step has the whole allocation.
    cpus = environment.get("SLURM_CPUS_PER_TASK")
    each = (f"--ntasks={nodes}", "--ntasks-per-node=1", *([f"--cpus-per-task={cpus}"] if cpus else []))
    return ("srun", *each, "--kill-on-bad-exit=1", "--label", "--export=ALL")
