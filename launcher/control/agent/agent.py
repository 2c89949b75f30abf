"""What the SSH backend can ask of the far machine. Each public method is one request."""

import json
import os
import shutil
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...backends.backend import Backend, Terminal
from ...backends.claims import still_running
from ...backends.registry import build_backend
from ...backends.ssh.channel import Channel
from ...backends.ssh.messages import Entry, Report, Site, latest_submission
from ...base import site as site_file
from ...base.errors import LaunchError
from ...base.files import write_json
from ...base.typed import unstructure
from ...hardware.device import Vendor
from ...hardware.probes import probe
from ...hardware.target import Target
from ...software.packages import version_numbers
from ...spec.schema import Resources, Task
from ...store.digests import digest_of
from ...store.home import Home
from ...store.notices import note_cancel, note_task_cancels
from ...store.outputs import damage
from ...store.records import RunRecord, TaskStatus
from ...store.runs import RECORD_FILE, Run, run_ids
from ...store.seals import seal_path
from ...store.unfinished import unfinished_output
from ..handle import RunHandle
from . import folders, submission, terminals
from .blobs import Blobs

# A submitter that is silent for this long has lost its link, and must not keep the run locked.
_PATIENCE_SECONDS = 120
# What CUDA 13 needs. CUDA 12 runs on older drivers and cards too.
_CUDA_13_DRIVER, _CUDA_13_CAPABILITY = (580,), (7, 5)


