"""Gives each task of a job a verdict, with its time, its cost and, if it does not fit, the ways to make it fit."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ..backends.backend import Backend
from ..base.errors import Refusal
from ..hardware import host
from ..hardware.catalog import cards
from ..hardware.memory import MIB, room_bytes, with_margin
from ..hardware.target import GpuRequest, card_id, catalog_target
from ..plugins import load_lane
from ..protocol import Outcome
from ..rules.here import plan_here, task_software
from ..rules.plan import Plan
from ..spec.schema import Parallel, Task
from ..store.costs import hourly_price
from ..store.home import Home
from .rehearsing import Request, rehearse, request_for
from .timing import History
from .verdict import Verdict, judge, overrides

_MAX_CARDS = 8
_MAX_CARDS_SUGGESTED = 3
_COMMON_CARDS = ("t4", "l4", "a100-40gb", "l40s", "a100-80gb", "h100-sxm", "h200", "b200")


class Checker:
    """`announce` is called with the number of rehearsals that are not cached, before they start."""

    def __init__(self, tasks: Sequence[Task], backend: Backend, home: Home, announce: Callable[[int], None]) -> None:
        self._tasks = {task.id: task for task in tasks}
        self._backend, self._home, self._announce = backend, home, announce

    def check(self, plans: Mapping[str, Plan], *, advises: bool = True) -> dict[str, Verdict]:
        """The verdict on each task in `plans`, by task id.

        A task that does not fit is always told of lower memory settings that would. With `advises`, more cards and
        larger cards are tried too, which takes more compiling.
        """
        verdicts, requests = {}, {}
        for task_id, plan in plans.items():
            task = self._tasks[task_id]
            if plan.refusals:
                why = f"the rule {plan.refusals[0].id!r} refuses it: {plan.refusals[0].why}"
                verdicts[task_id] = Verdict(basis="compiled", compiles=False, reason=why)
            elif task.lane is None or load_lane(task.lane).rehearse is None:
                what = f"the lane {task.lane} offers no programs" if task.lane else "it is a command"
                verdicts[task_id] = Verdict(reason=f"not checked: {what}.")
            elif task.merges:
                verdicts[task_id] = Verdict(basis="compiled", compiles=True, fits=True, peak_mib=0, flops=0)
            else:
                requests[task_id] = self._request(task, plan)
        outcomes = dict(zip(requests, rehearse([*requests.values()], self._home, self._announce), strict=True))
        for task_id, request in requests.items():
            verdicts[task_id] = judge(request, outcomes[task_id], self._host_limit_mib(request.task))
        if advises:
            failing = [task_id for task_id in requests if not verdicts[task_id].is_ok]
            too_large = {task_id: requests[task_id] for task_id in failing if outcomes[task_id].held_bytes}
            for task_id, remedies in self._remedies(too_large, outcomes).items():
                verdicts[task_id] = replace(verdicts[task_id], remedies=(*verdicts[task_id].remedies, *remedies))
        history = History(self._home, self._tasks)
        return {task_id: self._priced(task_id, plan, verdicts[task_id], history) for task_id, plan in plans.items()}

    def _request(self, task: Task, plan: Plan) -> Request:
        return request_for(task, plan, self._tasks, self._backend.inherited())

    def _host_limit_mib(self, task: Task) -> int | None:
        memory = task.options.resources.memory
        return memory.mib if memory else None if self._backend.is_remote else host.memory_mib()

    def _priced(self, task_id: str, plan: Plan, verdict: Verdict, history: History) -> Verdict:
        """The verdict with the task's expected time and cost added, where they can be estimated."""
        task = self._tasks[task_id]
        if not verdict.is_ok or (timing := history.timing(task, plan.target, verdict.flops)) is None:
            return verdict
        price = hourly_price(self._backend.prices, task.options.resources, plan.target)
        cost = None if price is None else price * timing.seconds / 3600
        return replace(verdict, seconds=timing.seconds, time_basis=timing.basis, cost=cost)

    def _remedies(self, requests: Mapping[str, Request], outcomes: Mapping[str, Outcome]) -> dict[str, list[str]]:
        """For each task that does not fit, the flags for more cards or larger cards on which it would."""
        tensor_parallel = {}
        for task_id, request in requests.items():
            if not outcomes[task_id].remedy and (wider := self._on_more_cards(request, outcomes[task_id])):
                tensor_parallel[task_id] = wider
        remedies: dict[str, list[str]] = {task_id: [] for task_id in requests}
        wider_outcomes = rehearse([*tensor_parallel.values()], self._home, self._announce)
        for task_id, outcome in zip(tensor_parallel, wider_outcomes, strict=True):
            if outcome.remedy is not None:
                task = tensor_parallel[task_id].task
                flags = f"--gpu {task.options.resources.gpu} --parallel tensor"
                remedies[task_id].append(" ".join([*overrides(task.step, outcome.remedy), flags]))
        for task_id, request in requests.items():
            if larger := self._larger_cards(request, outcomes[task_id]):
                remedies[task_id].append(f"by its memory, --gpu {' or '.join(larger)}")
        return remedies

    def _on_more_cards(self, request: Request, outcome: Outcome) -> Request | None:
        """The same task, tensor-parallel over the fewest cards of its kind that have room for its arrays."""
        task, room = request.task, request.call.memory_bytes
        resources, name = task.options.resources, card_id(request.plan.target.cards[0])
        shares = resources.gpu.count if resources.parallel in (Parallel.TENSOR, Parallel.FSDP) else 1
        # Round up to a power of two, with 30% extra because some arrays are replicated and not split.
        count = 2 ** max(1, math.ceil(math.log2(max(1, 1.3 * shares * outcome.least_bytes / (room or 1)))))
        count = max(count, 2 * shares, resources.gpu.count)
        if name is None or resources.nodes > 1 or count > _MAX_CARDS:
            return None
        gpu, inherited = GpuRequest(name, count), self._backend.inherited()
        options = replace(task.options, resources=replace(resources, gpu=gpu, parallel=Parallel.TENSOR))
        task, target = replace(task, options=options), catalog_target(gpu)
        wider = self._request(task, plan_here(options, target, task_software(task, target, inherited), inherited))
        return replace(wider, call=replace(wider.call, known_scratch_bytes=outcome.peak_bytes - outcome.held_bytes))

    def _larger_cards(self, request: Request, outcome: Outcome) -> list[str]:
        """The smallest cards on offer whose memory is enough. The task is not compiled for them."""
        try:
            offered = self._backend.offered_cards() if self._backend.is_remote else []
        except Refusal:
            offered = []
        count = request.task.options.resources.gpu.count
        candidates = [card for card in cards() if card.id in (offered or _COMMON_CARDS)]
        rooms = {card.id: room_bytes(card.device, count, {}) or 0 for card in candidates}
        needed = max(with_margin(outcome.peak_bytes), (request.call.memory_bytes or 0) + MIB)
        enough = sorted((name for name in rooms if rooms[name] >= needed), key=rooms.__getitem__)
        if (gpu := request.task.options.resources.gpu).share < 1 and gpu.card in enough:
            enough.sort(key=gpu.card.__ne__)
        return [str(GpuRequest(name, count)) for name in enough[:_MAX_CARDS_SUGGESTED]]
