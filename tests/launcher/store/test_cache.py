import os
import shutil

import pytest
from workspaces import by_id, states

from launcher.store.digests import Digests
from launcher.store.home import Home

CHAIN = """
    vars: {first: 1, second: 1}
    resources: {cpu_fallback: true}
    steps:
      a: {command: [bash, make.sh, "${vars.first}"], inputs: [data], cache: true}
      b: {command: [echo, "${output:a}", "${vars.second}"], cache: true}
      c: {command: [echo, "${output:b}"], cache: true}
      ordered: {command: [echo], needs: [a], cache: true}
      plain: {command: [echo]}
"""


@pytest.fixture
def reran(workspace):
    def run(*arguments):
        planned = [
            task["id"] for task in workspace.json("plan", "spec.yaml", *arguments)["tasks"] if not task["cached"]
        ]
        ran = [
            name for name, state in states(workspace.json("run", "spec.yaml", *arguments)).items() if state != "cached"
        ]
        assert planned == ran
        return " ".join(ran)

    workspace.write("spec.yaml", CHAIN)
    workspace.write("make.sh", "echo made")
    workspace.write("data/inner/file", "one")
    assert run() == "a b c ordered plain"
    return run


def test_a_setting_reruns_only_what_depends_on_it(reran):
    assert reran() == "plain"
    assert reran("vars.second=2") == "b c plain"
    assert reran("vars.first=2") == "a b c ordered plain"
    assert reran("steps.c.env.X=1") == "c plain"
    assert reran("resources.time=1h", "resources.cpus=2", "retry.failed=1") == "plain"


def test_contents_count_and_times_do_not(reran, workspace):
    workspace.write("data/inner/file", "one")
    assert reran() == "plain"
    workspace.write("data/inner/file", "two")
    assert reran() == "a b c ordered plain"
    workspace.write("make.sh", "echo changed")
    assert reran() == "a b c ordered plain"


def test_only_rewrites_that_change_numbers_tell_cards_apart(reran):
    assert reran("--gpu", "h100") == "plain"
    assert reran("--gpu", "t4") == "a b c ordered plain"
    assert reran("--gpu", "v100") == "plain"
    assert reran("--gpu", "t4:2") == "a b c ordered plain"


def test_a_deleted_entry_is_made_again(reran, workspace):
    shutil.rmtree(by_id(workspace.json("status"))["b"]["output"])
    assert by_id(workspace.json("resume"))["b"]["attempts"] == 2
    assert reran() == "plain"


def test_after_an_uncached_step_its_contents_decide(workspace):
    workspace.write(
        "spec.yaml",
        """
        steps:
          fetch: {command: [bash, -c, 'cp source "$LAUNCH_OUTPUT"']}
          use: {command: [cat, "${output:fetch}/source"], cache: true}
        """,
    )
    seen = []
    for text in ("one", "one", "two"):
        workspace.write("source", text)
        seen.append(states(workspace.json("run", "spec.yaml"))["use"])
    assert seen == ["succeeded", "cached", "succeeded"]


def test_a_failed_task_is_never_a_hit(workspace):
    workspace.write(
        "spec.yaml", """steps: {a: {command: [bash, -c, 'touch "$LAUNCH_OUTPUT/half"; false'], cache: true}}"""
    )
    assert [states(workspace.json("run", "spec.yaml", status=1))["a"] for _ in range(2)] == ["failed", "failed"]


def test_two_runs_share_one_task(workspace):
    script = "echo ran >> count; until [ -e go ]; do sleep 0.02; done"
    workspace.write("spec.yaml", f"steps: {{a: {{command: [bash, -c, '{script}'], cache: true}}}}")
    runs = [workspace.json("run", "spec.yaml", "--detach")["run"] for _ in range(2)]
    workspace.write("go", "")
    assert sorted(states(workspace.finished(run))["a"] for run in runs) == ["cached", "succeeded"]
    assert workspace.read("count") == "ran"


def test_a_large_file_is_hashed_again_after_an_edit_that_keeps_its_size_and_time(tmp_path):
    home, path = Home(tmp_path / "home"), tmp_path / "weights"
    home.create()
    path.write_bytes(b"a" * 2**23)
    before, stat = Digests(home).of(path), path.stat()
    assert len(list(home.digests.iterdir())) == 1 and Digests(home).of(path) == before
    path.write_bytes(b"b" * 2**23)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert Digests(home).of(path) != before
