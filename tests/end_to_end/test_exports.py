"""One command from a hub id to a file that an engine runs."""

import subprocess
from pathlib import Path

import numpy as np
import yaml
from hub_server import serving_hub
from random_model import made_up_text
from tokenizers import Tokenizer
from workspaces import ROOT, by_id


def test_a_hub_model_becomes_a_gguf_that_llama_cpp_runs(workspace, tiny_folder, llama_cpp, tmp_path):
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

    # On a busy machine llama.cpp can exit before its logging thread has printed, so read the prompt from its session file.
    chat = ["--jinja", "--single-turn", "-p", "the river", "-n", "4", "-t", "1", "--prompt-cache", tmp_path / "session"]
    subprocess.run(
        [llama_cpp / "llama-completion", "-m", output / "model.gguf", *chat], stdin=subprocess.DEVNULL, check=True
    )
    _magic, _version, count, *ids = np.fromfile(tmp_path / "session", np.int32, 256).tolist()
    prompt = Tokenizer.from_file(str(tiny_folder / "tokenizer.json")).decode(ids[:count], skip_special_tokens=False)
    assert prompt.startswith("<|start|>the river<|end|>")