class Agent:
    def __init__(self, home: Home, channel: Channel) -> None:
        self._home, self._channel, self._blobs = home, channel, Blobs(home)
        self._backends: dict[str, Backend] = {}
        # By the ids of a run and of its submission, the handle, and the statuses that were last reported.
        self._watched: dict[tuple[str, str | None], tuple[RunHandle, dict[str, TaskStatus]]] = {}
        self._submission: submission.Submission

    def _notify(self, line: str) -> None:
        self._channel.send(note=line)

    def _backend(self, site: Site) -> Backend:
        """It also gives this process the cards of the submitter's site file."""
        cards = self._home.path / "launchers" / f"site-{digest_of(site.cards)[:16]}.json"
        if not cards.exists():
            write_json(cards, {"cards": site.cards})
        os.environ[site_file.VARIABLE] = str(cards)
        if repr(site) not in self._backends:
            self._backends[repr(site)] = build_backend(site.backend, site.settings, site.backend)
        return self._backends[repr(site)]

    def has_variable(self, variable: str) -> bool:
        return bool(os.environ.get(variable))

    def offered_cards(self, site: Site) -> list[str]:
        return self._backend(site).offered_cards()

    def place(self, site: Site, resources: Resources) -> tuple[Target, list[str]]:
        """The cards come as the catalog's do, or the submitter's own packages would be judged against this driver."""
        backend = self._backend(site)
        target = backend.target(resources)
        cards = tuple(replace(card, driver=None, uuid=None, selector=None) for card in target.cards)
        return replace(target, cards=cards), backend.notes(resources)

    def requests(self, site: Site, tasks: tuple[Task, ...]) -> dict[str, str]:
        return self._backend(site).requests(tasks)

    def cuda_version(self, site: Site) -> int | None:
        """That of the wheels to install for lanes. A cluster's drivers cannot be seen from its login node."""
        if self._backend(site).is_remote:
            return 12
        if not (cards := [card for card in probe(os.environ) if card.vendor == Vendor.NVIDIA]):
            return None
        is_new = (
            version_numbers(card.driver) >= _CUDA_13_DRIVER and card.capability_in(_CUDA_13_CAPABILITY)
            for card in cards
        )
        return 13 if all(is_new) else 12

    def begin(self, run_id: str) -> None:
        self._submission = submission.Submission(run := Run(self._home, run_id))
        self._channel.patience = _PATIENCE_SECONDS
        if (run.folder / RECORD_FILE).exists() and RunHandle(run, self._notify).is_active:
            raise still_running(run)

    def missing_paths(self, names: tuple[str, ...]) -> list[str]:
        return [name for name in names if not (self._home.path / name).exists()]

    def missing_blobs(self, blobs: tuple[str, ...]) -> list[str]:
        return [blob for blob in blobs if not self._blobs.has(blob)]

    def store_blobs(self, sources: dict[str, str]) -> None:
        """A stream follows for each. `sources` has their paths on the submitter's machine."""
        for blob, source in sources.items():
            self._blobs.store(blob, source, self._channel.receive_blocks())

    def unpack(self, record: RunRecord, snapshot: dict[str, Entry], inputs: dict[str, Entry]) -> None:
        self._blobs.place_inputs(inputs)
        self._blobs.place_snapshot(self._submission.run, snapshot)
        self._submission.run.publish(record)

    def start(self, submission_id: str, packages: tuple[str, ...], secrets: dict[str, str]) -> list[str]:
        self._channel.patience = None
        with self._submission:
            return self._submission.start(submission_id, packages, secrets, self._notify)

    def _watch(self, run: Run) -> tuple[RunHandle, dict[str, TaskStatus]]:
        if (key := (run.id, latest_submission(run))) not in self._watched:
            self._watched[key] = RunHandle(run, lambda _: None), {}
        return self._watched[key]

    def report(self, run_id: str, submission_id: str, task_ids: tuple[str, ...], is_whole: bool) -> Report:
        """Unless `is_whole`, it leaves out the statuses that this agent has already reported."""
        run = Run(self._home, run_id)
        if submission.is_starting(run):
            return Report(is_active=True)
        if latest_submission(run) != submission_id:
            return Report(is_active=False, failure=f"it never arrived in {self._home.path}, or was removed from there")
        if failure := submission.start_failure(run):
            return Report(is_active=False, failure=failure)
        handle, reported = self._watch(run)
        handle.refresh()
        # A resume may have begun meanwhile.
        if submission.is_starting(run) or latest_submission(run) != submission_id:
            return Report(is_active=True)
        statuses = {task_id: handle.statuses[task_id] for task_id in task_ids}
        if handle.is_active and not is_whole:
            statuses = {task_id: status for task_id, status in statuses.items() if status != reported.get(task_id)}
        reported |= statuses
        progress = {task_id: found for task_id in handle.running() if (found := handle.progress(task_id))}
        return Report(is_active=handle.is_active, statuses=statuses, progress=progress, problem=handle.problem)

    def cancel(self, run_id: str, task_ids: tuple[str, ...] | None) -> None:
        run = Run(self._home, run_id)
        if submission.is_starting(run):
            # Whatever starts the tasks finds the request.
            note_cancel(run) if task_ids is None else note_task_cancels(run, task_ids)
        elif latest_submission(run):
            handle, _ = self._watch(run)
            handle.request_cancel() if task_ids is None else handle.backend.cancel_tasks(run, task_ids)

    def has_strays(self, run_id: str) -> bool:
        run = Run(self._home, run_id)
        return bool(latest_submission(run)) and self._watch(run)[0].backend.has_strays(run)

    def send_logs(self, run_id: str, ends: dict[str, tuple[int, str]]) -> None:
        for task_id, (start, known) in ends.items():
            folders.send_log(self._channel, task_id, Run(self._home, run_id).log(task_id), start, bytes.fromhex(known))

    def send_output(self, run_id: str, status: TaskStatus) -> None:
        folder = self._home.path / str(status.output)
        if problem := damage(Run(self._home, run_id), status):
            raise LaunchError(f"{folder} is not as it was published: {problem}. Run the spec again.")
        self._channel.send(seal=seal_path(folder).read_text())
        folders.send_folder(self._channel, folder)

    def send_unfinished(self, run_id: str, task_id: str) -> None:
        run = Run(self._home, run_id)
        if folder := unfinished_output(run, task_id, run.status(task_id)):
            self._channel.send(folder=str(folder))
            folders.send_folder(self._channel, folder)

    def remove_run(self, run_id: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(Run(self._home, run_id).folder)

    def collect_garbage(self, going: tuple[str, ...], dry_run: bool) -> list[tuple[str, int]]:
        from ..garbage import collect_garbage  # Few requests need it.

        removed = collect_garbage(set(going).intersection(run_ids(self._home)), None, self._notify, dry_run=dry_run)
        with self._home.locked(exclusive=True):
            removed += self._blobs.collect(going if dry_run else (), dry_run=dry_run)
        return [(str(each.path), each.bytes) for each in removed]

    def offer_terminal(self, site: Site, terminal: Terminal, secrets: dict[str, str]) -> str:
        """The path of a script that opens it."""
        self._backend(site).target(terminal.resources)
        python, environment = sys.executable, dict(os.environ)
        if terminal.run:
            run = Run(self._home, terminal.run)
            if not latest_submission(run):
                raise LaunchError(f"{self._home.path} does not have run {run.id}. Run the spec on this site first.")
            python, environment = submission.run_python(run), submission.environment_for(run, secrets)
        else:
            launcher = str(Path(__file__).parents[3])
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [launcher, environment["PYTHONPATH"]]))
        request = json.dumps(unstructure([site.backend, site.settings, replace(terminal, home=str(self._home.path))]))
        return str(terminals.offer_script([python, "-P", "-m", "launcher.control.shell", request], environment))
