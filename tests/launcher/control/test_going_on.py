"""Fixing a run and going on: `resume` with changes, `cancel RUN TASK`, partial outputs, `--force` and `--only`."""

import json

import pytest
from experiments import on_every_backend, reader, site_for, sweep_spec
from sites import CHECKPOINTING, shell
from workspaces import by_id, states, wait_until

BROKEN = """
    cd "$LAUNCH_OUTPUT"
    test -e checkpoint || echo early > checkpoint
    exit 1
"""
FIXED = """
    test -e removed.sh && exit 1
    cat "$LAUNCH_OUTPUT/checkpoint" > "$LAUNCH_OUTPUT/result" || echo afresh > "$LAUNCH_OUTPUT/result"
"""


@on_every_backend
def test_a_failed_task_is_fetched_fixed_and_continued(request, workspace, backend):
    site, spec = site_for(request, workspace, backend), {"steps": {"a": {"command": ["bash", "job.sh"], "cache": True}}}
    workspace.write("job.sh", BROKEN), workspace.write("removed.sh", "")
    site.run(spec, status=1)
    fetched = workspace.launch("fetch", "--to", "out", "--json")
    assert (workspace.path / "out/a/checkpoint").read_text() == "early\n" and "partial" in fetched.stderr
    assert json.loads(fetched.stdout)["tasks"][0]["partial"] is True

    workspace.write("job.sh", FIXED), (workspace.path / "removed.sh").unlink()
    resumed = workspace.json("resume", "--code", "resources.time=8h")
    assert workspace.read_output(workspace.json("fetch"), "a", "result") == "early"
    assert any("is not cached" in warning for warning in resumed["tasks"][0]["warnings"])
    (change,) = resumed["resumes"]
    assert change["takes_code"] and sorted(change["changed_files"]) == ["job.sh", "removed.sh"]
    assert change["changed_options"] == ["steps.a.resources.time: none -> 28800s"]
    assert "steps.a.resources.time: none -> 28800s" in workspace.launch("status").stdout

    # The result is of two versions of the code, and neither finds it in the cache.
    assert states(site.run(spec)) == {"a": "succeeded"}
    assert workspace.read_output(workspace.json("fetch"), "a", "result") == "afresh"
    workspace.write("job.sh", BROKEN), workspace.write("removed.sh", "")
    site.run(spec, status=1)


def test_what_a_job_wrote_beside_its_code_outlasts_a_new_snapshot(slurm, workspace):
    workspace.write("job.sh", "mkdir saved; echo early > saved/checkpoint; exit 1")
    slurm.run({"steps": {"a": {"command": ["bash", "job.sh"]}}}, status=1)
    workspace.write("job.sh", "cat saved/checkpoint")
    workspace.launch("resume", status=1)
    assert workspace.json("resume", "--code")["resumes"][0]["changed_files"] == ["job.sh"]
    assert workspace.launch("logs").stdout.endswith("early\n")


LANE = """
    from dataclasses import dataclass
    from pathlib import Path
    from launcher.lane import Lane

    @dataclass(frozen=True)
    class Settings:
        data: Path

    def run(settings, context):
        was_there = (context.output / "checkpoint").exists()
        (context.output / "checkpoint").touch()
        assert {is_fixed}
        return {{"continued": was_there}}

    LANE = Lane(summary="", settings=Settings, run=run)
"""


@pytest.mark.parametrize(
    ("flags", "data", "continues"), [(["--code"], None, True), ([], None, False), (["--code"], "other", False)]
)
def test_a_lane_goes_on_with_other_code_only_if_told_and_never_with_other_data(workspace, flags, data, continues):
    workspace.write("site/fixed.py", LANE.format(is_fixed=False))
    workspace.write("site/fixed-1.dist-info/METADATA", "Name: fixed\nVersion: 1\n")
    workspace.write("site/fixed-1.dist-info/entry_points.txt", "[launcher.lanes]\nfixed = fixed:LANE\n")
    workspace.env["PYTHONPATH"] = str(workspace.path / "site")
    (
        workspace.write("data.txt", "some"),
        workspace.write("spec.yaml", "steps: {a: {lane: fixed, with: {data: data.txt}}}"),
    )
    workspace.launch("run", "spec.yaml", status=1)
    workspace.write("site/fixed.py", LANE.format(is_fixed=True))
    if data:
        workspace.write("data.txt", data)
    assert workspace.json("resume", *flags)["tasks"][0]["metrics"] == {"continued": continues}
    (again,) = workspace.json("run", "spec.yaml")["tasks"]
    assert (again["state"], again["metrics"]) == ("succeeded" if continues else "cached", {"continued": False})


