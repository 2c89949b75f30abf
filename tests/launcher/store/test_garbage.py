"""What goes with a cache entry, and what `gc` does beside a worker."""

import pytest

from launcher.base.files import try_lock
from launcher.spec.schema import Task
from launcher.store.cache_use import CacheUse
from launcher.store.garbage import Collector
from launcher.store.home import Home
from launcher.store.records import RunRecord, TaskStatus
from launcher.store.runs import Run

GONE = "20200101-000000-0000"


def key(number):
    return f"qad.train-{number:024x}"


@pytest.fixture
def run(tmp_path):
    run, tasks = Run.reserve(Home(tmp_path)), (Task(id="a", step="a", cache=True),)
    run.publish(RunRecord(name="", spec="", directory="", backend="local", created=0, tasks=tasks))
    return run


def publish(run, number, working):
    """Returns the names that it made in the cache."""
    entry = run.home.cache / key(number)
    entry.mkdir()
    for path in (
        entry / "file",
        *(entry.with_name(f"{entry.name}.{side}") for side in ("seal", "log", "parts", "stamps")),
    ):
        path.write_text("12345")
        path.chmod(0o444)
    entry.with_name(f"{entry.name}.lock").touch()
    entry.with_name(f"{entry.name}.{working}").symlink_to(entry.name)
    return {path.name for path in entry.parent.glob(f"{entry.name}*")}


def collect(run, used, *, is_active=False, dry_run=False):
    collector = Collector(run.home, [run.id], [run.id] * is_active, dry_run=dry_run)
    return {each.path.name: each.bytes for each in collector.collect(used, None)}


def test_side_files_and_links_live_as_long_as_their_entry(run):
    cache = run.home.cache
    kept = publish(run, 1, f"{GONE}.partial")
    publish(run, 2, "partial"), publish(run, 3, f"{run.id}.partial")
    run.set_status("a", TaskStatus(key=key(1)))
    working, abandoned = f"{key(4)}.{run.id}.partial", f"{key(1)}.20200101-000000-0001.partial"
    for folder in (cache / working, cache / abandoned, cache / ".trash-1", run.home.runs / GONE):
        folder.mkdir()
    for number, run_id in ((5, run.id), (6, GONE)):
        (cache / f"{key(number)}.partial").symlink_to(f"../../runs/{run_id}")
    for name in (f"{key(2)}.tar", f"{key(1)}.{GONE}.stamps"):
        (cache / name).touch()

    before, would = set(cache.iterdir()), collect(run, CacheUse([run]), dry_run=True)
    assert set(cache.iterdir()) == before and collect(run, CacheUse([run])) == would
    assert would == {GONE: 0, ".trash-1": 0, abandoned: 0} | dict.fromkeys((key(2), key(3)), 25 + len(key(2)))
    assert {path.name for path in cache.iterdir()} == kept | {working, f"{key(5)}.partial", f"{key(2)}.tar"}


def test_an_entry_that_a_worker_has_just_claimed_stays(run):
    for number in range(3):
        publish(run, number, "partial")
    used = CacheUse([run])
    run.set_status("a", TaskStatus(key=key(0)))
    with try_lock(run.home.cache / f"{key(1)}.lock"):
        assert list(collect(run, used, is_active=True)) == [key(2)]
    assert [path.name for path in run.home.cache.glob(f"{key(2)}*")] == [f"{key(2)}.lock"]


def test_an_active_runs_statuses_are_read_once_for_all_entries(run, monkeypatch):
    for number in range(50):
        publish(run, number, "partial")
    run.set_status("a", TaskStatus())
    used, read, status = CacheUse([run]), [], Run.status
    monkeypatch.setattr(Run, "status", lambda *arguments, **keys: read.append(1) or status(*arguments, **keys))
    assert len(collect(run, used, is_active=True)) == 50 and len(read) == 1


def test_an_age_with_no_unit_is_named(workspace):
    assert "30 minutes" in workspace.launch("gc", "--older-than", "30").stderr
    assert "1.5 minutes" in workspace.launch("gc", "--older-than", "1:30").stderr
    assert workspace.launch("gc", "--older-than", "30d").stderr == ""
