"""Runs on Modal, where a volume holds a copy of the state folder.

The modules that use Modal's client are imported only when Modal has to be asked, since that takes 300 ms.
"""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from ...base.errors import BadValue, Damaged, LaunchError, Refusal
from ...base.files import read_json, write_json
from ...base.install import install_line
from ...base.typed import structure
from ...child.settings import restore_settings
from ...hardware.catalog import cards
from ...hardware.target import ANY_CARD, GpuRequest, Target, catalog_target
from ...plugins import load_lane
from ...software.containers import is_local_image
from ...spec.schema import Resources, Task
from ...store.garbage import Garbage
from ...store.notices import note_cancel, note_task_cancels, shortage
from ...store.outputs import damage
from ...store.records import Cause, TaskStatus
from ...store.runs import Run
from ...store.unfinished import WorkingPlaces
from ..backend import Activity, Backend
from ..claims import claim, is_claimed, still_running
from ..polling import Backoff, ThrottledPoll
from .log_pieces import append_pieces
from .records import SUBMISSION, SUMMARY, Submission, Summary
from .request import NOTICE_SECONDS, RENAMED, function_request, gpu_name, image_request, longest_seconds
from .settings import Settings

if TYPE_CHECKING:
    from .transfer import Store


class ModalBackend(Backend):
    settings_type = Settings
    is_remote = True
    shares_files = False

    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(name, settings)
        self._throttled = ThrottledPoll(Backoff(shortest=0.5, longest=5, share=0.02))
        self._has_asked = False
        self._volume: Store | None = None
        self._coordinator: str | None = None
        self._summary = Summary(submission="")
        self._mirrored = self._summary
        self._has_cancelled = False
        self._has_confirmed = False

    def _store(self, run: Run) -> "Store":
        _require_client()
        from .transfer import Store

        self._volume = self._volume or Store(self.settings, run.home)
        return self._volume

    def inherited(self) -> Mapping[str, str]:
        return {}

    def has_secret(self, name: str) -> bool:
        return name in self.settings.secrets or super().has_secret(name)

    def require(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            if (image := task.options.image) and (is_local_image(image) or "://" in image.removeprefix("docker://")):
                raise Refusal(f"step {task.step}: image: Modal cannot run {image}. Name an image of a Docker registry.")
            if task.lane and (lane := load_lane(task.lane)).secrets:
                settings = restore_settings(lane.settings, task.settings, ("steps", task.step, "with"))
                for name, why in lane.secrets(settings).items():
                    if name not in (*task.options.secrets, *task.options.env):
                        raise LaunchError(
                            f"step {task.step}: {why}, and a Modal container has none of this machine's logins. Add "
                            f"`secrets: [{name}]` to the spec, and export {name} or name it in the site's `secrets`."
                        )

    def offered_cards(self) -> list[str]:
        return [card.id for card in cards() if card.modal]

    def target(self, resources: Resources) -> Target:
        _require_client()
        function_request(resources, (), self.settings)
        gpu = resources.gpu
        return catalog_target(GpuRequest(gpu_name(gpu).lower(), gpu.count) if gpu.count else gpu)

    def notes(self, resources: Resources) -> list[str]:
        notes = ["Modal builds an image first, which takes minutes if it is new. Its cache is looked up there."]
        if resources.gpu.card == ANY_CARD:
            notes.append("on Modal, any GPU is a T4, the cheapest.")
        if name := RENAMED.get(resources.gpu.card.lower()):
            notes.append(f"Modal no longer lists {resources.gpu.card}, so its {name} is asked for.")
        if resources.grace.seconds > NOTICE_SECONDS:
            notes.append(
                f"grace is {resources.grace}, but Modal kills a preempted task after {NOTICE_SECONDS} seconds."
            )
        with suppress(Refusal):
            if resources.time and resources.time.seconds > (longest := longest_seconds(self.settings)):
                notes.append(
                    f"a task may take {resources.time}, and a Modal call {longest:.0f}s. "
                    "It continues in further calls for as long as it saves its work."
                )
        return notes

    def requests(self, tasks: Sequence[Task]) -> dict[str, str]:
        settings, found = self.settings, {}
        images = cache(lambda base: vars(image_request(base, tasks, settings)))
        for task in tasks:
            with suppress(Refusal):
                request = function_request(task.options.resources, task.options.secrets, settings, task.options.image)
                given = {name: value for name, value in vars(request).items() if name not in ("stop_after", "image")}
                given |= {"image": images(request.image), "volumes": {settings.mount: settings.volume}}
                lines = (f"    {name}={json.dumps(value)}," for name, value in given.items() if value)
                found[task.id] = "\n".join(["modal.App.function(", *lines, ")"])
        return found

    @contextmanager
    def submitting(self, run: Run) -> Iterator[None]:
        with claim(run):
            if self._submission(run) and self._ask(run, ()).is_active:
                raise still_running(run)
            yield
            if not all(run.status(task_id).state.is_done for task_id in run.tasks):
                store = self._store(run)
                from .submit import submit

                submit(run, store, self.settings)

    def _submission(self, run: Run) -> Submission | None:
        path = run.folder / SUBMISSION
        submission = read_json(Submission, path) if path.exists() else None
        return submission if submission and submission.call else None

    def poll(self, run: Run, unfinished: Collection[str]) -> Activity:
        return self._throttled(lambda: self._poll(run, unfinished))

    def _poll(self, run: Run, unfinished: Collection[str]) -> Activity:
        if is_claimed(run):
            return Activity(is_active=True)
        if not self._has_asked and not any(run.status(task_id).state.is_active for task_id in run.tasks):
            # A run that is known to have ended opens with no network.
            return Activity(is_active=False)
        self._has_asked = True
        try:
            return self._ask(run, unfinished)
        except Refusal as error:
            return Activity(is_active=bool(unfinished), problem=str(error))

    def _ask(self, run: Run, unfinished: Collection[str]) -> Activity:
        if (submission := self._submission(run)) is None:
            return Activity(is_active=False, ended=dict.fromkeys(unfinished, (Cause.LOST, "it was never submitted")))
        store = self._store(run)
        from .remote import outcome_of

        self._coordinator = self._coordinator or str(submission.call)
        while (outcome := outcome_of(self._coordinator)) and (successor := (outcome.value or {}).get("successor")):
            self._coordinator = successor
        problem = None
        with suppress(FileNotFoundError):
            summary = _parse_summary(run, store.read(run.folder / SUMMARY))
            if summary.submission == submission.id:
                self._summary = summary
                try:
                    self._mirror(run, summary)
                except OSError as error:
                    if (full := shortage(error, run.folder)) is None:
                        raise
                    problem = f"they cannot be copied to {run.home.path}. {full.why}"
        if outcome is None and self._summary.submission != submission.id and not self._has_confirmed:
            # In case the submitter was killed just before it did this.
            store.confirm(run)
            self._has_confirmed = True
        if outcome is None or any(outcome_of(call) is None for call in self._summary.calls.values()):
            return Activity(is_active=True, problem=problem)
        why = outcome.error or outcome.value.get("error")
        detail = f"the run's coordinator on Modal ended{f' ({why})' if why else ''}"
        return Activity(
            is_active=False, ended=dict.fromkeys(unfinished, (Cause.LOST, problem or detail)), problem=problem
        )

    def _mirror(self, run: Run, summary: Summary) -> None:
        """Copies what has changed on the volume into the state folder on this machine."""
        for task_id, status in summary.statuses.items():
            if status != self._mirrored.statuses.get(task_id):
                run.set_status(task_id, status)
        for task_id, progress in summary.progress.items():
            if progress != self._mirrored.progress.get(task_id):
                write_json(run.progress_file(task_id), progress)
        write_json(run.folder / SUMMARY, summary)
        self._mirrored = summary

    def cancel(self, run: Run) -> None:
        note_cancel(run)
        if self._has_cancelled or is_claimed(run):
            return
        store = self._store(run)
        from .remote import cancel_call

        # Only the name counts, so any file will do where the disk was too full for the request.
        request = run.cancel_request if run.cancel_request.exists() else run.folder / SUBMISSION
        store.upload({store.name(run.cancel_request): request})
        # The coordinator would cancel these calls too, but it may have died.
        for call in self._summary.calls.values():
            cancel_call(call)
        self._has_cancelled = True

    def cancel_tasks(self, run: Run, task_ids: Collection[str]) -> None:
        note_task_cancels(run, task_ids)
        store, requests = self._store(run), (run.task_cancel_requests / task_id for task_id in task_ids)
        store.upload({store.name(request): request for request in requests})

    def remove_run(self, run: Run) -> None:
        if (run.folder / SUBMISSION).exists():
            self._store(run).remove(run.folder)

    def fetch_logs(self, run: Run, task_ids: Collection[str]) -> None:
        if not self._summary.submission and task_ids and (run.folder / SUMMARY).exists():
            self._summary = read_json(Summary, run.folder / SUMMARY)
        for task_id in task_ids:
            log, size = run.log(task_id), self._summary.log_bytes.get(task_id)
            if size is not None and (not log.exists() or log.stat().st_size < size):
                store = self._store(run)
                if not append_pieces(log, self._summary.log_pieces.get(task_id, ()), store.read):
                    store.download(store.name(log), log, size)

    def fetch_output(self, run: Run, status: TaskStatus) -> None:
        if (output := run.output(status)) and damage(run, status):
            self._store(run).download_output(output, is_sealed=status.version is not None)

    def fetch_unfinished(self, run: Run, task_id: str, status: TaskStatus) -> None:
        places = WorkingPlaces(run, task_id)
        self._store(run).download_unfinished(places.possible(status.key), places.own)

    def collect_garbage(
        self, runs: Sequence[Run], ended: Collection[str], notify: Callable[[str], None], *, dry_run: bool
    ) -> list[Garbage]:
        if not (uploaded := [run for run in runs if (run.folder / SUBMISSION).exists()]):
            return []
        store, volume = self._store(uploaded[0]), self.settings.volume
        from .garbage import collect

        found = [
            Garbage(Path(f"{volume}:", name), size)
            for name, size in collect(store, uploaded, ended, notify, dry_run=dry_run)
        ]
        notify(f"note: {sum(each.bytes for each in found) / 2**20:.1f} MiB of this is on Modal's volume {volume}.")
        return found


def _parse_summary(run: Run, data: bytes) -> Summary:
    try:
        return structure(Summary, json.loads(data))
    except (ValueError, BadValue):
        raise Damaged(f"{SUMMARY} of run {run.id} is damaged on Modal's volume. Run the spec again.") from None


def _require_client() -> None:
    if find_spec("modal") is None:
        raise Refusal(f"Modal needs its client. Run `{install_line('modal')}`.")
