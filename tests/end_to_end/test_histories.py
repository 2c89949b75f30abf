"""A few random histories of a project, and some that are rare. benchmarks/many_histories.py goes through many more."""

import shutil

import pytest
from histories import History, explore
from workspaces import wait_until


def test_no_result_is_wrong_without_a_warning():
    seen = explore(0, histories=5, steps=6)
    kinds = "right and succeeded", "right and cached", "result with a warning", "edit in a task", "kill", "damage"
    assert all(seen[kind] for kind in kinds), seen


@pytest.fixture
def history():
    history = History()
    yield history
    history.teardown()


def test_a_resume_after_the_list_of_code_was_lost(history):
    history.run()
    history.cut_and_resume(back=0, step="a", name="code.json", share=1)
    history.edit(what="config", then="resume")


@pytest.mark.parametrize("step", ["a", "b"])
def test_a_mixed_result_whose_status_was_lost(history, step):
    history.disturbed("run", 0, step, [("edit", "module")], "go on")
    history.cut_and_resume(back=0, step=step, name="status", share=1)


def test_a_cache_hit_of_an_edit_that_was_undone(history):
    history.disturbed("run", 0, "a", [], "cancel")
    shutil.rmtree(next(history.workspace.path.glob(".launch/cache/v1/*.partial")))
    history.edit(what="module", then="run")
    history.resume(back=1)
    history.change("module")
    history.resume(back=1)


def test_a_checkpoint_of_an_edit_that_was_undone(history):
    (gate := history.gates / "b").touch()
    (history.gates / "a").touch()
    run = history.add(history.workspace.json("run", "spec.yaml", "--detach")["run"])
    wait_until((history.gates / "a.reached").exists)
    history.change("module")
    (history.gates / "a").unlink()
    wait_until((history.gates / "b.reached").exists)
    history.workspace.launch("cancel", run.id)
    gate.unlink()
    history.edit(what="module", then="resume")
