"""Edits while a run is going, or between its stop and its resume."""

import json

import pytest
from sites import shell
from workspaces import by_id, states

WAITS = "echo started; until [ -e go ]; do sleep 0.02; done; cat data.txt job.sh > $LAUNCH_OUTPUT/result"


def write_spec(workspace, steps, **keys):
    workspace.write("data.txt", "one\n")
    workspace.write("job.sh", "# one\n")
    workspace.write("spec.yaml", json.dumps({"steps": steps, **keys}))


@pytest.mark.parametrize("name", ["data.txt", "job.sh"])
@pytest.mark.parametrize("is_undone_in_time", [False, True])
def test_a_result_whose_inputs_changed_meanwhile_is_not_cached(workspace, name, is_undone_in_time):
    write_spec(workspace, {"a": shell(WAITS, cache=True, inputs=["*.txt"])})
    original = (workspace.path / name).read_text()
    workspace.json("run", "spec.yaml", "--detach")
    workspace.logged("a", "started")
    workspace.write(name, "two\n")
    if is_undone_in_time:
        workspace.write(name, original)
    workspace.write("go", "")
    assert f"{name} changed while this task ran" in by_id(workspace.finished())["a"]["warnings"][0]
    workspace.write(name, original)
    assert states(again := workspace.json("run", "spec.yaml")) == {"a": "succeeded"}
    assert workspace.read_output(again, "a", "result") == "one\n# one"


def test_a_run_that_has_two_versions_of_the_code_says_so(workspace):
    write_spec(workspace, {"a": shell(WAITS), "b": shell("true", needs=["a"])})
    workspace.json("run", "spec.yaml", "--detach")
    workspace.logged("a", "started")
    workspace.write("job.sh", "# two\n")
    workspace.write("go", "")
    assert "job.sh changed after the run was submitted" in by_id(workspace.finished())["b"]["warnings"][0]


def test_work_that_is_resumed_after_an_edit_is_kept_but_not_cached(workspace):
    script = "cat data.txt >> ${output}/result; [ -e go ]"
    write_spec(workspace, {"first": shell("true"), "a": shell(script, cache=True, inputs=["data.txt"])})
    workspace.json("run", "spec.yaml", status=1)
    workspace.write("data.txt", "two\n")
    workspace.write("job.sh", "# two\n")
    workspace.write("go", "")
    resumed = workspace.json("resume")
    assert workspace.read_output(resumed, "a", "result") == "one\ntwo"
    assert "begun with other inputs" in by_id(resumed)["a"]["warnings"][0]
    assert "made before job.sh changed" in by_id(resumed)["first"]["warnings"][0]
    assert workspace.read_output(workspace.json("run", "spec.yaml"), "a", "result") == "two"


def test_unfinished_work_is_dropped_when_what_it_was_made_from_runs_again(workspace):
    steps = {"a": shell("echo $$ > ${output}/n"), "b": shell("cat ${output:a}/n >> ${output}/n; [ -e go ]")}
    write_spec(workspace, steps)
    failed = workspace.json("run", "spec.yaml", status=1)
    (workspace.path / by_id(failed)["a"]["output"] / "n").unlink()
    workspace.write("go", "")
    resumed = workspace.json("resume")
    assert workspace.read_output(resumed, "b", "n") == workspace.read_output(resumed, "a", "n")


def test_a_hit_waits_for_a_step_that_it_needs_and_is_keyed_by_it(workspace):
    steps = {
        "prepare": shell("sleep 0.2; cp data.txt prepared", inputs=["data.txt"]),
        "a": shell("cp prepared ${output}", needs=["prepare"], cache=True),
        "last": shell("rm prepared", needs=["a"]),
    }
    write_spec(workspace, steps)
    assert [states(workspace.json("run", "spec.yaml"))["a"] for _ in range(2)] == ["succeeded", "cached"]
    workspace.write("data.txt", "two\n")
    assert workspace.read_output(workspace.json("run", "spec.yaml"), "a", "prepared") == "two"
