"""Which edits make a cached command run again."""

import json
import subprocess

import pytest
from sites import shell
from workspaces import by_id, states

IMPORTS = "import helpers.numbers, os; open(os.environ['LAUNCH_OUTPUT'] + '/n', 'w').write(str(helpers.numbers.N))"


def cached(workspace, **step):
    workspace.write("spec.yaml", json.dumps({"steps": {"a": {"cache": True, **step}}}))


def state(workspace):
    return states(workspace.json("run", "spec.yaml"))["a"]


def why(workspace, *arguments):
    return by_id(workspace.json("plan", "spec.yaml", *arguments))["a"]["why"]


@pytest.mark.parametrize("command", [["python", "-m", "job"], ["bash", "-c", "python job.py"], ["python", "job.py"]])
def test_an_imported_module_counts_however_the_command_starts(workspace, command):
    workspace.write("job.py", IMPORTS)
    workspace.write("helpers/numbers.py", "N = 1")
    cached(workspace, command=command)
    assert [state(workspace), state(workspace)] == ["succeeded", "cached"]
    workspace.write("helpers/numbers.py", "N = 22")
    assert "file helpers/numbers.py differs" in why(workspace)
    assert workspace.read_output(workspace.json("run", "spec.yaml"), "a", "n") == "22"


@pytest.mark.parametrize("in_git", [False, True])
def test_configs_count_and_what_the_job_writes_does_not(workspace, in_git):
    if in_git:
        subprocess.run(["git", "init", "-q"], cwd=workspace.path, check=True)
    workspace.write("conf/model/small.yaml", "width: 1")
    writes = "mkdir -p outputs/$$ && echo $$ | tee outputs/$$/config.yaml train.log metrics.json state.json"
    cached(workspace, **shell(writes))
    assert [state(workspace), state(workspace)] == ["succeeded", "cached"]
    workspace.write("README.md", "Words.")
    workspace.write("other.yaml", "steps:\n  x: {command: [ls]}")
    assert state(workspace) == "cached"
    workspace.write("conf/model/small.yaml", "width: 2")
    assert [state(workspace), state(workspace)] == ["succeeded", "cached"]


def test_a_config_that_the_job_rewrites_is_named_with_the_fix(workspace):
    workspace.write("used.yaml", "1")
    cached(workspace, **shell("echo $$ > used.yaml"))
    assert "leave it out with `code:" in workspace.launch("run", "spec.yaml").stderr
    cached(workspace, **shell("echo $$ > used.yaml"), code=["!used.yaml"])
    assert [state(workspace), state(workspace)] == ["succeeded", "cached"]


def test_a_library_outside_the_project_and_its_version_count(workspace, tmp_path_factory):
    library = tmp_path_factory.mktemp("library")
    (library / "mine.py").write_text("A = 1")
    (metadata := library / "mine-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    workspace.env["PYTHONPATH"] = str(library)
    cached(workspace, command=["python", "-c", "import mine"])
    assert [state(workspace), state(workspace)] == ["succeeded", "cached"]
    (library / "mine.py").write_text("A = 2")
    assert state(workspace) == "succeeded"
    (metadata.rename(library / "mine-2.0.dist-info") / "METADATA").write_text("Name: mine\nVersion: 2.0\n")
    assert "package mine was 1.0 and is 2.0" in why(workspace)


@pytest.mark.parametrize("code", [["src/**/*.py"], ["src"], ["!scratch.py"]])
def test_a_step_narrows_its_code(workspace, code):
    workspace.write("src/deep/model.py", "1")
    workspace.write("scratch.py", "1")
    cached(workspace, command=["true"], code=code)
    state(workspace)
    workspace.write("scratch.py", "2")
    assert state(workspace) == "cached"
    workspace.write("src/deep/model.py", "2")
    assert state(workspace) == "succeeded"


def test_code_that_matches_nothing_is_refused(workspace):
    cached(workspace, command=["true"], code=["scr/*.py"])
    assert "steps.a.code" in (error := workspace.launch("run", "spec.yaml", status=2).stderr) and "scr/*.py" in error


def test_plan_says_why_a_step_will_run(workspace):
    workspace.write("data/a.csv", "1")
    cached(workspace, command=["true"], inputs=["data/*.csv"], env={"RATE": "0.1"})
    assert why(workspace) == "it has not run before"
    state(workspace)
    assert why(workspace) is None
    assert why(workspace, "steps.a.env.RATE=0.2").endswith("variable RATE was 0.1 and is 0.2")
    workspace.write("data/b.csv", "2")
    assert "file data/b.csv is new" in workspace.launch("plan", "spec.yaml").stdout
