"""A lane's time by phase. Sleeping gives each phase a least time, and the worker's own clock bounds their sum."""

import json
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest
from workspaces import Workspace, by_id

LANE = """
    import time
    from dataclasses import dataclass
    from importlib import import_module
    from launcher.lane import Lane, phase

    @dataclass(frozen=True)
    class Settings:
        pass

    def run(settings, context):
        if context.attempt == 1:
            with phase("of my own"):
                time.sleep(0.3)
            raise RuntimeError("the first attempt fails")
        import_module("slow_to_import")
        import jax

        @jax.jit
        def inner(x):
            time.sleep(1)
            return x + 1

        with phase("load"):
            time.sleep(0.2)
            jax.jit(lambda x: 2 * inner(x))(1.0)
        return {}

    LANE = Lane(summary="", settings=Settings, run=run)
"""


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    with Workspace(tmp_path_factory.mktemp("phases")) as workspace:
        workspace.write("site/timed.py", LANE)
        workspace.write("site/slow_to_import.py", "import time; time.sleep(2)")
        workspace.write("site/timed-1.dist-info/METADATA", "Name: timed\nVersion: 1\n")
        workspace.write("site/timed-1.dist-info/entry_points.txt", "[launcher.lanes]\ntimed = timed:LANE\n")
        workspace.env["PYTHONPATH"] = str(workspace.path / "site")
        workspace.write("spec.yaml", "steps: {lane: {lane: timed}, command: {command: ['true']}}")
        workspace.launch("run", "spec.yaml", status=1)
        yield workspace, by_id(workspace.json("resume"))


def test_each_second_counts_once_and_in_its_own_phase(finished):
    task = finished[1]["lane"]
    phases = task["phases"]
    assert list(phases) == ["start", "load", "compile", "disk", "of my own", "other"]
    assert phases["start"] >= 2 and phases["load"] >= 0.2 and phases["compile"] >= 1 and phases["of my own"] >= 0.3
    # Counting the nested trace twice, or as loading too, would add a second that the task did not take.
    assert task["seconds"] - 0.01 <= sum(phases.values())
    assert sum(phases.values()) - phases["disk"] < task["seconds"] + 1
    assert finished[1]["command"]["phases"] == {} and task["gpu_busy"] is None


def test_the_report_shows_the_phases(finished):
    workspace, tasks = finished
    assert "compile (s)" in workspace.launch("report").stdout
    report = workspace.json("report")
    assert [row["phases.compile"] for row in report["tasks"]] == [tasks["lane"]["phases"]["compile"], None]
    assert "<th>of my own (s)</th>" in Path(report["html"]).read_text()


def test_a_status_without_phases_still_opens(workspace):
    workspace.write("spec.yaml", "steps: {command: {command: ['true']}}")
    workspace.launch("run", "spec.yaml")
    [path] = workspace.path.glob(".launch/runs/*/tasks/command/status.json")
    stored = json.loads(path.read_text())
    del stored["phases"], stored["gpu_busy"]
    path.write_text(json.dumps(stored))
    assert "succeeded" in workspace.launch("report").stdout


def test_waiting_for_another_threads_compilation_counts_as_compiling():
    program = """
        import threading, time
        from launcher.base.phases import phase_seconds
        from launcher.child.timing import time_imports_and_compilation

        time_imports_and_compilation()
        import jax

        def slowly(event, *_, **__):
            if event.endswith("backend_compile_duration"):
                began.set()
                time.sleep(2)

        value, began, function = jax.numpy.ones(3), threading.Event(), jax.jit(lambda x: x + 1)
        jax.monitoring.register_scalar_listener(slowly)
        threading.Thread(target=lambda: function.lower(value).compile()).start()
        began.wait()
        before = phase_seconds()["compile"]
        function(value)
        print(phase_seconds()["compile"] - before)
    """
    assert float(subprocess.check_output([sys.executable, "-c", dedent(program)])) > 1


def test_logging_a_curve_does_not_import_pytorch(tmp_path):
    (tmp_path / "torch.py").write_text("Tensor = list")
    program = """
        import pathlib, sys
        from launcher.child.curves import CurveWriter

        log = CurveWriter(pathlib.Path())
        log(0, loss=1.0)
        log.close()
        assert "tensorboardX" in sys.modules and "torch" not in sys.modules
        import torch
    """
    subprocess.run([sys.executable, "-c", dedent(program)], cwd=tmp_path, check=True)
