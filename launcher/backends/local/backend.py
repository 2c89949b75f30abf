"""This machine. Each run has a supervisor in a session of its own, so it does not depend on the terminal."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from ...base.errors import Refusal
from ...base.frozen import frozen_kw_only
from ...base.processes import start_detached
from ...hardware.device import Device
from ...hardware.probes import probe
from ...hardware.target import Target, card_id, catalog_target, choose_target
from ...software.containers import Engine
from ...spec.schema import Resources, Task
from ...store.notices import note_cancel, note_task_cancels
from ...store.runs import Run
from ...worker.processes import fork
from ..backend import Activity, Backend, Terminal
from ..claims import claim, is_claimed
from .cancelling import Cancellation
from .machine import Machine
from .marks import processes_of


@frozen_kw_only
class Settings:
    # What runs a step's `image`. By default, the first engine that is installed.
    containers: Engine | None = None


class LocalBackend(Backend):
    settings_type = Settings
    # Only the `launch` command sets this. A fork of a user's program would keep all its memory and its files' buffers.
    may_fork = False
    _has_loaded_driver = False
    _cancellation: Cancellation | None = None

    @cached_property
    def _devices(self) -> tuple[Device, ...]:
        devices = probe(os.environ)
        self._has_loaded_driver = bool(devices)
        return devices

    @cached_property
    def _machine(self) -> Machine:
        return Machine.here()

    def offered_cards(self) -> list[str]:
        return [card_id(device) or device.name.lower() for device in self._devices]

    def target(self, resources: Resources) -> Target:
        if resources.nodes > 1:
            raise Refusal(f"the job asks for {resources.nodes} nodes, and a local run has one. Set resources.nodes=1.")
        devices = self._devices if resources.gpu.count else ()
        return choose_target(resources.gpu, devices, cpu_fallback=resources.cpu_fallback)

    def requests(self, tasks: Sequence[Task]) -> dict[str, str]:
        by_resources = {resources: self._request(resources) for resources in {task.options.resources for task in tasks}}
        return {task.id: by_resources[task.options.resources] for task in tasks}

    def _request(self, resources: Resources) -> str:
        try:
            target = self.target(resources)
        except Refusal:
            target = catalog_target(resources.gpu)
        share = self._machine.share(resources, cpu_fallback=target.cpu_fallback)
        parts = [f"{share.cpus:g} of {self._machine.cpus} CPUs"]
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
        with claim(run) as lock:
            yield
            if all(run.status(task_id).state.is_done for task_id in run.tasks):
                return
            # The supervisor and its workers inherit the lock, so it is held for exactly as long as any of them lives.
            with (run.folder / "supervisor.log").open("ab") as log:
                # A fork saves starting Python again. It is not safe beside other threads, or once a driver is loaded.
                is_alone = len(os.listdir("/proc/self/task")) == 1  # noqa: PTH208
                if self.may_fork and is_alone and not self._has_loaded_driver:
                    # The worker takes 15 ms to import, which `status` and `plan` are spared.
                    from .supervisor import become_supervisor

                    fork(lambda: become_supervisor(run, log.fileno(), lock.fileno()))
                    return
                arguments = [f"{__package__}.supervisor", str(run.home.path), run.id]
                start_detached(arguments, str(run.directory), log, pass_fds=[lock.fileno()])

    def poll(self, run: Run, unfinished: Collection[str]) -> Activity:
        is_active = is_claimed(run) or (self._cancellation is not None and self.has_strays(run))
        if not is_active:
            self._cancellation = None
        return Activity(is_active=is_active)

    def has_strays(self, run: Run) -> bool:
        return bool(processes_of(run))

    def cancel(self, run: Run) -> None:
        note_cancel(run)
        self._cancellation = self._cancellation or Cancellation(run)
        self._cancellation.advance()

    def open_terminal(self, terminal: Terminal) -> int:
        from ..terminal import become_shell  # It imports the worker, which `status` and `plan` are spared.

        self.target(terminal.resources)
        become_shell(terminal, self.notify, is_allocated=False)

    def cancel_tasks(self, run: Run, task_ids: Collection[str]) -> None:
        note_task_cancels(run, task_ids)
