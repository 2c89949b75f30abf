"""`launch doctor --on SITE`: runs one tiny job there as `launch run` would, and then removes every trace of it.

The run has a state folder of its own inside the user's, so that it tries the same file system and no verb lists it.
"""

import json
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from pathlib import Path

from ..backends import Backend
from ..backends.registry import choose_backend
from ..base import site
from ..base.errors import LaunchError, Refusal
from ..base.files import try_lock
from ..base.logs import tail
from ..base.typed import structure
from ..base.units import Duration
from ..doctor import on_node
from ..doctor.finding import Finding, Verdict
from ..doctor.site_findings import card_finding, node_findings
from ..hardware.target import GpuRequest, UnknownCard
from ..spec.schema import Resources
from ..store.git import git
from ..store.home import Home
from ..store.records import Cause, State, TaskStatus
from ..store.runs import Run, run_ids
from .handle import RunHandle
from .requests import JobRequest, Notify
from .submitting import submit

_STEP = "doctor"
_DEFAULT_ENDPOINT = "https://huggingface.co"
_CLEANING_SECONDS = 120


class _OutOfTime(KeyboardInterrupt):
    """A backend takes back a submission that is interrupted, as by Ctrl-C."""


def examine_site(name: str, gpu: GpuRequest, limit: Duration, notify: Notify) -> list[Finding]:
    backend, shared = choose_backend(name, notify), Home.find()
    try:
        backend.target(Resources(gpu=gpu))
    except UnknownCard as error:
        raise LaunchError(f"--gpu: {error}") from None
    except Refusal as error:
        return [Finding("job", Verdict.PROBLEM, str(error))]
    was_there = shared.path.exists()
    shared.path.mkdir(parents=True, exist_ok=True)
    home = Home(Path(tempfile.mkdtemp(prefix="doctor-", dir=shared.path)))
    try:
        findings = _run_job(name, backend, gpu, home, limit, notify)
    finally:
        if left_behind := _clean_up(home, notify):
            notify(f"warning: {left_behind}")
        if not was_there:
            with suppress(OSError):
                shared.path.rmdir()
    return findings + ([Finding("cleaning up", Verdict.PROBLEM, left_behind)] if left_behind else [])


def _run_job(
    name: str, backend: Backend, gpu: GpuRequest, home: Home, limit: Duration, notify: Notify
) -> list[Finding]:
    endpoint, lock = os.environ.get("HF_ENDPOINT") or _DEFAULT_ENDPOINT, home.path / "held.lock"
    python, arguments = (sys.executable, [endpoint, str(lock)]) if backend.shares_files else ("python", [endpoint])
    step = {"command": [python, "-P", "-m", on_node.__name__, *arguments], "code": []}
    # With the fallback, a job that gets no card still reports on everything else.
    resources = {"gpu": str(gpu), "cpu_fallback": True, "time": "2m", "grace": "1s"}
    spec = {"name": _STEP, "resources": resources, "retry": {"lost": 0, "timeout": 0}, "steps": {_STEP: step}}
    handle = None
    with ExitStack() as stack:
        try:
            if held := try_lock(lock):
                stack.enter_context(held)
        except LaunchError as error:
            return [Finding("locks", Verdict.PROBLEM, str(error))]
        try:
            with _time_limit(limit.seconds), _in_empty_project(home):
                Path("doctor.yaml").write_text(json.dumps(spec))
                handle = submit(JobRequest(spec=Path("doctor.yaml"), on=name), notify, check=False, notifies=False)
                for _ in handle.watch():
                    pass
                if handle.state != State.SUCCEEDED:
                    return [_failure(handle)]
        except _OutOfTime:
            return [_lateness(handle.statuses[_STEP] if handle else None, limit)]
        except LaunchError as error:
            return [Finding("job", Verdict.PROBLEM, str(error))]
    status = handle.statuses[_STEP]
    seen, waited = structure(on_node.Observations, status.metrics), (status.started or 0) - handle.run.record.created
    return [
        Finding("job", Verdict.OK, f"it ran on {seen.host}, {max(0, waited):.0f} s after it was submitted"),
        *node_findings(seen, endpoint, home.path.parent if backend.shares_files else None),
        *([card_finding(gpu, status.plan.target)] if status.plan else []),
    ]


