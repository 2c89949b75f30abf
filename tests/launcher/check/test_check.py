"""`launch check` with XLA's real CUDA compiler, on a machine that needs no GPU, and from a config alone."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from random_model import LLAMA_1B, TINY, write_config
from workspaces import CONFIGS, ROOT, Workspace, by_id

from launcher.check.rehearsing import COMPILER_FOLDER

SPEC = CONFIGS / "qad.yaml"
LANES = ("import", "calibrate", "quantize", "dataset", "train", "eval_qad")
ONE_OF_EACH = [
    *(f"steps.{step}=null" for step in ("rtn", "eval_rtn", "eval_yaqa")),
    # With batches of one size the lanes share their forward programs.
    *("vars.samples=4", "vars.train_samples=4", "vars.tokens=64", "steps.eval_qad.with.tokens=64"),
    "steps.train.with={learning_rate: 0.001, zero_point_learning_rate: 0.001}",
]
# Each shape is another compilation of the same programs.
ONE_SHAPE = "steps.quantize.with.layers=[{match: '*', bits: 16}, {match: '*.down_projection', bits: 4}]"
# One card with float32 and one with bfloat16 compile the rest too: decoding, output factors, refits, trained weights.
FEWER_PROGRAMS = [
    "vars.data=text.txt",
    "steps.dataset.with.mix_in=0",
    "steps.calibrate.with.widest_output=0",
    "steps.train.with={learning_rate: 0, zero_point_learning_rate: 0, norm_learning_rate: 0}",
    "steps.train.with={original: null, sketch: null}",
]
# Two 1B models in float32 take 9,400 MiB. Streamed, they leave their embeddings and a few layers on the card.
SMALL_CARDS = {"medium": 10000, "little": 4400}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Workspace(tmp_path_factory.mktemp("check")) as workspace:
        write_config(workspace.path / "tiny", **TINY)
        write_config(workspace.path / "deep", **TINY | {"hidden": 256, "mlp": 256, "layers": 48})
        workspace.write("text.txt", "some text " * 100_000)
        workspace.write(
            "launch-site.yaml", "prices: {t4: 0.6}\ncards: {small: {arch: 7.5, memory_mib: 1000, multiprocessors: 1}}"
        )
        # A second compiler would only repeat programs, as other tests fill the cores.
        workspace.env["LAUNCH_CHECK_JOBS"] = "1"
        yield workspace


def pipeline(workspace, *arguments, status=0):
    return workspace.json("check", SPEC, "vars.model=tiny", *ONE_OF_EACH, ONE_SHAPE, *arguments, status=status)


def one_step(workspace, lane, settings, *arguments, status=0):
    workspace.write("one.yaml", json.dumps({"steps": {"one": {"lane": lane, "with": settings}}}))
    return workspace.json("check", "one.yaml", *arguments, status=status)


@pytest.mark.parametrize("gpu", ["t4", "t4:2", "a100", "l4", "h100", "b200", "rtx-5090"])
def test_every_lane_compiles(shared, gpu):
    document = pipeline(
        shared, *([] if gpu in ("t4", "h100") else FEWER_PROGRAMS), "--gpu", gpu, "--parallel", "tensor"
    )
    found = {task["step"]: (task["basis"], task["compiles"], task["fits"]) for task in document["tasks"]}
    assert document["ok"] and found == dict.fromkeys(LANES, ("compiled", True, True)), document
    assert all(0 < task["peak_mib"] < task["available_mib"] for task in document["tasks"][1:])


def test_outcomes_are_cached_and_run_still_needs_the_weights(shared):
    first = pipeline(shared, "--gpu", "t4")
    shared.env["PYTHONPROFILEIMPORTTIME"] = "1"
    again = shared.launch("check", SPEC, "vars.model=tiny", *ONE_OF_EACH, ONE_SHAPE, "--gpu", "t4")
    del shared.env["PYTHONPROFILEIMPORTTIME"]
    assert "Compiling" not in again.stderr and " jax\n" not in again.stderr
    assert "The job compiles and fits" in again.stdout and "(rough)" in again.stdout
    assert first["cards"][0]["cost"] == pytest.approx(0.6 * sum(task["seconds"] for task in first["tasks"][1:]) / 3600)
    assert "has no *.safetensors" in shared.launch("run", SPEC, "vars.model=tiny", status=2).stderr


def test_a_t4_without_the_activations_rule_fails_as_xla_does(shared):
    document = one_step(
        shared, "qad.dataset", {"model": "tiny"}, "rules.disable=[activations]", "--gpu", "t4", status=3
    )
    (task,) = document["tasks"]
    assert not document["ok"] and task["compiles"] is False
    assert "UNIMPLEMENTED: Unsupported algorithm on the current device(s): ALG_DOT_BF16_BF16_F32" in task["reason"]
    assert "The rule activations does that" in task["reason"]


def test_a_job_that_does_not_fit_is_told_what_would(shared):
    settings = {"model": "deep", "data": "text.txt", "tokens": 32, "batch_size": 1}
    both = "sweep.steps.one.with.layer_groups=[1,auto]"
    fixed, automatic = one_step(shared, "yaqa.calibrate", settings, both, "--gpu", "small", status=3)["tasks"]
    assert (fixed["compiles"], fixed["fits"]) == (True, False) and fixed["peak_mib"] > fixed["available_mib"]
    assert fixed["remedies"] == ["steps.one.with.layer_groups=2", "by its memory, --gpu t4 or l4 or a100-40gb"]
    assert automatic["fits"] and automatic["chosen"] == {"layer_groups": 2}


def test_a_model_that_is_too_large_for_one_card_is_streamed_or_split(shared, monkeypatch):
    cards = {name: {"arch": 7.5, "memory_mib": mib, "multiprocessors": 20} for name, mib in SMALL_CARDS.items()}
    shared.write("medium.yaml", json.dumps({"cards": cards}))
    write_config(shared.path / "1b", **LLAMA_1B)
    monkeypatch.setitem(shared.env, "LAUNCH_SITE", "medium.yaml")
    settings = {"model": "1b", "original": "1b", "tokens": 64, "batch_size": 1}
    assert one_step(shared, "eval", settings, "--gpu", "medium")["tasks"][0]["fits"]
    # Tensor parallelism shares out the layers and not the embeddings, so it helps a model that is nearly all layers.
    write_config(shared.path / "broad", **LLAMA_1B | {"vocabulary": 1024, "mlp": 32768})
    settings |= {"model": "broad", "original": "broad"}
    (task,) = one_step(shared, "eval", settings, "--gpu", "little", status=3)["tasks"]
    assert task["remedies"][0] == "--gpu little:2 --parallel tensor"


def test_another_makers_card_gets_an_estimate_and_a_command_no_check(shared):
    steps = {
        "data": {"lane": "qad.dataset", "with": {"model": "tiny", "data": "text.txt"}},
        "own": {"command": ["true"]},
    }
    tasks = by_id(shared.json("check", shared.write("two.yaml", json.dumps({"steps": steps})), "--gpu", "mi300x"))
    assert [(task["basis"], task["compiles"], task["fits"]) for task in tasks.values()] == [
        ("estimate", None, True),
        ("not checked", None, None),
    ]
    assert "an estimate" in tasks["data"]["reason"] and tasks["own"]["reason"] == "not checked: it is a command."


def test_what_the_rules_page_says_of_attention(shared):
    model = write_config(shared.path / "wide", **TINY | {"hidden": 256, "heads": 2, "groups": 1, "layers": 1})
    cases = ["b200 pallas 1", "rtx-5090 pallas 1", "rtx-5090 xla 1", "t4 stable_reduction 1", "t4 stable_reduction 64"]
    command = [sys.executable, ROOT / "tests/support/attention_on_absent_cards.py", model, *cases]
    verdicts = list(
        json.loads(
            subprocess.check_output(
                command, env=shared.env | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(COMPILER_FOLDER)}
            )
        ).values()
    )
    assert all("transpose_ref" in verdict for verdict in verdicts[:2]) and verdicts[2:] == ["compiles"] * 3

    def assemble(arch):
        source = f".version 8.8\n.target {arch}\n.address_size 64\n.visible .entry k() {{ tcgen05.fence::before_thread_sync; ret; }}"
        ptxas = next(Path(sys.prefix).glob("**/nvidia/cu13/bin/ptxas"))
        return subprocess.run(
            [ptxas, "-arch", arch, shared.write("k.ptx", source)], cwd=shared.path, capture_output=True, text=True
        )

    assert assemble("sm_100a").returncode == 0 and "not supported on .target 'sm_120a'" in assemble("sm_120a").stderr
