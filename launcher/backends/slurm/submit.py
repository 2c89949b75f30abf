"""Submits one array through submitit, and prints its tasks' job ids.

It is a process of its own, since submitit runs sbatch with no deadline and with the environment of the calling process.
"""

import json
import shlex
import sys
from pathlib import Path
from typing import Any

from submitit import SlurmExecutor
from submitit.core.utils import FailedJobError
from submitit.slurm.slurm import _make_sbatch_string

from .job import work

_PYTHON = f"exec {shlex.quote(sys.executable)} -P"


def script(folder: Path, parameters: dict[str, Any], count: int) -> str:
    """What `submit` would give sbatch. The executor cannot be built where there is no Slurm."""
    command = f"{_PYTHON} -u -m submitit.core._submit {shlex.quote(str(folder))}"
    return _make_sbatch_string(command=command, folder=folder, map_count=count if count > 1 else None, **parameters)


def submit(folder: str, parameters: dict[str, object], home: str, run_id: str, task_ids: list[str]) -> list[str]:
    executor = SlurmExecutor(folder, python=_PYTHON)
    executor.update_parameters(**parameters)
    count = len(task_ids)
    return [job.job_id for job in executor.map_array(work, [home] * count, [run_id] * count, task_ids)]


if __name__ == "__main__":
    try:
        print(json.dumps(submit(**json.loads(Path(sys.argv[1]).read_bytes()))))
    except FailedJobError as error:
        sys.exit(" ".join(str(error).split()))
