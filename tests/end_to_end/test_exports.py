"""One command from a hub id to a file that an engine runs."""

import subprocess
from pathlib import Path

import yaml
from hub_server import serving_hub
from random_model import made_up_text
from workspaces import ROOT, by_id


def test_a_hub_model_becomes_a_gguf_that_llama_cpp_runs(workspace, tiny_folder, llama_cpp):
    files = {path.name: path.read_bytes() for path in tiny_folder.iterdir()}
    files |= {"README.md": b"---\nlicense: mit\n---\n", "LICENSE": b"The terms."}
    for seed, name in enumerate(("private.txt", "test.txt")):
        workspace.write(name, made_up_text(seed + 1, 3000))
    job = ["vars.model=ada/tiny", "vars.data=private.txt", "vars.eval_data=test.txt", "vars.tokens=32", "--gpu", "t4"]
    with serving_hub(workspace, {"ada/tiny": files}):
        printed = workspace.launch("run", ROOT / "configs/gguf.yaml", *job).stdout
        for spec in ("mlx.yaml", "vllm.yaml"):
            workspace.launch("plan", ROOT / "configs" / spec, *job, "vars.bits=3")
    tasks = by_id(workspace.json("status"))
    output = Path(tasks["export"]["output"])
    assert f"Model from export: {output}/model.gguf" in printed and (output / "LICENSE").exists()
    card = (output / "README.md").read_text()
    metadata = yaml.safe_load(card.split("---")[1])
    assert (metadata["base_model"], metadata["license"], metadata["library_name"]) == ("ada/tiny", "mit", "gguf")
    assert f"{tasks['eval_yaqa']['metrics']['kl']:.4g}" in card and "8 of IQ4_NL" in card and "private" not in card
    chat = [
        llama_cpp / "llama-completion",
        "-m",
        output / "model.gguf",
        "--jinja",
        "--single-turn",
        "-p",
        "the river",
        "-n",
        "4",
    ]
    assert "the river" in subprocess.check_output([*chat, "-t", "1"], stdin=subprocess.DEVNULL, errors="replace")
