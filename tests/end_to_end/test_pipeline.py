"""configs/qad.yaml, in real child processes over real lalamo, with launch installed from a git URL."""

import json
import re
from pathlib import Path

import pytest
from environments import installed
from random_model import made_up_text
from workspaces import CONFIGS, Workspace, by_id, states, stock_reply

SPEC = CONFIGS / "qad.yaml"
EVALUATIONS = ("eval_rtn", "eval_yaqa", "eval_qad")

# The same weights give the same KL on any mesh, up to the order of float32 sums.
SAME_MODEL_TOLERANCE = 1e-4
# YAQA and QAD feed those last digits into rounding decisions, and so end at different models that are as good.
PIPELINE_TOLERANCE = 0.05


def divergences(document):
    return [by_id(document)[step]["metrics"]["kl"] for step in EVALUATIONS]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Workspace(tmp_path_factory.mktemp("pipeline")) as workspace:
        workspace.program = [installed(tmp_path_factory.mktemp("git"), "git", lanes=True).with_name("launch")]
        workspace.launch("init")
        workspace.write("train.txt", made_up_text(1, 20000))
        workspace.write("test.txt", made_up_text(2, 4000))
        yield workspace


@pytest.fixture(scope="module")
def job(tiny_folder):
    data = [f"vars.model={tiny_folder}", "vars.data=train.txt", "vars.eval_data=test.txt"]
    sizes = ["vars.samples=64", "vars.tokens=128", "vars.steps=150", "steps.calibrate.shards=2", "resources.cpus=1"]
    # The refit's programs are then the same.
    sizes.append("steps.quantize.with.batch_size=1")
    return ["configs/qad.yaml", *data, *sizes, *(f"steps.{step}.with.tokens=128" for step in EVALUATIONS)]


@pytest.fixture(scope="module")
def one_device(shared, job):
    return shared.json("run", *job, "--gpu", "t4")


def test_kl_falls_from_nearest_to_yaqa_to_qad(shared, one_device):
    nearest, yaqa, qad = divergences(one_device)
    assert nearest > yaqa > qad > 0
    assert by_id(one_device)["eval_qad"]["metrics"]["activations"] == "float32"
    assert stock_reply(shared, one_device).strip()
    card = Path(by_id(one_device)["train"]["output"], "model/README.md").read_text()
    assert re.findall(r"## \d\. (.*)", card) == [
        "model.import",
        "yaqa.calibrate",
        "quantize",
        "qad.dataset",
        "qad.train",
    ]
    assert "tiny model" in card and "train.txt" in card
    page = Path(shared.json("report", one_device["run"])["html"]).read_text()
    assert all(title in page for title in ("KL against size", "Training loss", "Validation loss", "Error by layer"))


def test_the_same_command_again_is_all_cache_hits_and_imports_no_jax(shared, job, one_device):
    shared.env["PYTHONPROFILEIMPORTTIME"] = "1"
    result = shared.launch("run", *job, "--gpu", "t4")
    del shared.env["PYTHONPROFILEIMPORTTIME"]
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert "omegaconf" in imported and not imported & {"jax", "jaxlib", "lalamo", "torch", "numpy"}
    again = shared.json("status")
    assert set(states(again).values()) == {"cached"} and divergences(again) == divergences(one_device)
    assert f"{by_id(again)['train']['output']}/model\n" in result.stdout
    assert all(f"{kl:.4g}" in result.stdout for kl in divergences(again))
    assert "on CPU under a Tesla T4's settings" in result.stdout


@pytest.mark.parametrize(
    ("change", "reruns"),
    [
        ("vars.steps=9", {"train", "eval_qad"}),
        ("steps.quantize.with.damping=0.5", {"quantize", "eval_yaqa", "train", "eval_qad"}),
        ("vars.eval_data=builtin:heldout", set(EVALUATIONS)),
    ],
)
def test_a_setting_reruns_only_what_depends_on_it(shared, job, one_device, change, reruns):
    assert {
        task["step"] for task in shared.json("plan", *job, change, "--gpu", "t4")["tasks"] if not task["cached"]
    } == reruns


@pytest.mark.parametrize(
    ("changes", "given"),
    [
        (["steps.calibrate=null", "steps.quantize.with={method: rtn, sketch: null}"], (True, False)),
        (["steps.quantize=null", "steps.eval_yaqa=null", "steps.train.with.model=${output:rtn}"], (False, False)),
    ],
)
def test_the_refit_follows_the_quantize_step(shared, job, changes, given):
    settings = by_id(shared.json("plan", *job, *changes, "--gpu", "t4"))["train"]["settings"]
    assert (bool(settings["original"]), bool(settings["sketch"])) == given


