"""Runs of commands through the real CLI, supervisor, worker and children."""

import json
import os
import pty
import subprocess
from pathlib import Path

import pytest
from workspaces import H100, T4, by_id, states

ECHO = "steps: {a: {command: [echo, hi]}}\n"


def test_outputs_flow_along_edges(workspace):
    workspace.write(
        "spec.yaml",
        r"""
        env: {TRICKY: "a 'b' \"c\"\n$HOME \\${x}"}
        steps:
          part: {command: [bash, -c, 'echo $LAUNCH_SHARD/$LAUNCH_SHARDS > "$LAUNCH_OUTPUT/n"'], shards: 2}
          sum:
            command: [bash, -c, 'cat "$PARTS"/shard-*/n; echo "$TRICKY"; echo "{\"loss\": 0.5}" > "$LAUNCH_OUTPUT/metrics.json"']
            env: {PARTS: "${output:part}"}
        """,
    )
    document = workspace.json("run", "spec.yaml")
    task = by_id(document)["sum"]
    assert (document["state"], task["state"], task["attempts"], task["cause"]) == ("succeeded", "succeeded", 1, None)
    assert task["metrics"] == {"loss": 0.5}
    assert workspace.launch("logs", "sum").stdout == "0/2\n1/2\na 'b' \"c\"\n$HOME ${x}\n"
    assert workspace.json("status", document["run"]) == document


def test_a_failure_shows_the_last_lines_and_loses_nothing(workspace):
    workspace.write(
        "spec.yaml",
        r"""
        steps:
          first: {command: [bash, -c, 'echo ran >> count']}
          flaky: {command: [bash, -c, 'seq 100; printf "\xff\e[2Jthe reason\n"; test -e fixed'], needs: [first]}
          after: {command: [echo], needs: [flaky]}
          last: {command: [echo], needs: [after]}
          apart: {command: [echo]}
        """,
    )
    shown = workspace.launch("run", "spec.yaml", status=1).stderr
    document = workspace.json("status")
    assert "the reason" in shown and "| 100" in shown and "| 50" not in shown and "\x1b" not in shown
    assert by_id(document)["flaky"]["log"] in shown
    assert by_id(document)["flaky"]["output"] is None
    assert list(states(document).values()) == ["succeeded", "failed", "skipped", "skipped", "succeeded"]

    workspace.write("fixed", "")
    (workspace.path / "spec.yaml").unlink()
    resumed = workspace.json("resume")
    assert (resumed["run"], resumed["state"], by_id(resumed)["flaky"]["attempts"]) == (document["run"], "succeeded", 2)
    assert workspace.read("count") == "ran"


def test_the_output_survives_a_retry(workspace):
    script = 'echo $LAUNCH_ATTEMPT >> "$LAUNCH_OUTPUT/seen"; test $LAUNCH_ATTEMPT = 3'
    workspace.write("spec.yaml", json.dumps({"steps": {"a": {"command": ["bash", "-c", script]}}}))
    assert by_id(workspace.json("run", "spec.yaml", "retry.failed=1", status=1))["a"]["attempts"] == 2
    task = by_id(workspace.json("run", "spec.yaml", "retry.failed=2"))["a"]
    assert Path(task["output"], "seen").read_text() == "1\n2\n3\n"


@pytest.mark.parametrize(
    ("step", "cause", "detail"),
    [
        ("command: [sleep, 600], resources: {time: 0.2s}", "timeout", "time limit"),
        ("command: [python, -c, 'bytearray(2**60)']", "oom", "out of memory"),
        ("command: [bash, -c, 'kill -SEGV $$']", "failed", "signal 11"),
        ("command: [no-such-program]", "failed", "cannot start no-such-program"),
    ],
)
def test_causes(workspace, step, cause, detail):
    workspace.write("spec.yaml", f"steps: {{a: {{{step}}}}}")
    task = by_id(workspace.json("run", "spec.yaml", status=1))["a"]
    assert (task["state"], task["cause"], task["attempts"]) == ("failed", cause, 1)
    assert detail in task["detail"]