def _lateness(status: TaskStatus | None, limit: Duration) -> Finding:
    doing = f"{status.state}{f' ({status.detail})' if status.detail else ''}" if status else "being submitted"
    fix = "Allow more with --timeout, or try a card or a partition that is less busy."
    return Finding("job", Verdict.PROBLEM, f"it was still {doing} after {limit}, and was cancelled. {fix}")


def _failure(handle: RunHandle) -> Finding:
    run, status = handle.run, handle.statuses[_STEP]
    handle.backend.fetch_logs(run, [_STEP])
    # A job that ends before its worker has started leaves only the scheduler's own output.
    logs = [path for path in (run.log(_STEP), *run.folder.glob(f"{handle.backend.name}/*.out")) if path.exists()]
    last_lines = next(filter(None, (" | ".join(tail(path, 3)) for path in logs)), "")
    what = f"{status.detail or status.state}{f' (its last lines: {last_lines})' if last_lines else ''}"
    if status.cause != Cause.LOST or status.attempts or not handle.backend.shares_files:
        fix = status.diagnosis.fix if status.diagnosis else "Check the site's settings."
        return Finding("job", Verdict.PROBLEM, f"it failed: {what}. {fix}")
    if not logs:
        fix = "Set LAUNCH_HOME to a folder that the nodes can write to, under the same path."
        return Finding(
            "shared folder", Verdict.PROBLEM, f"the job wrote nothing in {run.home.path.parent}: {what}. {fix}"
        )
    fix = f"Check the site's `setup` lines, and that the nodes have {sys.executable}."
    return Finding("python", Verdict.PROBLEM, f"the job ended before its worker started: {what}. {fix}")


def _clean_up(home: Home, notify: Notify) -> str | None:
    """Returns what is left, if the job could not be stopped or its files removed."""
    try:
        with _time_limit(_CLEANING_SECONDS):
            for run_id in run_ids(home):
                handle = RunHandle(Run(home, run_id), notify)
                handle.cancel()
                handle.backend.remove_run(handle.run)
        shutil.rmtree(home.path)
    except (_OutOfTime, LaunchError, OSError) as error:
        return (
            f"the job may be left behind ({str(error) or 'the site did not answer in time'}). "
            f"With LAUNCH_HOME={home.path}, run `launch cancel` and `launch gc --older-than 1s`. Then delete it."
        )
    return None


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Interrupts the block when the time is up. SIGTERM and a hang-up end it as Ctrl-C does."""

    def interrupt(number: int, frame: object) -> None:
        raise _OutOfTime if number == signal.SIGALRM else KeyboardInterrupt

    with ExitStack() as stack:
        for number in (signal.SIGALRM, signal.SIGTERM, signal.SIGHUP):
            if number == signal.SIGALRM or signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, interrupt))
        signal.setitimer(signal.ITIMER_REAL, seconds)
        stack.callback(signal.setitimer, signal.ITIMER_REAL, 0)
        yield


@contextmanager
def _in_empty_project(home: Home) -> Iterator[None]:
    """Keeps the user's site file, but leaves their code out of the job's snapshot."""
    before = dict(os.environ)
    os.environ.update({"LAUNCH_HOME": str(home.path), site.VARIABLE: str(site.find() or os.devnull)})
    try:
        with tempfile.TemporaryDirectory() as project, chdir(project):
            # The temporary folder may itself be inside a repository.
            git(Path(project), "init", "--quiet", "--template=")
            yield
    finally:
        os.environ.clear()
        os.environ.update(before)
