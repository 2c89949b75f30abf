"""`exec`, `rules` and the Python API."""

import json
import signal
import subprocess
import sys

import pytest
from workspaces import H100, LAUNCH, T4, doc_examples

SITE = "rules: {add: {ours: {why: our network, when: {card: t4}, env: {NCCL_IB_DISABLE: 1}}}}"


def test_the_command_keeps_its_status_input_arguments_and_signals(workspace):
    command = [
        *LAUNCH,
        "exec",
        "-q",
        "sh",
        "-c",
        'cat; echo "$@"; yes | head -1; exit 7',
        "sh",
        "--gpu",
        "a b",
        "--json",
    ]
    result = subprocess.run(command, env=workspace.env, input="in\n", capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (7, "in\n--gpu a b --json\ny\n", "")
    workspace.launch("exec", "--", "sh", "-c", "kill -TERM $$", status=-signal.SIGTERM)
    assert not (workspace.path / ".launch").exists()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["no-such-program"], 127, "cannot start 'no-such-program'"),
        (["./plain.txt"], 126, "Permission denied"),
        ([], 2, "Missing argument"),
        (["--gpu", "t44", "true"], 2, "--gpu: unknown card 't44'. Did you mean 't4'?"),
        (["--disable", "mesk", "true"], 2, "Did you mean 'mesh'?"),
        (["--python", "nope", "true"], 2, "no program 'nope'"),
        (["--set", "rewrites.torch.blass=ck", "true"], 2, "Did you mean 'blas'?"),
        (["--gpu", "t4", "--set", "rewrites.lalamo.activation_dtype=bfloat16", "true"], 3, "attention does not help"),
        (["--gpu", "t4", "python", "-I", "a.py"], 3, "`python -I` shuts out"),
    ],
)
def test_errors(workspace, arguments, status, message):
    workspace.write("plain.txt", "")
    assert message in workspace.launch("exec", *arguments, status=status).stderr


def seen(workspace, *arguments):
    result = workspace.launch(
        "exec", *arguments, "sh", "-c", "echo ${CUDA_VISIBLE_DEVICES-unset}/$JAX_PLATFORMS/$TRITON_F32_DEFAULT"
    )
    return result.stdout.strip(), result.stderr


def test_the_weakest_visible_card_decides(workspace):
    workspace.fake_gpus(H100, T4)
    assert seen(workspace)[0] == "0,1/cuda,cpu/ieee"
    assert seen(workspace, "--gpu", "none")[0] == "/cpu/"
    workspace.env["CUDA_VISIBLE_DEVICES"] = "0"
    assert seen(workspace)[0] == "0/cuda,cpu/"


def test_a_named_cards_rules_apply_on_whatever_is_here_and_that_is_said(workspace):
    workspace.fake_nvidia_smi("echo 'No devices were found'; exit 6")
    assert seen(workspace)[0] == "unset//"
    variables, said = seen(workspace, "--gpu", "t4")
    assert variables == "/cpu/ieee" and "on CPU under a Tesla T4's settings" in said
    workspace.fake_gpus(H100)
    variables, said = seen(workspace, "--gpu", "t4")
    assert variables == "0/cuda,cpu/ieee" and "H100 80GB HBM3 under a Tesla T4's settings" in said


def test_rules_lists_all_or_a_cards_own(workspace):
    workspace.write("launch-site.yaml", SITE)
    everything = {rule["id"]: rule for rule in workspace.json("rules", "--disable", "mesh")["rules"]}
    assert everything["mesh"]["disabled"] and everything["ours"]["does"] == "NCCL_IB_DISABLE=1"
    assert [rule["id"] for rule in workspace.json("rules", "--gpu", "h100")["rules"]] == ["platform"]
    assert "our network" in workspace.launch("rules", "--gpu", "t4").stdout


def test_a_sites_rule_reaches_a_run_and_its_cache_key(workspace):
    workspace.write(
        "spec.yaml",
        "{resources: {gpu: t4, cpu_fallback: true}, steps: {a: {command: [printenv, NCCL_IB_DISABLE], cache: true}}}",
    )
    for value in "10":
        workspace.write("launch-site.yaml", SITE.replace(": 1", f": {value}"))
        assert (
            f"ours: our network\n             NCCL_IB_DISABLE={value}" in workspace.launch("plan", "spec.yaml").stdout
        )
        workspace.launch("run", "spec.yaml")
        assert workspace.launch("logs").stdout == f"{value}\n"
    assert "NCCL_IB_DISABLE" not in workspace.json("plan", "spec.yaml", "rules.disable=[ours]")["tasks"][0]["env"]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("mine: {env: {A: 1}}", "rules.add.mine.why: this key is required"),
        ("mine: {why: x, when: {capability: old}}", "rules.add.mine.when.capability: 'old' is not a range"),
        ("mine: {why: x, when: {vendor: nvida}}", "Did you mean 'nvidia'?"),
        ("mine: {why: x, xla_flags: oops}", "rules.add.mine.xla_flags: 'oops' is not a flag"),
        ("mesh: {why: x}", "a built-in rule has this id"),
    ],
)
@pytest.mark.parametrize("name", ["spec.yaml", "launch-site.yaml"])
def test_a_bad_rule_is_named_with_its_file_and_line(workspace, name, rule, message):
    steps = "steps: {a: {command: ['true']}}\n"
    workspace.write("spec.yaml", steps)
    workspace.write(name, f"rules:\n  add:\n    {rule}\n" + steps * (name == "spec.yaml"))
    shown = workspace.launch("plan", "spec.yaml", status=2).stderr
    assert f"{name}:3: " in shown and message in shown


def test_the_manuals_examples(workspace):
    workspace.fake_packages(triton="3.5.0")
    workspace.write("train.py", "import os; print(os.environ['TRITON_F32_DEFAULT'])")
    script = doc_examples("api.md", "python")[0] + "import sys; print('jax' in sys.modules)"
    lines = subprocess.check_output(
        [sys.executable, "-c", script], env=workspace.env, cwd=workspace.path, text=True
    ).splitlines()
    assert lines[0] == "True True False" and "activations" in lines[2] and lines[-2:] == ["ieee", "False"]
    workspace.write("rules.yaml", "\n".join(doc_examples("rules.md", "yaml")))
    workspace.write("launch-site.yaml", doc_examples("cards.md", "yaml")[0])
    planned = json.loads(
        workspace.launch("exec", "--spec", "rules.yaml", "--gpu", "l40:2", "--dry-run", "--json", "python").stdout
    )
    assert planned["env"]["NCCL_P2P_DISABLE"] == "1" and planned["rewrites"]["torch.matmul_tf32"] is True
