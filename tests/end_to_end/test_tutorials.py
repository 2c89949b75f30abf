"""The tutorials' slow parts and the manual's Slurm examples, from the pages' own code blocks."""

import re
import shutil

import pytest
from experiments import on_every_backend, site_for
from manual import follow, sections
from random_model import made_up_text
from workspaces import T4, by_id, states


def test_a_script_goes_to_slurm(slurm, workspace):
    page = sections("tutorial-script.md")
    workspace.fake_gpus(T4, T4)
    printed = follow(
        workspace, page["1. Write the script"], page["3. Describe the job in a spec"], page["6. Run it on Slurm"]
    )
    assert "--gres=gpu:t4:1" in printed and "final loss 0.0012" in printed
    tasks = workspace.json("status")["tasks"]
    assert [task["state"] for task in tasks] == ["succeeded"] * 4
    assert ["T4" in task["target"] for task in tasks] == [task["step"] == "train" for task in tasks]
    assert sorted(path.read_text() for path in workspace.path.glob("results/*/weight.txt")) == ["0.997\n", "2.965\n"]


@on_every_backend
def test_the_tutorials_sweep_is_picked_from_and_compared(request, workspace, backend):
    site_for(request, workspace, backend)
    page = sections("tutorial-script.md")
    picking = page["5. Pick the winner, and compare"].replace("launch run ", f"launch run --on {backend} ")
    picking = picking.replace("launch ls", "launch ls\nlaunch fetch")
    printed = follow(workspace, page["1. Write the script"], page["3. Describe the job in a spec"], picking)
    assert "is train.2 (learning_rate=0.1)" in printed and "is train.3 (learning_rate=0.2)" in printed
    assert workspace.launch("logs", "show").stdout == "3.000\n"
    assert list(states(workspace.json("status")).values()) == ["cached"] * 3 + ["succeeded"] * 2
    compared = (workspace.path / "compared.html").read_text()
    charts = dict(re.findall(r"<figcaption>(.*?)</figcaption>(.*?)</figure>", compared, re.S))
    assert charts["train: loss against learning_rate"].count("<circle") == charts["loss"].count("<polyline") == 4


@pytest.mark.parametrize("page", ["remote.md", "slurm.md"])
def test_a_pages_opening_example_runs_on_slurm(slurm, workspace, page):
    workspace.fake_gpus(T4, T4)
    follow(workspace, sections(page)[""])
    assert states(workspace.json("status")) == {"card": "succeeded", "show": "succeeded"}
    assert "Tesla T4" in workspace.launch("logs", "show").stdout


@pytest.mark.slow
def test_a_model_becomes_int4(workspace, tiny_folder):
    shutil.copytree(tiny_folder, workspace.path / "my-model")
    workspace.write("train.txt", made_up_text(1, 20000))
    workspace.write("test.txt", made_up_text(2, 2000))
    follow(workspace, *sections("tutorial-model.md").values())
    document = workspace.json("status")
    assert {step for step, state in states(document).items() if state != "cached"} == {"dataset", "train", "eval_qad"}
    nearest, yaqa, qad = (by_id(document)[step]["metrics"]["kl"] for step in ("eval_rtn", "eval_yaqa", "eval_qad"))
    assert nearest > yaqa > 0 and nearest > qad > 0
    assert "train.txt" in (workspace.path / "int4/train/model/README.md").read_text()
