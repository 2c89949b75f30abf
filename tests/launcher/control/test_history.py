"""`launch ls`, finding a run, and what a run records of how it was asked for."""

import json
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest
from sites import shell
from workspaces import ROOT, Workspace, states, wait_until


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    with Workspace(tmp_path_factory.mktemp("week")) as workspace:
        workspace.write(
            "tune.yaml",
            "tags: [paper]\nvars: {n: 0}\nsteps: {train: {command: [sh, -c, 'echo ${vars.n}; exit ${vars.n}']}}",
        )
        first = workspace.json("run", "tune.yaml", "--tag", "first")
        second = workspace.json("run", "tune.yaml", "vars.n=1", status=1)
        third = workspace.json("run", "--", "echo", "rate=3")
        yield workspace, [each["run"] for each in (first, second, third)]


def listed(workspace, *flags):
    return [each["run"] for each in workspace.json("ls", *flags)["runs"]]


def test_runs_are_listed_newest_first(week):
    workspace, ids = week
    runs = workspace.json("ls")["runs"]
    assert [
        [each[key] for key in ("run", "name", "state", "backend", "commit", "overrides", "tags")] for each in runs
    ] == [
        [ids[2], "echo", "succeeded", "local", None, ["rate=3"], []],
        [ids[1], "tune", "failed", "local", None, ["vars.n=1"], ["paper"]],
        [ids[0], "tune", "succeeded", "local", None, [], ["paper", "first"]],
    ]
    assert runs[0]["created"] > runs[1]["created"] and "paper first" in workspace.launch("ls").stdout


@pytest.mark.parametrize(
    ("flags", "numbers"),
    [
        ("--name tune", [1, 0]),
        ("--name e*", [2]),
        ("--state failed --state running", [1]),
        ("--tag paper --tag first", [0]),
        ("--since 1d --name tune --state succeeded", [0]),
        ("--since 2999-01-01", []),
    ],
)
def test_filters(week, flags, numbers):
    workspace, ids = week
    assert listed(workspace, *flags.split()) == [ids[number] for number in numbers]


def test_a_bad_filter_is_refused(week):
    assert "--since: cannot read '7'" in week[0].launch("ls", "--since", "7", status=2).stderr
    assert "Did you mean 'failed'?" in week[0].launch("ls", "--state", "fail", status=2).stderr


def test_a_run_is_found_by_its_name_or_a_part_of_its_id(week):
    workspace, ids = week
    assert [workspace.json("status", name)["run"] for name in ("tune", ids[0][-9:])] == [ids[1], ids[0]]
    assert [workspace.launch("logs", *words).stdout for words in (["tune"], ["main"], [ids[0][-9:], "train"])] == [
        "1\n",
        "rate=3\n",
        "0\n",
    ]
    assert "could be any of 3 runs" in workspace.launch("status", ids[0][:2], status=2).stderr
    assert "Did you mean 'tune'?" in workspace.launch("status", "tuna", status=2).stderr
    # What is removed is never left to a guess.
    assert "could be any of 2 runs" in workspace.launch("gc", "tune", status=2).stderr


def test_a_subfolder_has_the_projects_runs_and_another_repository_does_not(week, monkeypatch):
    workspace, ids = week
    for folder in ("src/deep", "vendor/.git"):
        (workspace.path / folder).mkdir(parents=True)
    top = workspace.path
    monkeypatch.setattr(workspace, "path", top / "src/deep")
    assert listed(workspace) == ids[::-1] and workspace.json("resume", "tune", status=1)["tasks"][0]["attempts"] == 2
    monkeypatch.setattr(workspace, "path", top / "vendor")
    assert listed(workspace) == []


def test_the_state_follows_a_lost_run_and_a_resume(workspace):
    workspace.write(
        "spec.yaml",
        json.dumps(
            {"steps": {"a": shell("test -e go || { echo $PPID > pid; sleep 99; }", shards=8, resources={"cpus": 99})}}
        ),
    )
    workspace.launch("run", "spec.yaml", "--detach")
    worker = psutil.Process(int(workspace.read("pid")))
    assert workspace.json("ls")["runs"][0]["state"] == "running"
    worker.parent().kill()
    wait_until(lambda: listed(workspace, "--state", "failed"))
    workspace.write("go", ""), workspace.launch("resume", "--detach")
    wait_until(lambda: listed(workspace, "--state", "succeeded"))


def test_a_damaged_run_is_named_and_the_others_are_listed(workspace):
    first, second = (workspace.json("run", "--", "true")["run"] for _ in range(2))
    for path in (workspace.path / ".launch/runs" / first).glob("run*.json"):
        path.write_text("{")
    (workspace.path / ".launch/runs" / second / "run.json").write_text("[]")
    result = workspace.launch("ls")
    assert f"run {first} is not listed" in result.stderr and second in result.stdout


def test_a_released_run_is_listed_and_reported(workspace):
    stored = min((ROOT / "tests/stored").rglob("run.json")).parents[1]
    shutil.copytree(stored.parent, workspace.path / ".launch")
    old, new = listed(workspace), workspace.json("run", "--", "true")["run"]
    assert old and listed(workspace) == [new, *old]
    assert workspace.json("report", "--since", "2000-01-01")["runs"] == [*reversed(old), new]


def test_the_commit_and_the_diff_bring_the_code_back_and_hold_no_secret(workspace):
    def git(*arguments):
        command = [
            "git",
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.invalid",
            "-c",
            "commit.gpgsign=false",
            *arguments,
        ]
        return subprocess.check_output(command, cwd=workspace.path, text=True).strip()

    workspace.env |= {"PASS": "declared-value", "OTHER_TOKEN": "undeclared-value-123"}
    workspace.write("spec.yaml", "secrets: [PASS]\nvars: {unused: 0}\nsteps: {a: {command: ['true']}}")
    workspace.write("train.py", "old = 1\n"), workspace.write("keys.py", "\n")
    git("init", "-q"), git("add", "."), git("commit", "-qm", "first")
    (
        workspace.write("train.py", "new = 2\n"),
        workspace.write("lib/new.py", "added = 3"),
        workspace.write("data.bin", "data"),
    )
    workspace.write("keys.py", "a = 'declared-value'\nb = 'undeclared-value-123'\n")
    document = workspace.json("run", "spec.yaml", "vars.unused=declared-value")
    submitted = document["submitted"]
    assert submitted["commit"] == git("rev-parse", "HEAD") == workspace.json("ls")["runs"][0]["commit"]
    assert submitted["command_line"] == ["launch", "run", "spec.yaml", "vars.unused=[secret]", "--json"]
    stored = b"".join(path.read_bytes() for path in (workspace.path / ".launch").rglob("*") if path.is_file())
    assert b"declared-value" not in stored and states(document) == {"a": "succeeded"}
    git("stash", "-qu"), git("apply", submitted["diff"])
    assert [(workspace.path / name).read_text() for name in ("train.py", "lib/new.py")] == ["new = 2\n", "added = 3"]
    assert "data.bin" not in Path(submitted["diff"]).read_text()
