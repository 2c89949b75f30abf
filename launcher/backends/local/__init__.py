"""This machine. Each run has a supervisor in a session of its own, so it does not depend on the terminal."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO

from ...errors import LaunchError, Refusal
from ...hardware.device import Device
from ...hardware.probes import probe
from ...hardware.target import Target, choose_target
from ...spec.schema import Resources
from ...store.files import try_lock
from ...store.runs import Run
from .. import Backend
from .machine import Machine

_CLAIM_TRIES = 20


class LocalBackend(Backend):
    @cached_property
    def _devices(self) -> tuple[Device, ...]:
        return probe(os.environ)

    @cached_property
    def _machine(self) -> Machine:
        return Machine.here()

    def target(self, resources: Resources) -> Target:
        if resources.nodes > 1:
            raise Refusal(f"the job asks for {resources.nodes} nodes, and a local run has one. Set resources.nodes=1.")
        devices = self._devices if resources.gpu.count else ()
        return choose_target(resources.gpu, devices, cpu_fallback=resources.cpu_fallback)

    def request(self, resources: Resources, target: Target) -> str:
        share = self._machine.share(resources, cpu_fallback=target.cpu_fallback)
        parts = [f"{share.cpus} of {self._machine.cpus} CPUs"]
        parts += [f"{share.memory_mib} of {self._machine.memory_mib} MiB"] if share.memory_mib else []
        parts += [f"GPUs {resources.gpu}"] if target.on_gpu else []
        parts += [f"at most {resources.time}"] if resources.time else []
        return f"local: {', '.join(parts)}"

    def notes(self, resources: Resources) -> list[str]:
        machine, notes = self._machine, []
        if resources.cpus and resources.cpus > machine.cpus:
            notes.append(f"a task asks for {resources.cpus} CPUs and gets all {machine.cpus} that are here.")
        if resources.memory and resources.memory.mib > machine.memory_mib:
            notes.append(
                f"a task asks for {resources.memory} of memory and gets all {machine.memory_mib} MiB that are here."
            )
        return notes

    @contextmanager
    def submitting(self, run: Run) -> Iterator[None]:
        with _claim(run) as lock:
            run.cancel_request.unlink(missing_ok=True)
            yield
            if all(run.status(task_id).state.is_done for task_id in run.tasks):
                return
            # The supervisor and its workers inherit the lock, so it is held for exactly as long as any of them lives.
            with (run.folder / "supervisor.log").open("ab") as log:
                self._supervisor = subprocess.Popen(
                    [sys.executable, "-P", "-m", f"{__name__}.supervisor", str(run.home.path), run.id],
                    cwd=run.record.directory,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[lock.fileno()],
                    start_new_session=True,
                )

    def is_active(self, run: Run) -> bool:
        if not _lock_path(run).exists():
            return False
        lock = try_lock(_lock_path(run), shared=True)
        if lock is not None:
            lock.close()
        return lock is None

    def cancel(self, run: Run) -> None:
        run.cancel_request.touch()


def _lock_path(run: Run) -> Path:
    return run.folder / "supervisor.lock"


def _claim(run: Run) -> IO[bytes]:
    # `is_active` holds the lock for an instant, so one refusal proves nothing.
    for _ in range(_CLAIM_TRIES):
        if lock := try_lock(_lock_path(run)):
            return lock
        time.sleep(0.02)
    raise LaunchError(
        f"run {run.id} is still running. Follow it with `launch logs -f`, or stop it with `launch cancel`."
    )