def test_more_time_lets_a_task_finish_and_its_result_is_cached(workspace):
    workspace.write(
        "spec.yaml", json.dumps({"resources": {"time": "0.3s"}, "steps": {"a": shell("sleep 1", cache=True)}})
    )
    assert workspace.json("run", "spec.yaml", status=1)["tasks"][0]["cause"] == "timeout"
    for override, message in {
        "vars.x=1": "a resume can change only `resources` and `retry`",
        "resources.tiem=1h": "resources.tiem: unknown key. Did you mean 'time'?",
        "resources.time=soon": "'soon' is not a duration",
        "steps.b.resources.time=1h": "the run has no step 'b'",
    }.items():
        assert message in workspace.launch("resume", override, status=2).stderr
    assert workspace.json("resume", "spec", "steps.a.resources.time=1h")["state"] == "succeeded"
    assert states(workspace.json("run", "spec.yaml")) == {"a": "cached"}


def test_another_card_leaves_the_steps_without_one_on_cpu(workspace):
    steps = {"a": shell("test $LAUNCH_ATTEMPT = 2"), "b": shell("true", needs=["a"], resources={"gpu": "none"})}
    workspace.write("spec.yaml", json.dumps({"resources": {"gpu": "t4", "cpu_fallback": True}, "steps": steps}))
    workspace.launch("run", "spec.yaml", status=1)
    first, second = workspace.json("resume", "resources.gpu=h100:2")["tasks"]
    assert (
        "2 CPU devices" in first["target"]
        and "H100" in first["target"]
        and first["plans"] is None
        and not second["cpu_fallback"]
    )


@on_every_backend
def test_one_task_is_cancelled_and_the_others_go_on(request, workspace, backend):
    site = site_for(request, workspace, backend)
    workspace.write("job.sh", CHECKPOINTING)
    steps = {
        "train": shell(
            """if [ ${vars.n} = 0 ]; then exec bash job.sh; fi; echo '{"loss": 1}' > ${output}/metrics.json"""
        ),
        "after": shell("true", needs=["train"]),
        "unwanted": reader("${outputs:train}", "index.json"),
        "low": reader("${best:train,loss,min}", "metrics.json"),
    }
    run = site.run({"vars": {"n": 0}, "sweep": {"vars.n": [0, 1]}, "steps": steps}, "--detach")["run"]
    wait_until(lambda: "started" in workspace.launch("logs", "train.0").stdout)
    after_first = states(workspace.json("cancel", run, "unwanted"))
    assert (after_first["unwanted"], after_first["train.0"]) == ("cancelled", "running")
    assert states(workspace.json("cancel", run, "train.0"))["train.0"] == "cancelled"
    ended = states(workspace.finished())
    assert [name for name, state in ended.items() if state == "succeeded"] == ["train.1", "after.1", "low"]
    assert ended["after.0"] == "skipped" and "already ended" in workspace.launch("cancel", run, "train.0").stderr
    assert (
        workspace.json("resume")["state"] == "succeeded"
        and "resumed from checkpoint" in workspace.launch("logs", "train.0").stdout
    )


@on_every_backend
def test_a_forced_step_replaces_its_cached_output(request, workspace, backend):
    site = site_for(request, workspace, backend)
    steps = {
        "a": shell("true", cache=True),
        "b": shell("date +%N > ${output}/n", cache=True, needs=["a"]),
        "c": reader("${output:b}", "n", cache=True),
    }

    def run(*flags):
        return list(states(site.run({"steps": steps}, *flags)).values()), workspace.launch("logs", "c").stdout

    (_, first), (forced, second) = run(), run("--force", "b")
    assert forced == ["cached", "succeeded", "succeeded"] and first != second
    assert run() == (["cached"] * 3, second)


def test_only_runs_a_step_or_a_task_and_what_it_needs(workspace):
    sweep_spec(workspace, {"show": reader("${output:train}"), "low": reader("${best:train,loss,min}")})
    assert list(states(workspace.json("run", "spec.yaml", "--only", "show.1"))) == ["train.1", "show.1"]
    planned = by_id(workspace.json("plan", "spec.yaml", "--only", "low", "--force", "train.1"))
    assert list(planned) == ["train.0", "train.1", "train.2", "low"] and planned["train.1"]["why"] == "--force names it"
    assert (
        "--only: the job has no step or task 'lo'. Did you mean 'low'?"
        in workspace.launch("run", "spec.yaml", "--only", "lo", status=2).stderr
    )
