"""Choosing how lalamo reads a Hugging Face model."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

from lalamo.model_registry import ModelRegistry

from launcher_jobs.model import huggingface
from launcher_jobs.runtime.mesh import on_host


def test_a_model_in_lalamos_registry_uses_that_entry(tiny_folder, tmp_path, monkeypatch):
    # A registered model is too large to fetch, so its entry is applied to the tiny folder.
    repo = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    entry = ModelRegistry.build().repo_to_model[repo]
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    shutil.copy(folder / "config.json", folder / "generation_config.json")
    monkeypatch.setattr(
        ModelRegistry, "build", lambda: SimpleNamespace(repo_to_model={repo: replace(entry, user_role_name="asker")})
    )
    with on_host() as host:
        assert huggingface.convert(folder, repo, host).config.token_codec_config.user_role_name == "asker"
