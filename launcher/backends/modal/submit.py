"""Uploads a run, and starts its coordinator in a detached app."""

import os
import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import modal

from ...base.errors import LaunchError
from ...base.files import write_json
from ...store.digests import Digests
from ...store.runs import Run
from ...store.snapshot import removed_since_last_snapshot
from . import container
from .records import SUBMISSION, SUBMISSION_ID, Submission
from .remote import within
from .request import DEBIAN, LONGEST_SECONDS, FunctionRequest, function_request, image_request, longest_seconds
from .settings import Settings
from .transfer import Store, files_under

# It includes building the image.
_START_SECONDS = 1800
_COORDINATOR_RETRIES = 5


def submit(run: Run, store: Store, settings: Settings) -> None:
    by_task = {
        task.id: function_request(task.options.resources, task.options.secrets, settings, task.options.image)
        for task in run.record.tasks
    }
    requests = list(dict.fromkeys(by_task.values()))
    files = [path for name in ("code", "packages") for path in files_under(run.folder / name)]
    submission = Submission(
        id=uuid.uuid4().hex,
        function_of={task_id: requests.index(request) for task_id, request in by_task.items()},
        stop_after=tuple(request.stop_after for request in requests),
        links={str(path.relative_to(run.folder)): str(path.readlink()) for path in files if path.is_symlink()},
        max_parallel=settings.max_parallel,
        seconds=longest_seconds(settings) / 2,
    )
    is_resumed = (run.folder / SUBMISSION).exists()
    write_json(run.folder / SUBMISSION, submission)
    _upload_inputs(run, store)
    files += [
        *(run.folder / name for name in ("run.json", "site.json", "code.json", SUBMISSION)),
        *run.folder.glob("tasks/*/status.json"),
    ]
    store.upload({store.name(path): path for path in files if not path.is_symlink()})
    store.remove(run.cancel_request)
    if is_resumed:
        store.remove(run.task_cancel_requests)
        for path in removed_since_last_snapshot(run):
            store.remove_entry(store.name(path))
    call = within("starting the app", lambda: _start(run, store, settings, requests, submission.id), _START_SECONDS)
    write_json(run.folder / SUBMISSION, replace(submission, call=call))
    store.confirm(run)


def _upload_inputs(run: Run, store: Store) -> None:
    """An input's name on the volume is the hash of its contents, so one that is there already is not read again."""
    moved = run.record.snapshot.moved if run.record.snapshot else {}
    for original, name in moved.items():
        if name.startswith("inputs/") and not store.entries(name):
            if name != f"inputs/{Digests(run.home).of(Path(original))}/{Path(original).name}":
                raise LaunchError(f"{original} has changed since the run was submitted. Start a new run.")
            found = files_under(Path(original), follow=True)
            store.upload({str(Path(name, path.relative_to(original))): path for path in found})


def _image(run: Run, settings: Settings, own_base: str | None = None) -> modal.Image:
    request = image_request(own_base, run.record.tasks, settings)
    base, python = request.base, request.python
    image = modal.Image.debian_slim(python) if base == DEBIAN else modal.Image.from_registry(base, add_python=python)
    image = image.apt_install(*request.apt).pip_install(*request.pip)
    # /root is on a container's Python path. The files are added at its start, so new code needs no new image.
    return image.add_local_dir(run.folder / "packages", "/root")


def _secrets(names: Sequence[str], settings: Settings) -> list[modal.Secret]:
    named = settings.secrets
    own: dict[str, str | None] = {name: os.environ[name] for name in names if name not in named and name in os.environ}
    found = [modal.Secret.from_name(named[name], required_keys=[name]) for name in names if name in named]
    return [*found, modal.Secret.from_dict(own)] if own else found


def _start(run: Run, store: Store, settings: Settings, requests: Sequence[FunctionRequest], submission: str) -> str:
    app = modal.App(
        f"launch-{run.id}", image=_image(run, settings), volumes={settings.mount: store.volume}, include_source=False
    )
    functions = [
        app.function(
            name=f"work_{index}",
            image=_image(run, settings, request.image) if request.image else None,
            gpu=request.gpu,
            cpu=request.cpu,
            memory=request.memory,
            timeout=request.timeout,
            secrets=_secrets(request.secrets, settings),
            env={"HF_HOME": f"{settings.mount}/models"},
            single_use_containers=True,
        )(container.work)
        for index, request in enumerate(requests)
    ]
    coordinator = app.function(timeout=LONGEST_SECONDS, retries=_COORDINATOR_RETRIES, env={SUBMISSION_ID: submission})(
        container.coordinate
    )
    with app.run(detach=True, environment_name=settings.environment):
        return coordinator.spawn(store.volume, settings.mount, run.id, functions, coordinator).object_id
