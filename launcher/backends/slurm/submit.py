"""Writing a job's script, and handing it to sbatch."""

import os
import re
import select
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ...base.files import write_json, write_text
from ...store.runs import Run
from . import commands
from .commands import SlurmError
from .records import Records
from .reply import read_job_id

# The names of the limits on submitted jobs. The line that follows them is the same for limits on time and size.
_SUBMIT_LIMIT = re.compile(r"\w*(?:MaxSubmitJob|GrpSubmitJob)\w*")
# At MaxJobCount sbatch says this, and would go on trying for two minutes.
_QUEUE_FULL = re.compile(r"Slurm (?:job queue full|temporarily unable to accept job), sleeping and retrying")


class NoRoom(SlurmError):
    """Slurm takes no more jobs until some have ended."""


def script(folder: Path, batch: str, parameters: Mapping[str, object], count: int) -> str:
    """For the run in `folder`. `parameters` are submitit's."""
    from submitit.slurm.slurm import _make_sbatch_string  # submitit is an extra, and takes 60 ms to import.

    command = "exec " + shlex.join([sys.executable, "-P", "-u", "-m", f"{__package__}.job", str(folder), batch])
    given = {**parameters, "map_count": count if count > 1 else None}
    text: str = _make_sbatch_string(command=command, folder=folder / "slurm", **given)  # type: ignore[arg-type]
    return text


def ids_of_batch(array_id: str, task_ids: Sequence[str]) -> dict[str, str]:
    """By task id, as squeue prints them. A batch of one task is a plain job."""
    if len(task_ids) == 1:
        return {task_ids[0]: array_id}
    return {task_id: f"{array_id}_{index}" for index, task_id in enumerate(task_ids)}


def submit(
    run: Run, batch: str, task_ids: Sequence[str], parameters: Mapping[str, object], locks: Sequence[int]
) -> str:
    """Queues the tasks as one array, and returns its id.

    sbatch inherits the `locks`. If this process is killed, they still say that a job may be about to appear.
    """
    records = Records(run)
    write_json(records.tasks_file(batch), list(task_ids))
    write_text(records.script(batch), script(run.folder, batch, parameters, len(task_ids)))
    name = f"sbatch for {task_ids[0]}"
    status, output, errors = _sbatch(records.script(batch), locks, name)
    if status and (limit := _SUBMIT_LIMIT.search(output + errors) or _QUEUE_FULL.search(errors)):
        records.tasks_file(batch).unlink()
        records.script(batch).unlink()
        raise NoRoom(limit[0] if limit.re is _SUBMIT_LIMIT else "the cluster's queue is full")
    if status:
        raise SlurmError(f"{name} exited with status {status}: {' '.join((errors + output).split())}")
    return read_job_id(output)


def _sbatch(path: Path, locks: Sequence[int], name: str) -> tuple[int, str, str]:
    """Its exit status, output and errors. It is ended as soon as it says that the queue is full."""
    if not shutil.which("sbatch"):
        raise SlurmError("sbatch is not on PATH. Run launch on the cluster's login node.")
    deadline = time.monotonic() + commands.TIMEOUT_SECONDS
    with subprocess.Popen(
        ["sbatch", path],
        env=_environment(),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        pass_fds=locks,
        process_group=0,
    ) as process:
        output, errors = (stream.fileno() for stream in (process.stdout, process.stderr) if stream)
        texts, still_open = {output: "", errors: ""}, [output, errors]
        try:
            while process.poll() is not None or not _QUEUE_FULL.search(texts[errors]):
                # Something that a site's wrapper has started may keep the pipes open.
                has_ended = process.poll() is not None
                ready = select.select(still_open, [], [], 0 if has_ended else 0.01)[0]
                for descriptor in ready:
                    texts[descriptor] += (chunk := os.read(descriptor, 65536)).decode(errors="replace")
                    if not chunk:
                        still_open.remove(descriptor)
                if has_ended and not ready:
                    break
                if time.monotonic() >= deadline:
                    raise SlurmError(f"{name} did not answer in {commands.TIMEOUT_SECONDS:g} seconds")
        finally:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    return process.returncode, texts[output], texts[errors]


def _environment() -> dict[str, str]:
    """Each job's set-up adds to the search paths, so they would grow with every wave."""
    return {
        name: os.pathsep.join(dict.fromkeys(value.split(os.pathsep))) if name.endswith("PATH") else value
        for name, value in commands.submit_environment().items()
    }
