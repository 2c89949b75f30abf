import time
from pathlib import Path
from typing import Any

import click

from ..backends import load_backend
from ..store.home import Home
from ..store.records import RunRecord
from ..store.runs import Run
from .options import detach_option, job_arguments, json_option
from .planning import plan_spec, raise_refusal
from .watch import announce, follow, record_start, stop_requests


@click.command()
@job_arguments
@detach_option
@json_option
def run(spec: Path, backend: str, detach: bool, as_json: bool, **choices: Any) -> int:
    """Run a spec, and wait for it.

    Example: launch run configs/qad.yaml vars.samples=64 --gpu t4:2 --parallel tensor
    """
    chosen = load_backend(backend)
    job = plan_spec(spec, backend=chosen, **choices)
    raise_refusal(job.tasks, need_hardware=True)
    record = RunRecord(
        name=job.name,
        spec=str(spec.absolute()),
        directory=str(Path.cwd()),
        backend=backend,
        created=time.time(),
        tasks=tuple(planned.task for planned in job.tasks),
    )
    with stop_requests(detach=detach) as stops:
        new = Run.reserve(Home.find())
        with chosen.submitting(new):
            record_start(new, job.tasks)
            new.publish(record)
            announce(new, job.tasks, chosen)
        return follow(new, stops, detach=detach, as_json=as_json)
