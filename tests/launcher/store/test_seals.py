"""A published output stays what it was, or is made again."""

import json
import os
from pathlib import Path

import pytest
from sites import shell
from workspaces import by_id, states

from launcher.store.seals import Seal

MAKE = "echo making $$; echo $$ > $LAUNCH_OUTPUT/result"
STEPS = {
    "a": shell(MAKE, cache=True),
    "b": shell("cp ${output:a}/result ${output}", cache=True),
    "c": shell("cp ${output:b}/result ${output}"),
}


def overwrite(path, text):
    """As a tool that keeps sizes and times would."""
    before = path.stat()
    path.chmod(0o644)
    path.write_text(text.ljust(before.st_size)[: before.st_size])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


DAMAGE = {
    "result was changed": lambda folder: overwrite(folder / "result", "x"),
    "result was removed": lambda folder: (folder / "result").unlink(),
    "extra was added": lambda folder: (folder / "extra").touch(),
    "its seal was removed or damaged": lambda folder: Path(f"{folder}.seal").write_text("{"),
}


def run(workspace, steps, status=0):
    workspace.write("spec.yaml", json.dumps({"steps": steps}))
    return workspace.json("run", "spec.yaml", status=status)


@pytest.mark.parametrize("verb", [["run", "spec.yaml"], ["resume"]])
@pytest.mark.parametrize("problem", DAMAGE)
def test_a_damaged_output_is_made_again_with_all_that_was_made_from_it(workspace, problem, verb):
    first = run(workspace, STEPS)
    old = workspace.read_output(first, "c", "result")
    DAMAGE[problem](Path(by_id(first)["a"]["output"]))
    assert problem in by_id(workspace.json("status"))["a"]["warnings"][0]
    assert problem in workspace.launch("fetch", "--to", "copies", status=2).stderr
    again = workspace.json(*verb)
    results = {workspace.read_output(again, step, "result") for step in STEPS}
    assert len(results) == 1 and old not in results


def test_a_follower_that_writes_to_its_input_spoils_nothing(workspace):
    careless = shell("chmod u+w ${output:a}/result; echo more >> ${output:a}/result", cache=True)
    first = run(workspace, {"a": STEPS["a"], "b": careless})
    assert "is not cached" in by_id(first)["b"]["warnings"][0]
    assert states(again := run(workspace, {"a": STEPS["a"]})) == {"a": "succeeded"}
    assert not (Path(by_id(again)["a"]["output"]) / "result").stat().st_mode & 0o222


def test_new_times_alone_are_no_damage(tmp_path):
    (folder := tmp_path / "output").mkdir()
    (folder / "weights").write_text("1")
    Seal.of(folder).write(folder)
    os.link(folder / "weights", tmp_path / "link")
    os.utime(folder / "weights", (1, 1))
    assert Seal.read(folder).breach(folder) is None


@pytest.mark.parametrize("cache", [False, True])
def test_links_and_saved_paths_outlive_publishing_and_fetching(workspace, cache):
    workspace.write("outside", "o")
    script = "cd ${output}; echo w > ckpt; ln -s $PWD/ckpt latest; ln -s $OLDPWD/outside .; echo $PWD/ckpt > path"
    done = run(workspace, {"a": shell(script, cache=cache)})
    workspace.launch("gc")
    assert Path(workspace.read_output(done, "a", "path")).read_text() == "w\n"
    workspace.launch("fetch", "--to", "copies")
    (workspace.path / ".launch").rename(workspace.path / "moved")
    (workspace.path / "outside").unlink()
    assert [(workspace.path / "copies/a" / name).read_text() for name in ("latest", "outside")] == ["w\n", "o"]
    assert (workspace.path / "copies/a/ckpt").stat().st_mode & 0o200


def test_a_hit_shows_the_log_that_made_it(workspace):
    first = run(workspace, STEPS)
    workspace.launch("gc", run(workspace, STEPS) and first["run"])
    assert states(again := run(workspace, STEPS))["a"] == "cached"
    assert f"making {workspace.read_output(again, 'a', 'result')}" in workspace.launch("logs", "a").stdout


def test_modal_gives_back_links_and_the_log_of_a_hit(modal):
    steps = {"a": shell(MAKE + "; ln -s ${output}/result ${output}/latest", cache=True)}
    assert [states(modal.run({"steps": steps}))["a"] for _ in range(2)] == ["succeeded", "cached"]
    output = Path(modal.workspace.json("fetch")["tasks"][0]["output"])
    assert (output / "latest").is_symlink()
    assert f"making {(output / 'latest').read_text()}" in modal.workspace.launch("logs", "a").stdout
