"""A damaged record gives one line, and stops nothing that concerns other runs."""

import json
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from workspaces import ROOT, states

from launcher.base.errors import LaunchError
from launcher.check.timing import History
from launcher.cli.commands.gc import gc
from launcher.cli.commands.report import report
from launcher.cli.commands.status import status
from launcher.store.home import Home

STORED = ROOT / "tests/stored/1/home"
CACHED = "vars: {word: one}\nsteps: {a: {command: [sh, -c, 'echo ${vars.word} > $LAUNCH_OUTPUT/word'], cache: true}}"


def write_records(folder, text):
    for path in folder.glob("run*.json"):
        path.write_text(text(path.read_text()))


def as_backend(name, record):
    def damage(folder):
        write_records(folder, lambda text: json.dumps(json.loads(text) | {"backend": name, "site": {}}))
        (folder / record).parent.mkdir(exist_ok=True)
        (folder / record).write_text("")
        path = folder / "tasks/a/status.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"state": "running"}))

    return damage


# Each with whether the run's keys are still known.
DAMAGE = {
    "cut records": (lambda folder: write_records(folder, lambda text: text[:50]), True),
    "records of another shape": (lambda folder: write_records(folder, lambda _: "[1]"), True),
    "no records": (lambda folder: [path.unlink() for path in folder.glob("run*.json")], True),
    "an unknown backend": (as_backend("gone", "unused"), True),
    "an empty status": (lambda folder: (folder / "tasks/a/status.json").write_text(""), False),
    "a status of another shape": (lambda folder: (folder / "tasks/a/status.json").write_text("{}"), False),
    "no tasks folder": (lambda folder: shutil.rmtree(folder / "tasks"), False),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_gc_keeps_what_a_damaged_run_may_use_and_goes_on(workspace, kind):
    damage, keys_are_known = DAMAGE[kind]
    workspace.write("spec.yaml", CACHED)
    damaged, other = (workspace.json("run", "spec.yaml", f"vars.word={word}") for word in ("one", "two"))
    one, two = (Path(document["tasks"][0]["output"]) for document in (damaged, other))
    (of_a_lane := one.with_name(f"eval-{'0' * 24}")).mkdir()
    damage(folder := workspace.path / ".launch/runs" / damaged["run"])
    shown = workspace.start("status", damaged["run"]).communicate()[1]
    assert damaged["run"] in shown and "Traceback" not in shown
    assert workspace.launch("status").stderr == ""

    (warning,) = workspace.launch("gc", other["run"]).stderr.splitlines()
    assert f"launch gc {damaged['run']}" in warning and not folder.with_name(other["run"]).exists()
    assert (one / "word").read_text() == "one\n" and folder.is_dir()
    assert two.exists() != keys_are_known and not of_a_lane.exists()
    if not keys_are_known:
        assert states(workspace.json("resume")) == {"a": "cached"}
    workspace.launch("gc", damaged["run"])
    assert not folder.exists() and list(one.parent.iterdir()) == []


@pytest.mark.parametrize(
    ("backend", "record", "status", "reason"),
    [("slurm", "slurm/jobs.json", 2, "is still running"), ("modal", "modal-submission.json", 0, "its files on modal")],
)
def test_a_damaged_run_stays_while_its_backend_cannot_be_asked(workspace, backend, record, status, reason):
    workspace.write("spec.yaml", CACHED)
    damaged, other = (workspace.json("run", "spec.yaml", f"vars.word={word}") for word in ("one", "two"))
    one, two = (Path(document["tasks"][0]["output"]) for document in (damaged, other))
    as_backend(backend, record)(folder := workspace.path / ".launch/runs" / damaged["run"])
    assert workspace.launch("status").stderr == ""
    assert workspace.launch("gc", other["run"]).stderr.count(f"{record} is damaged") == 1
    assert not two.exists() and not folder.with_name(other["run"]).exists()
    assert reason in workspace.launch("gc", damaged["run"], status=status).stderr
    assert (one / "word").read_text() == "one\n" and folder.is_dir()


def test_with_its_record_and_a_status_lost_a_run_may_use_anything(workspace):
    workspace.write("spec.yaml", CACHED)
    document = workspace.json("run", "spec.yaml")
    (of_a_lane := workspace.path / f".launch/cache/v1/eval-{'0' * 24}").mkdir()
    for kind in ("cut records", "an empty status"):
        DAMAGE[kind][0](workspace.path / ".launch/runs" / document["run"])
    removed = workspace.json("gc", "--older-than", "0.001s")["removed"]
    assert {Path(each["path"]).parent.name for each in removed} <= {"digests"}
    assert of_a_lane.is_dir() and Path(document["tasks"][0]["output"]).is_dir()


@cache
def places():
    """Each value in the stored run's records, as its file and the keys that lead to it."""

    def below(value, keys):
        yield keys
        items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        for key, item in items:
            yield from below(item, (*keys, key))

    files = sorted(STORED.glob("runs/**/*.json"))
    return [(path.relative_to(STORED), keys) for path in files for keys in below(json.loads(path.read_text()), ())]


@given(st.data(), st.sampled_from([None, -1, 1e300, True, "", "other", "${output:x}", [], ["x"], {}, {"x": "y"}]))
def test_no_wrong_value_in_a_record_gives_a_traceback(data, wrong):
    name, keys = data.draw(st.sampled_from(places()))
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        home = shutil.copytree(STORED, Path(folder, "home"))
        patch.setenv("LAUNCH_HOME", str(home))
        inner = whole = [json.loads((home / name).read_text())]
        *parents, last = (0, *keys)
        for key in parents:
            inner = inner[key]
        inner[last] = wrong
        (home / name).write_text(json.dumps(whole[0]))
        for verb, arguments in ((status, []), (status, ["--json"]), (report, [])):
            with suppress(LaunchError):
                verb.main(arguments, standalone_mode=False)
        History(Home(home), {})
        gc.main([], standalone_mode=False)
        assert len(list(home.glob("runs/*"))) == 1
