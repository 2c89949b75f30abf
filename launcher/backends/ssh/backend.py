"""Runs on another machine, whose own local or Slurm backend does the scheduling.

The state folder there is the true one. The one here has the run's record, and copies of what has been asked for.
"""

import os
import re
import subprocess
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from ...base import site
from ...base.errors import BadValue, LaunchError, Refusal
from ...base.files import write_json, write_text
from ...base.typed import structure, unstructure
from ...hardware.target import Target
from ...spec.schema import Resources, Task
from ...store.garbage import Garbage
from ...store.notices import note_cancel, shortage
from ...store.outputs import damage
from ...store.records import Cause, TaskStatus
from ...store.runs import Run
from ...store.unfinished import WorkingPlaces
from ..backend import Activity, Backend, Terminal
from ..claims import claim, is_claimed, still_running, unclaimed
from ..installing import pinned_requirements
from ..polling import Backoff, ThrottledPoll
from ..route import MachineSettings, Route
from . import fetching
from .channel import FarError
from .connection import Unreachable
from .link import Link, ask_agent, link_to
from .messages import SUBMISSION_FILE, Report, Site, latest_submission

_ROUTE_KEYS = tuple(each.name for each in fields(Route))


class SshBackend(Backend):
    settings_type = MachineSettings
    is_remote = True
    shares_files = False

    def __init__(self, name: str, settings: MachineSettings) -> None:
        """`name` is "slurm" for a cluster's login node."""
        super().__init__(name, _checked(settings))
        self._is_cluster = name == "slurm"
        self._throttled = ThrottledPoll(Backoff(shortest=0.1, longest=3, share=0.02))
        self._placed = cache(self._place)
        self._has_asked = self._has_warned = False
        # Whether the statuses here are those of the agent's last report, so that the next may leave those out.
        self._is_current = False

    @property
    def sizes_lanes(self) -> bool:
        return self._is_cluster

    @property
    def _link(self) -> Link:
        route = Route(**{key: getattr(self.settings, key) for key in _ROUTE_KEYS})
        # A cluster's `setup` lines are for its jobs' scripts.
        return link_to(route, (), ("slurm",)) if self._is_cluster else link_to(route, self.settings.setup, ())

    @property
    def host(self) -> str:
        return self._link.connection.host

    @cached_property
    def _site(self) -> Site:
        settings = {key: value for key, value in unstructure(self.settings).items() if key not in _ROUTE_KEYS}
        with site.section("cards") as cards:
            if self._is_cluster:
                return Site("slurm", settings, cards)
            return Site("local", {"containers": settings["containers"]}, cards)

    def _call(self, name: str, **arguments: object) -> Any:
        with self._naming_host():
            return self._link.call(name, self.notify, **arguments)

    @contextmanager
    def _naming_host(self) -> Iterator[None]:
        try:
            yield
        except FarError as error:
            raise type(error)(f"on {self.host}: {error}") from None

    def inherited(self) -> Mapping[str, str]:
        return {}

    def has_secret(self, name: str) -> bool:
        return super().has_secret(name) or bool(self._call("has_variable", variable=name))

    def offered_cards(self) -> list[str]:
        return list(self._call("offered_cards", site=self._site))

    def _place(self, resources: Resources) -> tuple[Target, list[str]]:
        target, notes = self._call("place", site=self._site, resources=resources)
        return structure(Target, target), notes

    def target(self, resources: Resources) -> Target:
        return self._placed(resources)[0]

    def notes(self, resources: Resources) -> list[str]:
        with suppress(Refusal):
            return [f"on {self.host}, {note}" for note in self._placed(resources)[1]]
        return []

    def requests(self, tasks: Sequence[Task]) -> dict[str, str]:
        with suppress(Refusal):
            requests = self._call("requests", site=self._site, tasks=tuple(tasks))
            return {task_id: re.sub("^local:", lambda _: f"{self.host}:", text) for task_id, text in requests.items()}
        return {}

    @contextmanager
    def submitting(self, run: Run) -> Iterator[None]:
        with claim(run):
            if latest_submission(run):
                report = self._report(run, list(run.tasks))
                if report.is_active:
                    raise still_running(run)
                _mirror(run, report)
            yield
            if not all(run.status(task_id).state.is_done for task_id in run.tasks):
                write_text(run.folder / SUBMISSION_FILE, os.urandom(8).hex())
                with self._naming_host():
                    self._submit(run)

    def _submit(self, run: Run) -> None:
        from ...store.snapshot import upgrade_launcher  # `status` and `ls` start sooner without these two.
        from .sending import Shipment

        # The far side runs the run's own copy of the launcher, which has to read what this release has written.
        upgrade_launcher(run)
        shipment, record, has_asked_to_start = Shipment(run), run.record, False
        lanes = {task.lane for task in record.tasks if task.lane}
        on_cards = any(task.lane and task.options.resources.gpu.count for task in record.tasks)
        try:
            cuda = self._call("cuda_version", site=self._site) if on_cards else None
            packages = pinned_requirements(lanes, cuda) if lanes else []
            with self._link.conversation(self.notify) as channel:
                ask_agent(channel, "begin", run_id=run.id)
                shipment.send(channel, self.notify)
                far_record = replace(record, backend=self._site.backend, site=self._site.settings)
                ask_agent(channel, "unpack", record=far_record, snapshot=shipment.snapshot, inputs=shipment.inputs)
                has_asked_to_start = True
                given = {"submission_id": latest_submission(run), "packages": packages, "secrets": _secrets_of(run)}
                for task_id in ask_agent(channel, "start", **given):
                    if run.status(task_id).state.is_done:
                        # Its output there was lost, so it runs again.
                        run.set_status(task_id, TaskStatus())
        except Unreachable as error:
            # After that request the far side goes on by itself, and the first poll that gets through tells how.
            if not has_asked_to_start:
                raise Unreachable(f"{error} Nothing has started. `launch resume {run.id}` sends the rest.") from None
        except BaseException:
            # The agent holds the run's lock until it ends.
            self._link.close()
            raise

    def _report(self, run: Run, task_ids: Collection[str], *, is_whole: bool = True) -> Report:
        given = {"submission_id": latest_submission(run), "task_ids": list(task_ids), "is_whole": is_whole}
        return structure(Report, self._call("report", run_id=run.id, **given))

    def poll(self, run: Run, unfinished: Collection[str]) -> Activity:
        return self._throttled(lambda: self._poll(run, unfinished))

    def _poll(self, run: Run, unfinished: Collection[str]) -> Activity:
        if is_claimed(run):
            return Activity(is_active=True)
        if not self._has_asked and not any(run.status(task_id).state.is_active for task_id in run.tasks):
            # A run that is known to have ended opens with no network.
            return Activity(is_active=False)
        if (submission := latest_submission(run)) is None:
            return Activity(is_active=False, ended=dict.fromkeys(unfinished, (Cause.LOST, "it was never submitted")))
        is_whole, self._has_asked, self._is_current = not self._is_current, True, False
        try:
            report = self._report(run, unfinished, is_whole=is_whole)
        except LaunchError as error:
            return Activity(is_active=bool(unfinished), problem=str(error), is_unknown=True)
        with unclaimed(run) as is_free:
            if not is_free or latest_submission(run) != submission:
                return Activity(is_active=True)
            try:
                _mirror(run, report)
            except OSError as error:
                if (full := shortage(error, run.folder)) is None:
                    raise
                problem = f"they cannot be copied to {run.home.path}. {full.why}"
                return Activity(is_active=bool(unfinished), problem=problem, is_unknown=True)
        self._is_current = True
        ended = dict.fromkeys(unfinished, (Cause.LOST, report.failure)) if report.failure else {}
        return Activity(is_active=report.is_active, ended=ended, problem=report.problem)

    def cancel(self, run: Run) -> None:
        # A submission under way is cancelled at a later call, when it has arrived.
        if not is_claimed(run):
            self._cancel(run, None)
            note_cancel(run)

    def cancel_tasks(self, run: Run, task_ids: Collection[str]) -> None:
        if is_claimed(run):
            raise LaunchError(f"run {run.id} is still being sent to {self.host}. Try again in a moment.")
        self._cancel(run, list(task_ids))

    def _cancel(self, run: Run, task_ids: list[str] | None) -> None:
        try:
            self._call("cancel", run_id=run.id, task_ids=task_ids)
            self._has_asked = True
        except Unreachable as error:
            raise Unreachable(f"run {run.id} may go on, since {error} Then run `launch cancel {run.id}`.") from None

    def has_strays(self, run: Run) -> bool:
        with suppress(Unreachable):
            return bool(self._call("has_strays", run_id=run.id))
        return False

    def fetch_logs(self, run: Run, task_ids: Collection[str]) -> None:
        if not (statuses := fetching.incomplete_logs(run, task_ids)):
            return
        try:
            with self._naming_host(), self._link.conversation(self.notify) as channel:
                fetching.fetch_logs(channel, run, statuses)
            self._has_warned = False
        except Unreachable as error:
            if not self._has_warned:
                self.notify(f"warning: the logs here may lack their ends: {error}")
            self._has_warned = True

    def fetch_output(self, run: Run, status: TaskStatus) -> None:
        if status.output and damage(run, status):
            with self._naming_host(), self._link.conversation(self.notify) as channel:
                fetching.fetch_output(channel, run, status)

    def fetch_unfinished(self, run: Run, task_id: str, status: TaskStatus) -> None:
        with self._naming_host(), self._link.conversation(self.notify) as channel:
            fetching.fetch_unfinished(channel, run, task_id, WorkingPlaces(run, task_id).own)

    def remove_run(self, run: Run) -> None:
        if latest_submission(run):
            self._call("remove_run", run_id=run.id)

    def collect_garbage(
        self, runs: Sequence[Run], ended: Collection[str], notify: Callable[[str], None], *, dry_run: bool
    ) -> list[Garbage]:
        if not (sent := [run.id for run in runs if latest_submission(run)]):
            return []
        self.notify = notify
        removed = self._call("collect_garbage", going=sent, dry_run=dry_run)
        notify(f"note: {sum(size for _, size in removed) / 2**20:.1f} MiB of this is on {self.host}.")
        return [Garbage(Path(f"{self.host}:{path}"), size) for path, size in removed]

    def open_terminal(self, terminal: Terminal) -> int:
        secrets = _secrets_of(Run.at(terminal.home, terminal.run)) if terminal.run else {}
        script = self._call("offer_terminal", site=self._site, terminal=terminal, secrets=secrets)
        return subprocess.call(self._link.connection.command(f"sh {script}", "-t" if os.isatty(0) else "-T"))


def _checked(settings: MachineSettings) -> MachineSettings:
    """With the path of `ssh_config` made absolute, since the run's record keeps it."""
    if not (host := settings.host) or host.removeprefix("ssh://")[:1] in ("", "-") or host.split() != [host]:
        raise BadValue(("host",), "name the machine as you would to ssh, as in gpu-box or me@gpu.example.org.")
    if settings.ssh_config is None:
        return settings
    site_file = site.find()
    path = (site_file.parent if site_file else Path.cwd()) / os.path.expanduser(settings.ssh_config)  # noqa: PTH111
    return replace(settings, ssh_config=str(path))


def _secrets_of(run: Run) -> dict[str, str]:
    return {name: os.environ[name] for name in run.secrets if os.environ.get(name)}


def _mirror(run: Run, report: Report) -> None:
    for task_id, status in report.statuses.items():
        # Another process may have copied a later report already.
        if status != (here := run.status(task_id)) and (here.state.is_active or not status.state.is_active):
            run.set_status(task_id, status)
    for task_id, progress in report.progress.items():
        run.task_folder(task_id).mkdir(exist_ok=True)
        write_json(run.progress_file(task_id), progress)
