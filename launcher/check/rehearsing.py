"""Runs rehearsals in child processes, each under its task's plan, and caches their outcomes."""

import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from ..base.errors import BadValue, LaunchError
from ..base.files import read_json, write_json
from ..base.frozen import frozen
from ..base.install import install_line
from ..base.logs import tail
from ..base.typed import OUTPUT_PREFIX, unstructure
from ..child.environment import planned_environment
from ..hardware import host
from ..hardware.device import Device
from ..hardware.target import Target
from ..lane import Shard
from ..plugins import lane_versions
from ..protocol import CheckCall, Outcome
from ..rules.here import LANE_COMMAND
from ..rules.plan import Plan
from ..rules.rule import LANE_ATTENTION, LANE_KERNELS
from ..software.jax_plugins import jax_cuda, plugin_mismatch
from ..software.packages import inspect_software
from ..spec.schema import Task
from ..store.digests import Digests, digest_of
from ..store.home import Home
from ..store.lane_code import lane_files

# The CUDA compiler's wheels may be installed in this folder, where JAX does not see them outside a check.
COMPILER_FOLDER = Path(sys.prefix, "cuda-compiler")

_JOBS_VARIABLE = "LAUNCH_CHECK_JOBS"
# Each child takes most of a gigabyte of memory.
_MAX_CHILDREN = 2
# Optimizing the machine code is wasted time: it is never run, and XLA assigns buffers before generating it.
_QUICK_COMPILE_FLAGS = "--xla_backend_optimization_level=0 --xla_gpu_disable_gpuasm_optimizations=true"


def _with_compiler() -> dict[str, str]:
    """This process's environment, with the CUDA compiler's folder added to PYTHONPATH."""
    folders = [os.environ.get("PYTHONPATH"), COMPILER_FOLDER.is_dir() and COMPILER_FOLDER]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, filter(None, folders)))}


@cache
def cuda_compiler() -> int | None:
    """The major version of the CUDA compiler, or None unless both JAX's CUDA plugin and ptxas are installed."""
    software = inspect_software(LANE_COMMAND, _with_compiler())
    has_ptxas = software.version("nvidia-cuda-nvcc") or software.version("nvidia-cuda-nvcc-cu12") or software.cuda.nvcc
    return jax_cuda(software) if has_ptxas and not plugin_mismatch(software) else None


def why_estimated(target: Target) -> str | None:
    """Why the check must compile for CPU and so gives only an estimate. None if it can compile for the target."""
    if not target.on_gpu:
        return None
    if not target.cards:
        return "The card is not known. Name one with --gpu."
    if any(card.capability is None for card in target.cards):
        return "Only NVIDIA's cards can be compiled for in their absence."
    if cuda_compiler() is None:
        if mismatch := plugin_mismatch(inspect_software(LANE_COMMAND, _with_compiler())):
            return f"{mismatch} Then delete {COMPILER_FOLDER}." if COMPILER_FOLDER.is_dir() else mismatch
        return f"For the CUDA compiler, run `{install_line('check')}`."
    if cuda_compiler() == 13 and any(card.capability_in(below=(7, 5)) for card in target.cards):
        return "CUDA 13 cannot compile for this card. Install jax[cuda12] in its place."
    return None


@frozen
class Request:
    """One task to rehearse."""

    task: Task
    plan: Plan
    call: CheckCall
    # The input files of the task, and of the lane tasks whose outputs lead to it.
    files: tuple[str, ...]


def request_for(task: Task, plan: Plan, tasks: Mapping[str, Task], inherited: Mapping[str, str]) -> Request:
    """The request for a task. It includes the settings of earlier lanes, which decide the shapes of its inputs."""
    lineage, waiting = {}, [(task.step, task)]
    while waiting:
        name, ancestor = waiting.pop()
        if ancestor.lane and name not in lineage:
            lineage[name] = ancestor
            # The first candidate stands for the winner of a `${best:...}`.
            winners = {other: gather.tasks[0] for other, gather in ancestor.gathers.items() if gather.metric}
            waiting += [(other, tasks[task_id]) for other, task_id in (ancestor.inputs | winners).items()]
    target = plan.target
    is_compiled = target.on_gpu and why_estimated(target) is None
    card: Device | None = min(target.cards, key=lambda card: card.capability or (0, 0)) if is_compiled else None
    call = CheckCall(
        step=task.step,
        lanes={step: str(ancestor.lane) for step, ancestor in lineage.items()},
        settings={step: ancestor.settings for step, ancestor in lineage.items()},
        parallel=task.options.resources.parallel,
        attention=plan.rewrites.get(LANE_ATTENTION, "xla"),
        kernels=plan.rewrites.get(LANE_KERNELS, "xla") if card else "xla",
        # Rehearse the last shard, since no other is larger.
        shard=Shard(task.shard.count - 1, task.shard.count) if task.shard else Shard(),
        card=card and replace(card, uuid=None, selector=None, driver=None),
        cuda=(card and cuda_compiler()) or 0,
        device_count=target.device_count * task.options.resources.nodes,
        memory_bytes=plan.room_bytes(inherited),
    )
    return Request(task, plan, call, tuple(file for ancestor in lineage.values() for file in ancestor.files))


