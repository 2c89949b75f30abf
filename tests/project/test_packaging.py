"""The base install. test_smollm2.py runs the main job from a wheel, and test_pipeline.py from a git URL."""

import re
import shlex
import subprocess
from importlib.metadata import version

import pytest
from environments import UV, installed
from workspaces import ROOT

from launcher.cli import launch

VERBS = launch.list_commands(None)


@pytest.mark.parametrize("how", ["wheel", "git"])
def test_the_base_install_has_no_jax_and_names_the_line_that_adds_it(workspace, tmp_path_factory, how):
    python = installed(tmp_path_factory.mktemp("base"), how, lanes=False)
    workspace.program = [python.with_name("launch")]
    (packages,) = python.parents[1].glob("lib/*/site-packages")
    assert not list(packages.glob("jax*")) and (packages / "launcher/py.typed").exists()
    assert (
        list(packages.glob("launch-*/licenses/LICENSE")) and version("launch") in workspace.launch("--version").stdout
    )

    workspace.write("configs/smoke.yaml", "steps: {mine: {command: [echo, hello]}}")
    assert "smoke.yaml: kept" in workspace.launch("init").stdout
    assert workspace.json("run", "configs/smoke.yaml")["state"] == "succeeded" and workspace.launch("report")
    refused = workspace.launch("run", "configs/qad.yaml", "--gpu", "t4", status=3).stderr
    program, *words = shlex.split(re.search(r"run `(.*)`", refused)[1])
    assert program == "uv" and str(python) in words
    would = subprocess.run([UV, *words, "--dry-run"], capture_output=True, text=True)
    assert "+ lalamo==0.17.0" in would.stderr, would.stderr


@pytest.mark.parametrize("verb", VERBS)
def test_each_commands_help_has_an_example_that_parses_and_the_manual_has_it(verb):
    command = launch.get_command(None, verb)
    words = shlex.split(re.search(rf"Example:.*launch {verb}([^)\n]*)", command.help)[1])
    command.make_context(verb, words)
    assert f"| `{verb}" in (ROOT / "docs/commands.md").read_text()


def test_the_manuals_command_lines_parse():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    lines = [line for page in pages for line in re.findall(r"^\s*(?:scripts/)?launch (\w.*)", page.read_text(), re.M)]
    assert len(lines) > 8
    for verb, *words in (shlex.split(line, comments=True) for line in lines):
        launch.get_command(None, verb).make_context(verb, words)


def test_bash_completes_verbs_cards_and_runs(workspace):
    workspace.write("spec.yaml", "steps: {a: {command: ['true']}}")
    run_id = workspace.json("run", "spec.yaml")["run"]
    script = """
        eval "$(launch completion bash)"
        try() { COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)) COMPREPLY=(); _launch_completion launch; echo "${COMPREPLY[*]}"; }
        try launch res; try launch run spec.yaml --gpu h2; try launch status 2
    """
    found = subprocess.check_output(["bash", "-c", script], cwd=workspace.path, env=workspace.env, text=True)
    assert found.split() == ["resume", "h200", run_id]
