"""What a watcher and a worker read in place of every status of a run."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from launcher.backends import claim
from launcher.base.files import try_lock
from launcher.control.handle import RunHandle
from launcher.store.home import Home
from launcher.store.records import State, TaskStatus
from launcher.store.runs import Run
from launcher.store.spending import Spending

SHARDS = 60


@pytest.fixture
def run(workspace):
    """All its tasks are pending, and it counts as active."""
    steps = {"gate": {"command": ["false"]}, "a": {"command": ["true"], "needs": ["gate"], "shards": SHARDS}}
    workspace.write("spec.yaml", json.dumps({"steps": steps}))
    run = Run(Home(workspace.path / ".launch"), workspace.json("run", "spec.yaml", status=1)["run"])
    for task_id in run.tasks:
        run.set_status(task_id, TaskStatus(cost=1))
    with claim(run):
        yield run


def test_a_refresh_finds_a_change_without_reading_every_status(run, monkeypatch):
    handle, last, read, status = RunHandle(run, print), list(run.tasks)[-1], [], Run.status
    monkeypatch.setattr(Run, "status", lambda self, task_id: read.append(task_id) or status(self, task_id))
    run.set_status(last, TaskStatus(state=State.RUNNING))
    assert handle.refresh() == handle.running() == [last] and len(read) < SHARDS / 10


def test_a_change_whose_note_was_lost_is_still_found(run):
    handle, last = RunHandle(run, print), list(run.tasks)[-1]
    notes = (run.folder / "changes").read_bytes()
    run.set_status(last, TaskStatus(state=State.SUCCEEDED))
    (run.folder / "changes").write_bytes(notes + b"\0\0\xff\n")
    assert [task_id for _ in range(SHARDS) for task_id in handle.refresh()] == [last] and handle.ended_count == 1


def test_the_total_starts_from_the_statuses_and_loses_no_cost(run):
    workers = [Spending(run) for _ in range(4)]
    with ThreadPoolExecutor(len(workers)) as pool:
        list(pool.map(lambda worker: [worker.add(0.5) for _ in range(50)], workers))
    assert [worker.add(0) for worker in workers][-1] == len(run.tasks) + 100


def test_a_worker_that_is_stopped_with_the_lock_does_not_hold_up_the_budget(run):
    worker = Spending(run)
    before = worker.add(0)
    with try_lock(run.folder / "spent"):
        assert worker.add(2) == before + 2
    worker.add(1)
    assert Spending(run).add(0) == before + 3
