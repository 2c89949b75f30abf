"""`${output}`, and the warnings about variables that nothing expands and swept keys that nothing reads."""

import json
from pathlib import Path

import pytest
from workspaces import by_id

from launcher.base.errors import LaunchError
from launcher.spec.document import Document
from launcher.spec.graph import build_job, shared_options
from launcher.spec.schema import fill_outputs
from launcher.spec.steps import Flags


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def build(spec, *overrides):
        Path("s.yaml").write_text(spec if isinstance(spec, str) else json.dumps(spec))
        return build_job(Document(Path("s.yaml"), overrides), Flags())

    return build


def test_each_point_and_shard_gets_its_own_folder(workspace):
    script = 'test "$1" = "$LAUNCH_OUTPUT" && test "$OUT" = "$1/x" && output=mine && echo \\${output} $2 > "$OUT"'
    step = {"command": ["sh", "-c", script, "sh", "${output}", "${vars.n}"], "shards": 2, "cache": True}
    spec = {"vars": {"n": 0}, "sweep": {"vars.n": [1, 2]}, "env": {"OUT": "${output}/x"}, "steps": {"a": step}}
    workspace.write("s.yaml", json.dumps(spec))
    tasks = by_id(workspace.json("run", "s.yaml"))
    assert [Path(tasks[f"a.{index}"]["output"], "shard-1/x").read_text() for index in (0, 1)] == [
        "mine 1\n",
        "mine 2\n",
    ]
    assert {task["state"] for task in workspace.json("run", "s.yaml")["tasks"]} == {"cached"}


@pytest.mark.parametrize("word", ["${output}", "${vars.output}", "${ output }", "${oc.select:vars.no,${output}}"])
def test_it_makes_no_edge_and_stays_a_placeholder(job, word):
    (task,) = job({"vars": {"output": "${output}"}, "steps": {"a": {"command": ["echo", word]}}}).tasks
    assert not task.needs and fill_outputs(task.command, {}) == list(task.command)
    assert fill_outputs(task.command, {".": "/own"}) == ["echo", "/own"]


def test_a_command_that_is_not_recorded_gets_the_working_folder():
    assert shared_options(Document(None, ["env.OUT=${output}/x"])).env == {"OUT": f"{Path.cwd()}/x"}


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"command": ["a"], "inputs": ["${output}/x"]}, r"a.inputs: \$\{output\} is empty until"),
        ({"command": ["a", "${LAUNCH_OUTPUT}"]}, r"own folder, write \$\{output\}\.$"),
        ({"lane": "quantize", "with": {"model": "a/b", "sketch": "${output}"}}, "sketch: this setting is a path"),
    ],
)
def test_mistakes(job, step, message):
    with pytest.raises(LaunchError, match=message):
        job({"steps": {"a": step}})


@pytest.mark.parametrize(
    ("command", "places"),
    [
        (["python", "train.py", "out=$LAUNCH_OUTPUT"], [2]),
        (["python", "train.py", "\\${LAUNCH_SHARD}", "-c", "$LAUNCH_SHARDS"], [2, 4]),
        (["bash", "train.sh", "-c", "$LAUNCH_OUTPUT"], [3]),
        (["sh", "-c", 'echo "$1" $LAUNCH_OUTPUT', "sh", "$LAUNCH_ATTEMPT"], [4]),
        (["env", "X=$LAUNCH_OUTPUT", "bash", "-c", "echo $LAUNCH_OUTPUT"], [1]),
        (["python", "-c", "open('$LAUNCH_OUTPUT/x')"], [2]),
        (["/bin/bash", "-lc", "echo $LAUNCH_OUTPUT"], []),
        (["uv", "run", "zsh", "-eo", "pipefail", "-c", "--", "echo $LAUNCH_OUTPUT"], []),
        (["bash", "-c", "-o", "pipefail", "echo $LAUNCH_OUTPUT"], []),
        (["python", "-c", "import os; os.environ['LAUNCH_OUTPUT']"], []),
        (["python", "-c", "import os; os.path.expandvars('$LAUNCH_OUTPUT')"], []),
        (["echo", "$LAUNCH_OUTPUTS"], []),
    ],
)
def test_words_that_no_shell_expands(job, command, places):
    warnings = job({"steps": {"a": {"command": command}}}).warnings
    assert [line.split(": ")[1] for line in warnings] == [f"steps.a.command.{place}" for place in places]


def test_plan_and_run_warn_once_with_the_line(workspace):
    workspace.write(
        "s.yaml",
        "vars: {n: 0, unread: 0}\nenv:\n  OUT: $LAUNCH_OUTPUT\nsweep:\n  vars.n: [1, 2]\n  vars.unread: [1, 2]\n"
        "steps:\n  a:\n    command:\n      - echo\n      - $LAUNCH_SHARD ${vars.n}\n  b: {command: [echo]}\n",
    )
    for verb in ("plan", "run"):
        warnings = [line for line in workspace.launch(verb, "s.yaml").stderr.splitlines() if "warning" in line]
        assert [line.split(": ")[1:3] for line in warnings] == [
            ["s.yaml:11", "steps.a.command.1"],
            ["s.yaml:3", "env.OUT"],
            ["s.yaml:6", "sweep.vars.unread"],
        ]