@pytest.mark.parametrize(
    ("arguments", "status", "parts"),
    [
        (["run", "spec.yaml", "--gpu", "t44"], 2, ["--gpu", "Did you mean 't4'"]),
        (["run", "spec.yaml", "resources.gpu=t44"], 2, ["resources.gpu", "Did you mean 't4'"]),
        (["run", "spec.yaml", "rules.disable=[mash]"], 2, ["spec.yaml", "rules.disable", "'mesh'"]),
        (["run", "spec.yaml", "env.XLA_FLAGS=--xla_a 1"], 2, ["env.XLA_FLAGS", "'1' is not a flag"]),
        (["plan", "spec.yaml", "resources.gpu=h10"], 2, ["resources.gpu", "Did you mean 'h100'"]),
        (["run", "missing.yaml"], 2, ["missing.yaml"]),
        (["run", "spec.yaml", "--on", "locl"], 2, ["'local'"]),
        (["run", "spec.yaml", "--parallel", "pipeline"], 2, ["--parallel", "tensor"]),
        (["stats"], 2, ["'status'"]),
        (["status"], 2, ["no runs"]),
        (["run", "spec.yaml", "--gpu", "t4"], 3, ["no visible GPU", "cpu_fallback"]),
        (["run", "spec.yaml", "resources.nodes=2"], 3, ["2 nodes"]),
        (["plan", "spec.yaml", "--gpu", "t4", "rewrites.lalamo.activation_dtype=bfloat16"], 3, ["does not help"]),
    ],
)
def test_nothing_starts_after_an_error(workspace, arguments, status, parts):
    workspace.write("spec.yaml", ECHO)
    result = workspace.launch(*arguments, "--json", status=status)
    assert [part for part in parts if part not in result.stderr] == [], result.stderr
    assert json.loads(result.stdout)["error"] in result.stderr
    assert not (workspace.path / ".launch").exists()


def test_a_plan_needs_no_card(workspace):
    workspace.write("spec.yaml", ECHO)
    result = workspace.launch("plan", "spec.yaml", "--gpu", "t4", "--json")
    (task,) = json.loads(result.stdout)["tasks"]
    assert task["rewrites"] == {"lalamo.attention": "xla", "lalamo.activation_dtype": "float32"}
    assert (task["step"], task["point"], task["cached"]) == ("a", {}, False)
    assert "would refuse" in result.stderr
    shown = workspace.launch("plan", "spec.yaml", "--gpu", "t4").stdout
    assert all(f"{rule['id']}: {rule['why']}" in shown for rule in task["rules"])


def test_falling_back_to_cpu_is_said_and_recorded(workspace):
    workspace.write("spec.yaml", ECHO + "resources: {cpu_fallback: true}")
    result = workspace.launch("run", "spec.yaml", "--gpu", "t4", "--json")
    assert "Runs on CPU under a Tesla T4's settings" in result.stderr
    assert by_id(json.loads(result.stdout))["a"]["cpu_fallback"] is True


def test_a_broken_probe_refuses_to_fall_back(workspace):
    workspace.write("spec.yaml", ECHO + "resources: {gpu: t4, cpu_fallback: true}")
    workspace.fake_nvidia_smi("echo 'Driver/library version mismatch'; exit 18")
    assert "version mismatch" in workspace.launch("run", "spec.yaml", status=3).stderr


def test_the_worker_plans_for_the_card_that_it_got(workspace):
    workspace.write("spec.yaml", "steps: {a: {command: [bash, -c, 'echo $CUDA_VISIBLE_DEVICES $XLA_FLAGS']}}")
    workspace.fake_gpus(H100, T4)
    workspace.launch("run", "spec.yaml", "--gpu", "t4")
    assert workspace.launch("logs").stdout == "1 --xla_gpu_enable_triton_gemm=false\n"
    workspace.launch("run", "spec.yaml", "--gpu", "h100")
    assert workspace.launch("logs").stdout == "0\n"
    workspace.launch("run", "spec.yaml")
    assert workspace.launch("logs").stdout == "\n"