def test_lanes_keep_their_compiled_programs_in_the_state_folder(workspace, tiny_folder):
    del workspace.env["JAX_COMPILATION_CACHE_DIR"]
    workspace.env |= {"JAX_LOG_COMPILES": "1", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    step = {"lane": "qad.dataset", "with": {"model": str(tiny_folder), "data": "builtin:heldout", "samples": 2}}
    workspace.write("spec.yaml", json.dumps({"steps": {"data": step}}))
    hits = []
    for seed in (1, 2):
        workspace.launch("run", "spec.yaml", f"steps.data.with.seed={seed}")
        hits.append("cache hit for 'jit_run_block'" in workspace.launch("logs").stdout)
    assert hits == [False, True] and list(workspace.path.glob(".launch/compiled/*/jit_run_block*"))


def test_tensor_parallel_gives_the_one_device_kl(shared, job, one_device):
    document = shared.json("run", *job, "--gpu", "t4:2", "--parallel", "tensor")
    assert by_id(document)["train"]["state"] == "succeeded" and "2 CPU devices" in by_id(document)["train"]["target"]
    assert divergences(document)[0] == pytest.approx(divergences(one_device)[0], rel=SAME_MODEL_TOLERANCE)
    assert divergences(document) == pytest.approx(divergences(one_device), rel=PIPELINE_TOLERANCE)


def training_spec(shared, one_device):
    tasks = by_id(one_device)
    # Three sequences do not split evenly over two devices.
    settings = {"model": tasks["quantize"]["output"], "data": tasks["dataset"]["output"], "steps": 3, "batch_size": 3}
    spec = {"resources": {"cpu_fallback": True, "cpus": 1}, "steps": {"train": {"lane": "qad.train", "with": settings}}}
    return shared.write("train.yaml", json.dumps(spec))


def test_the_other_meshes_train_alike(shared, one_device):
    spec, meshes = training_spec(shared, one_device), "sweep.resources.parallel=[replicated,data,fsdp]"
    (alone,) = shared.json("run", spec, "--gpu", "t4")["tasks"]
    losses = [task["metrics"]["train_kl"] for task in shared.json("run", spec, meshes, "--gpu", "t4:2")["tasks"]]
    assert losses == pytest.approx([alone["metrics"]["train_kl"]] * 3, rel=1e-3)


def test_without_the_mesh_rule_jax_fails(shared, one_device):
    """In a user's own script, which takes a gradient. The lanes name every sharding, and get by without the rule."""
    script = """
        import sys
        import lalamo, equinox, jax
        from lalamo.utils.sharding import ShardingConfig

        model = lalamo.LanguageModel.load(sys.argv[1], ShardingConfig.tensor_parallel(jax.devices()))
        equinox.filter_grad(lambda decoder: jax.tree.leaves(decoder)[0].astype("float32").sum())(model.decoder)
    """
    command = ["python", str(shared.write("own.py", script)), by_id(one_device)["import"]["output"] + "/model"]
    spec = {"resources": {"gpu": "t4:2", "cpu_fallback": True}, "steps": {"own": {"command": command}}}
    shared.launch("run", shared.write("own.yaml", json.dumps(spec)))
    shown = shared.launch("run", "own.yaml", "rules.disable=[mesh]", status=1).stderr
    assert "Length of device assignment 1 is not equal to the size of the mesh 2" in shown
    assert "Fix: Leave the rule mesh on" in shown


def test_prompts_in_bfloat16_under_an_h100s_settings(workspace, tiny_folder):
    sizes = [
        "vars.samples=4",
        "vars.train_samples=4",
        "vars.steps=2",
        "resources.cpus=1",
        "steps.quantize.with={method: ldlq, batch_size: 1}",
        "steps.train.with.sketch=null",
        "steps.rtn=null",
        "steps.eval_rtn=null",
        "steps.eval_yaqa=null",
    ]
    metrics = by_id(workspace.json("run", SPEC, f"vars.model={tiny_folder}", *sizes, "--gpu", "h100"))["eval_qad"][
        "metrics"
    ]
    assert metrics["activations"] == "bfloat16" and 0 < metrics["kl"] < 1
