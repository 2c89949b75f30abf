"""Submitting and reading runs from Python. Each test's program runs as a user's would, in a process of its own."""

import re
import shutil
import subprocess
import sys
import textwrap

import environments
import polars
import pytest
from experiments import reader, sweep_spec
from hypothesis import given
from hypothesis import strategies as st
from manual import follow, sections
from sites import CHECKPOINTING
from workspaces import ROOT, doc_examples

from launcher.report.flat import typed_rows
from launcher.report.results import Table


def run_python(workspace, program):
    command = [sys.executable, "-W", "error", "-c", "from launcher import api\n" + textwrap.dedent(program)]
    result = subprocess.run(command, cwd=workspace.path, env=workspace.env, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result


def test_a_sweep_is_submitted_found_again_and_tabulated(workspace):
    sweep_spec(workspace, {"low": reader("${best:train,loss,min}")}, special={"3 0": "nan", "4 0": "fail"})
    result = run_python(
        workspace,
        """
        import json, math, polars
        run = api.submit("spec.yaml", {"sweep.vars.rate": range(2, 5), "env.NOTE": "a,b"}, tags="mine")
        status = run.wait()
        assert status == run.status() == json.loads(json.dumps(status)) and status["state"] == "failed"
        assert set(status["tasks"][0]) == set(api.TaskDocument.__annotations__)
        assert run.logs("low") == "2 0" and "==> train.2 (rate=4 seed=0) <==\\ndiverged" in run.logs()
        assert (run.fetch("train.0", to="out")["train.0"] / "model").read_text() == "2 0"
        later = api.submit("spec.yaml", ["vars.rate=1,2"], multirun=True, only="train")
        assert [task["state"] for task in later.wait()["tasks"]] == ["succeeded"] * 2
        assert [each.id for each in api.runs()] == [later.id, run.id] == [api.open().id, api.open(run.id[-9:]).id]
        assert [each.id for each in api.runs(name="tune", state="failed", tags=["mine"])] == [run.id]
        frame = polars.DataFrame(run.table()).filter(step="train")
        assert frame["vars.rate"].to_list() == [2, 3, 4] and frame["loss"].dtype == polars.Float64
        assert frame["loss"][0] == 0 and math.isnan(frame["loss"][1]) and frame["loss"][2] is None
    """,
    )
    assert result.stdout == result.stderr == ""


def test_the_manuals_example(workspace):
    follow(workspace, re.sub(r"```sh.*?```", "", sections("experiments.md")[""], flags=re.S))
    printed = run_python(workspace, doc_examples("api.md", "python")[1]).stdout
    assert printed.startswith("succeeded") and printed.index(" 0.1 ") < printed.index(" 0.03 ") < printed.index(
        " 0.01 "
    )


def test_a_notebook_keeps_its_signal_handlers_and_can_use_threads(workspace):
    workspace.write("job.sh", CHECKPOINTING), workspace.write("spec.yaml", "steps: {a: {command: [bash, job.sh]}}")
    run_python(
        workspace,
        """
        import os, signal, time
        from concurrent.futures import ThreadPoolExecutor

        def refuse(*_):
            raise AssertionError("the notebook's process must be left as it is")

        signal.signal = signal.set_wakeup_fd = os.fork = refuse
        run = api.submit("spec.yaml")
        while "started" not in run.logs():
            time.sleep(0.05)
        try:
            run.wait(timeout=0.1)
        except TimeoutError:
            assert run.status()["state"] == "running"
        else:
            raise AssertionError("it cannot have ended")
        run.cancel()
        assert run.status()["state"] == "cancelled"
        resumed = ThreadPoolExecutor().submit(lambda: run.resume({"resources.time": "1h"}).wait()).result()
        assert resumed["state"] == "succeeded" and len(resumed["resumes"]) == 1
    """,
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            "submit('spec.yaml', {'vars.rat': 1})",
            "LaunchError spec.yaml, override 'vars.rat=1': vars.rat: the spec has no variable",
        ),
        ("submit('spec.yaml', gpu='t4')", "Refusal step train"),
        ("submit('spec.yaml', {'vars.rate': object()})", "LaunchError an override cannot have the type object"),
        ("submit('spec.yaml', ['secrets=[HIDDEN]', 'resources.time=some-token'])", "'[secret]' is not a duration"),
        ("submit('spec.yaml', parallel='tenser')", "Did you mean 'tensor'?"),
        ("submit('absent.yaml')", "LaunchError absent.yaml: cannot read the file"),
        ("open('tune')", "LaunchError there are no runs"),
    ],
)
def test_bad_input_raises(workspace, call, message):
    sweep_spec(workspace)
    workspace.env["HIDDEN"] = "some-token"
    program = f"try:\n    api.{call}\nexcept api.LaunchError as error:\n    print(type(error).__name__, error)"
    assert message in run_python(workspace, program).stdout


CELL = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["NaN", "text", [1], {"a": 1}])


@given(st.lists(st.tuples(CELL, st.sampled_from([1, 150])), min_size=1, max_size=3))
def test_polars_takes_a_column_of_any_values(stretches):
    values = [value for value, count in stretches for _ in range(count)]
    frame = polars.DataFrame(typed_rows(Table(["metric"], [[value] for value in values])))
    assert all(cell is not None for cell, value in zip(frame["metric"], values, strict=True) if value is not None)


@pytest.mark.slow
def test_the_adaptive_search_example(workspace):
    shutil.copytree(ROOT / "examples/adaptive_search", workspace.path, dirs_exist_ok=True)
    workspace.env["PYTHONPATH"] = str(environments.optuna_and_pandas())
    printed = subprocess.check_output([sys.executable, "search.py"], cwd=workspace.path, env=workspace.env, text=True)
    best = float(re.search(r"loss of (\S+)", printed)[1])
    tasks = workspace.json("report", "--tag", "optuna", "--sort", "loss")["tasks"]
    assert len(tasks) == 20 and tasks[-1]["state"] == "failed" and best == pytest.approx(tasks[0]["loss"], rel=0.01)
    assert best < 1e-3
    run_python(
        workspace,
        """
        import pandas
        frame = pandas.DataFrame([row for run in api.runs() for row in run.table()])
        assert len(frame) == 20 and frame["loss"].dtype == frame["vars.learning_rate"].dtype == float
    """,
    )