def _environment(request: Request) -> dict[str, str]:
    """The child's environment: that of the plan, but with JAX kept off this machine's own cards."""
    plan, call = request.plan, request.call
    rewrites = {name: value for name, value in plan.rewrites.items() if name != "jax.distributed"}
    env = {name: value for name, value in plan.env.items() if OUTPUT_PREFIX not in value} | {
        "XLA_FLAGS": f"{_QUICK_COMPILE_FLAGS} {plan.env.get('XLA_FLAGS', '')}".strip(),
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(1 if call.card else call.device_count),
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "false",
    }
    if "PYTHONPATH" in env:
        env["PYTHONPATH"] += os.pathsep + str(COMPILER_FOLDER)
    cpu_plan = Plan(target=Target(), env=env, rewrites=rewrites)
    return planned_environment(cpu_plan, _with_compiler()) | {"LAUNCH_CHECKS": "{}"}


def _sizes_and_times(path: Path) -> object:
    """Identifies a file or folder without reading it. Hashing a model's weights would take longer than the check."""
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()]


def _cache_keys(requests: Sequence[Request], home: Home) -> list[str]:
    """For each request, a digest of everything that its outcome depends on."""
    digests, stamp = Digests(home), cache(lambda name: digest_of(_sizes_and_times(Path(name))))
    launcher_code = digests.of(Path(__file__).parents[1], ".py")
    packages = inspect_software(LANE_COMMAND, _with_compiler()).packages
    compiler = {name: version for name, version in packages.items() if "jax" in name}

    def key_of(request: Request) -> str:
        call = [launcher_code, compiler, unstructure(request.call), request.plan.env, request.plan.rewrites]
        lanes = [
            [list(map(digests.of, lane_files(lane).values())), lane_versions(lane)]
            for lane in sorted(request.call.lanes.values())
        ]
        return digest_of([call, lanes, list(map(stamp, request.files))])[:32]

    return list(map(key_of, requests))


def rehearse(requests: Sequence[Request], home: Home, announce: Callable[[int], None]) -> list[Outcome]:
    """The outcome of each request. `announce` is called with the number that are not cached, if there are any."""
    if not requests:
        return []
    keys, outcomes = _cache_keys(requests, home), {}
    for key in set(keys):
        with suppress(OSError, ValueError, BadValue):
            outcomes[key] = read_json(Outcome, home.checks / f"{key}.json")
    missing = {key: request for key, request in zip(keys, requests, strict=True) if key not in outcomes}
    if missing:
        announce(len(missing))
        home.create()
        home.checks.mkdir(exist_ok=True)
        with ThreadPoolExecutor(at_once := _children_at_once()) as pool:
            for from_child in pool.map(_rehearse_in_child, _group_by_child(missing, at_once)):
                outcomes |= from_child
                for key, outcome in from_child.items():
                    if outcome.is_lasting:
                        write_json(home.checks / f"{key}.json", outcome)
    return [outcomes[key] for key in keys]


def _children_at_once() -> int:
    asked = os.environ.get(_JOBS_VARIABLE) or str(min(_MAX_CHILDREN, host.cpu_count()))
    if not (asked.isdecimal() and int(asked)):
        raise LaunchError(f"{_JOBS_VARIABLE} is {asked!r}. Give a whole number of compilers to run at once, as in 2.")
    return int(asked)


def _group_by_child(requests: Mapping[str, Request], at_once: int) -> list[dict[str, Request]]:
    """Divides the requests among child processes.

    Requests with the same plan share a child, so that a function which they have in common is compiled once. The
    largest group is split by lane, to keep `at_once` children busy.
    """
    groups: dict[str, dict[str, Request]] = defaultdict(dict)
    for key, request in requests.items():
        call = request.call
        groups[repr((request.plan.env, request.plan.rewrites, call.card, call.device_count))][key] = request
    longest, *others = sorted(groups.values(), key=len, reverse=True)
    lanes = list(dict.fromkeys(request.task.lane for request in longest.values()))
    shares = ([lanes[index] for index in Shard(part, at_once).of(len(lanes))] for part in range(at_once))
    parts = [{key: longest[key] for key in longest if longest[key].task.lane in share} for share in shares if share]
    return [*parts, *others]


def _rehearse_in_child(requests: Mapping[str, Request]) -> dict[str, Outcome]:
    with tempfile.TemporaryDirectory() as scratch:
        paths, log = {key: Path(scratch, f"{key}.json") for key in requests}, Path(scratch, "log")
        for key, request in requests.items():
            write_json(paths[key], request.call)
        command = [sys.executable, "-P", "-m", "launcher.child.checker", *map(str, paths.values())]
        environment = _environment(next(iter(requests.values())))
        with log.open("wb") as file:
            status = subprocess.call(command, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
        written = {key: path.with_suffix(".out") for key, path in paths.items() if path.with_suffix(".out").exists()}
        outcomes = {key: read_json(Outcome, path) for key, path in written.items()}
        last_lines = " | ".join(tail(log, 3))
    # The first request with no outcome is the one that crashed the child. Those after it get a new child.
    if unanswered := [key for key in requests if key not in outcomes]:
        outcomes[unanswered[0]] = Outcome(
            error=f"the compiler ended with status {status}: {last_lines}", is_lasting=False
        )
    return outcomes | (_rehearse_in_child({key: requests[key] for key in unanswered[1:]}) if unanswered[1:] else {})
