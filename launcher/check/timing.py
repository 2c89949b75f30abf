"""How long a task will take: as long as the same one did, or else by its operations."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from statistics import median

from ..base.errors import LaunchError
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
# To start, load and compile.
_FIXED_SECONDS = 40
_SHARE_OF_PEAK = 0.35
_CPU_FLOPS = 4e10


@dataclass(frozen=True)
class Timing:
    seconds: float
    basis: str


def _hardware(task: Task, target: Target) -> tuple[object, ...]:
    cards = tuple(card_id(card) or card.name for card in target.real_cards)
    return cards, target.on_gpu, task.options.resources.nodes, task.options.resources.parallel


def _identities(tasks: Mapping[str, Task]) -> dict[str, str]:
    """By task id, what it computes, whatever the steps are called."""
    found: dict[str, str] = {}
    for task in tasks.values():
        before = {step: found[task_id] for step, task_id in task.inputs.items()}
        share = task.shard.count if task.shard else len(task.merges) and "merge"
        found[task.id] = digest_of([task.lane, fill_outputs([task.settings, task.command], before), share])
    return found


class History:
    def __init__(self, home: Home, tasks: Mapping[str, Task]) -> None:
        self._identities = _identities(tasks)
        self._seconds: dict[object, list[float]] = {}
        # Each task's operations and seconds, by lane.
        self._work: dict[object, list[tuple[float, float]]] = {}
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
                    self._work.setdefault((task.lane, hardware), []).append((flops, status.seconds))

    def timing(self, task: Task, target: Target, flops: float | None) -> Timing | None:
        hardware = _hardware(task, target)
        if seconds := self._seconds.get((self._identities[task.id], hardware)):
            return Timing(median(seconds), PAST_RUNS)
        if flops is None:
            return None
        done, taken = max(self._work.get((task.lane, hardware), [(0, 0)]))
        # A short run says little about the rate.
        if taken > 2 * _FIXED_SECONDS:
            return Timing(_FIXED_SECONDS + (taken - _FIXED_SECONDS) * flops / done, PAST_RUNS)
        resources = task.options.resources
        rate = _CPU_FLOPS * (resources.cpus or 1)
        if target.on_gpu:
            peaks = [card.tflops for device in target.cards[:1] for card in find_cards(device.name) if card.tflops]
            if not peaks:
                return None
            rate = _SHARE_OF_PEAK * peaks[0] * 1e12 * target.device_count * resources.nodes
        return Timing(_FIXED_SECONDS + flops / rate, ROUGH)
