import platform
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from ...backends.backend import Backend
from ...backends.registry import choose_backend
from ...base.typed import unstructure
from ...control.planning import PlannedJob, plan_on_chosen_card, raise_refusal, require_prices, require_secrets
from ...plugins import lane_versions
from ...store.home import Home
from ...store.records import RunRecord
from ...store.runs import Run
from ...store.snapshot import take_snapshot
from ..options import cost_option, detach_option, job_arguments, json_option
from ..watch import announce, follow, record_start, stop_requests


@click.command()
@job_arguments
@click.option("--check/--no-check", default=None, help="Compile for the card first. By default on Slurm and Modal.")
@cost_option
@detach_option
@json_option
def run(
    spec: Path, backend: str, check: bool | None, max_cost: float | None, detach: bool, as_json: bool, **choices: Any
) -> int:
    """Run a spec, and wait for it.

    Example: launch run configs/qad.yaml vars.samples=64 --gpu t4:2 --parallel tensor
    """
    chosen, home = choose_backend(backend), Home.find()
    with ExitStack() as stack, ExitStack() as until_recorded:
        # With no cache there is nothing that `gc` could take away, and a bad spec should leave no folder.
        if had_cache := home.cache.is_dir():
            until_recorded.enter_context(home.locked())
        job, record = _planned(spec, chosen, check, max_cost, choices)
        stops = stack.enter_context(stop_requests(detach=detach))
        if not had_cache:
            until_recorded.enter_context(home.locked())
        new = Run.reserve(home)
        with chosen.submitting(new):
            if chosen.is_remote and not all(planned.hit for planned in job.tasks):
                record = replace(record, snapshot=take_snapshot(new, record.tasks, shares_files=chosen.shares_files))
            record_start(new, job.tasks)
            new.publish(record)
            until_recorded.close()
            announce(new, job.tasks, chosen)
        return follow(new, stops, detach=detach, as_json=as_json)


def _planned(
    spec: Path, chosen: Backend, check: bool | None, max_cost: float | None, choices: dict[str, Any]
) -> tuple[PlannedJob, RunRecord]:
    job, gpu = plan_on_chosen_card(spec, backend=chosen, **choices)
    raise_refusal(job.tasks, need_hardware=True)
    require_secrets(job.tasks, chosen)
    if max_cost is not None:
        require_prices(job.tasks, chosen.prices)
    flops = {}
    has_lanes_on_cards = any(each.task.lane and each.plan.target.on_gpu and not each.hit for each in job.tasks)
    if check or (check is None and chosen.is_remote and has_lanes_on_cards):
        from ...control.checking import check_first

        flops = check_first(job, chosen, gpu)
    plans = {id(planned.plan): planned.plan for planned in job.tasks}
    indices = {identity: index for index, identity in enumerate(plans)}
    lanes = {planned.task.lane for planned in job.tasks if planned.task.lane}
    versions = {name: version for lane in sorted(lanes) for name, version in lane_versions(lane).items()}
    return job, RunRecord(
        name=job.name,
        spec=str(spec.absolute()),
        directory=str(Path.cwd()),
        backend=chosen.name,
        site=unstructure(chosen.settings),
        created=time.time(),
        tasks=tuple(planned.task for planned in job.tasks),
        plans=tuple(plans.values()),
        plan_of={planned.task.id: indices[id(planned.plan)] for planned in job.tasks},
        prices=chosen.prices,
        max_cost=max_cost,
        flops=flops,
        versions={"python": platform.python_version(), **versions},
    )
