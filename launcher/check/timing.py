"""Estimates how long a task will take, from past runs of the same task or else from its count of operations."""

from collections.abc import Mapping
from contextlib import suppress
from statistics import median

from ..base.errors import LaunchError
from ..base.frozen import frozen
from ..hardware.catalog import find_cards
from ..hardware.target import Target, card_id
from ..spec.schema import Task, fill_outputs
from ..store.digests import digest_of
from ..store.home import Home
from ..store.records import State
from ..store.runs import Run, run_ids

PAST_RUNS = "past runs"
ROUGH = "rough"

_RUNS_READ = 50
# What any task takes to start, load its inputs and compile.
_FIXED_SECONDS = 40
_FRACTION_OF_PEAK_FLOPS = 0.35
_CPU_FLOPS = 4e10


@frozen
class Timing:
    seconds: float
    basis: str


def _hardware(task: Task, target: Target) -> tuple[object, ...]:
    """A key that is equal for tasks that run on the same kind and layout of hardware."""
    cards = tuple(card_id(card) or card.name for card in target.real_cards)
    return cards, target.on_gpu, task.options.resources.nodes, task.options.resources.parallel


def _identities(tasks: Mapping[str, Task]) -> dict[str, str]:
    """By task id, a digest of what the task computes. It does not depend on the names of the steps."""
    identities: dict[str, str] = {}
    for task in tasks.values():
        inputs = {step: identities[task_id] for step, task_id in task.inputs.items()}
        inputs |= {name: digest_of(list(map(identities.get, each.tasks))) for name, each in task.gathers.items()}
        sharding = task.shard.count if task.shard else len(task.merges) and "merge"
        identities[task.id] = digest_of([task.lane, fill_outputs([task.settings, task.command], inputs), sharding])
    return identities


class History:
    """The times that tasks took in the most recent runs."""

    def __init__(self, home: Home, tasks: Mapping[str, Task]) -> None:
        self._identities = _identities(tasks)
        # By a task's identity and hardware.
        self._seconds: dict[object, list[float]] = {}
        # By lane and hardware.
        self._flops_and_seconds: dict[object, list[tuple[float, float]]] = {}
        for run_id in run_ids(home)[-_RUNS_READ:]:
            with suppress(LaunchError, OSError):
                self._read(Run(home, run_id))

    def _read(self, run: Run) -> None:
        identities, wanted = _identities(run.tasks), set(self._identities.values())
        for task in run.record.tasks:
            if identities[task.id] not in wanted and task.id not in run.record.flops:
                continue
            status = run.status(task.id)
            if status.state == State.SUCCEEDED and status.plan and status.seconds:
                hardware = _hardware(task, status.plan.target)
                self._seconds.setdefault((identities[task.id], hardware), []).append(status.seconds)
                if flops := run.record.flops.get(task.id):
                    self._flops_and_seconds.setdefault((task.lane, hardware), []).append((flops, status.seconds))

    def timing(self, task: Task, target: Target, flops: float | None) -> Timing | None:
        hardware = _hardware(task, target)
        if seconds := self._seconds.get((self._identities[task.id], hardware)):
            return Timing(median(seconds), PAST_RUNS)
        if flops is None:
            return None
        past_flops, past_seconds = max(self._flops_and_seconds.get((task.lane, hardware), [(0, 0)]))
        # A short task is mostly start-up, and says little about the rate.
        if past_seconds > 2 * _FIXED_SECONDS:
            return Timing(_FIXED_SECONDS + (past_seconds - _FIXED_SECONDS) * flops / past_flops, PAST_RUNS)
        resources = task.options.resources
        rate = _CPU_FLOPS * (resources.cpus or 1)
        if target.on_gpu:
            peaks = [card.tflops for device in target.cards[:1] for card in find_cards(device.name) if card.tflops]
            if not peaks:
                return None
            rate = _FRACTION_OF_PEAK_FLOPS * peaks[0] * 1e12 * target.device_count * resources.nodes
        return Timing(_FIXED_SECONDS + flops / rate, ROUGH)