def test_following_logs_ends_with_the_run(workspace):
    script = "echo one; until [ -e go ]; do sleep 0.02; done; echo two"
    workspace.write(
        "spec.yaml", f"steps: {{a: {{command: [bash, -c, '{script}']}}, b: {{command: [echo, three], needs: [a]}}}}"
    )
    run = workspace.launch("run", "spec.yaml", "--detach").stdout.strip()
    with workspace.start("logs", run, "-f") as follower:
        assert [follower.stdout.readline() for _ in range(2)] == ["==> a <==\n", "one\n"]
        assert "still running" in workspace.launch("resume", status=2).stderr
        workspace.write("go", "")
        assert follower.stdout.read() == "two\n\n==> b <==\nthree\n"
    assert by_id(workspace.json("logs"))["a"]["lines"] == ["one", "two"]
    assert "'a'" in workspace.launch("logs", "aa", status=2).stderr


def test_a_newer_or_damaged_record_is_named(workspace):
    workspace.write("spec.yaml", ECHO)
    record = workspace.path / ".launch/runs" / workspace.json("run", "spec.yaml")["run"] / "run.json"
    record.write_text(record.read_text().replace('"format": 2', '"format": 99'))
    assert "Upgrade" in workspace.launch("status", status=2).stderr
    record.write_text("{")
    assert "its spare copy is read" in workspace.launch("status").stderr
    record.with_name("run.spare.json").unlink()
    assert f"{record} is damaged" in workspace.launch("status", status=2).stderr


USER_LANE = """
    import time
    from dataclasses import dataclass
    from pathlib import Path
    from launcher.lane import Lane, LaneError, setting

    @dataclass(frozen=True)
    class Settings:
        source: Path = setting("a file to count")
        wait_for: str = ""

    def run(settings, context):
        if not settings.source.read_text():
            raise LaneError("it is empty. Fill it.", key="source")
        for step in context.track("counting [red]", range(4)):
            time.sleep(0.25 * bool(settings.wait_for))
            while step == 3 and settings.wait_for and not Path(settings.wait_for).exists():
                time.sleep(0.02)
        context.warn("only roughly")
        return {"length": len(settings.source.read_text())}

    LANE = Lane(summary="Count", settings=Settings, run=run)
"""


@pytest.fixture
def user_lane(workspace):
    # It is called `jobs`, as many users' packages are, and there is a `launcher.py` beside the spec.
    workspace.write("site/jobs/__init__.py", USER_LANE)
    workspace.write("launcher.py", "raise SystemExit('shadowed')")
    workspace.write("site/mine-1.dist-info/METADATA", "Name: mine\nVersion: 1\n")
    workspace.write("site/mine-1.dist-info/entry_points.txt", "[launcher.lanes]\nmy.count = jobs:LANE\n")
    workspace.env["PYTHONPATH"] = str(workspace.path / "site")
    workspace.write("words.txt", "four")
    workspace.write("spec.yaml", "steps: {a: {lane: my.count, with: {source: words.txt}}}")
    return workspace


def test_a_users_package_adds_a_lane(user_lane):
    assert {"my.count", "quantize"} <= {lane["name"] for lane in user_lane.json("lanes")["lanes"]}
    assert "a file to count" in user_lane.launch("lanes", "my.count").stdout
    for state in ("succeeded", "cached"):
        task = by_id(user_lane.json("run", "spec.yaml"))["a"]
        assert (task["state"], task["metrics"], task["warnings"]) == (state, {"length": 4}, ["only roughly"])
    user_lane.write("site/jobs/helper.py", "changed = True")
    assert states(user_lane.json("run", "spec.yaml")) == {"a": "succeeded"}
    user_lane.write("words.txt", "")
    shown = user_lane.launch("run", "spec.yaml", status=1).stderr
    assert "steps.a.with.source: it is empty. Fill it." in shown and "Traceback" not in shown


def test_a_terminal_gets_bars_with_the_time_left(user_lane):
    screen, terminal = pty.openpty()
    user_lane.env |= {"TERM": "xterm", "COLUMNS": "120"}
    with user_lane.start(
        "run", "spec.yaml", "steps.a.with.wait_for=go", stderr=terminal, stdout=subprocess.DEVNULL
    ) as process:
        os.close(terminal)
        shown = b""
        while b"counting [red] 3/4, " not in shown or b" left" not in shown:
            shown += os.read(screen, 4096)
        user_lane.write("go", "")
        while b"a: succeeded" not in shown:
            shown += os.read(screen, 4096)
    os.close(screen)
    assert process.returncode == 0
    assert "━".encode() in shown
