"""Uploads by the real client, through `launch run`, to a server on loopback."""

import json
import shutil

import pytest
from upload_server import READ_TOKEN, Repository, accepting_uploads


@pytest.fixture(scope="module")
def exported(run_lane, quantized):
    return run_lane("export", model=quantized, license="mit")[0]


@pytest.fixture
def hub(workspace):
    with accepting_uploads(workspace) as hub:
        yield hub


def publish(workspace, model, status=0, **settings):
    step = {"lane": "model.publish", "with": {"model": str(model), "repo": "ada/tiny", **settings}}
    workspace.write("spec.yaml", json.dumps({"steps": {"publish": step}}))
    return workspace.json("run", "spec.yaml", status=status)


def test_an_upload_is_private_and_has_only_the_exports_files(workspace, hub, exported, tmp_path):
    copy = shutil.copytree(exported, tmp_path / "copy")
    (copy / "model/notes.txt").write_text("Not for others.")
    (task,) = publish(workspace, copy)["tasks"]
    assert hub.repositories == {
        "ada/tiny": Repository(True, {path.name: path.read_bytes() for path in (exported / "model").iterdir()})
    }
    assert (task["metrics"]["commit"], task["metrics"]["visibility"]) == ("cd" * 20, "private")
    publish(workspace, copy, repo="ada/open", private=False)
    assert not hub.repositories["ada/open"].private


def test_the_weights_of_an_earlier_upload_are_replaced_and_its_visibility_is_kept(workspace, hub, exported):
    earlier = dict.fromkeys(("model-00001-of-00002.safetensors", "model.safetensors.index.json", "photo.png"), b"old")
    hub.repositories["ada/tiny"] = repository = Repository(True, dict(earlier))
    (task,) = publish(workspace, exported, private=False)["tasks"]
    assert repository.private and repository.files.keys() & earlier.keys() == {"photo.png"}
    assert "is private, and stays so" in task["warnings"][0] and "replaces model-00001" in task["warnings"][1]


def test_what_would_stop_an_upload_is_refused_before_the_run(workspace, hub, exported, quantized, tmp_path):
    def refusal(model=exported, **settings):
        return publish(workspace, model, status=2, **settings)["error"]

    hub.repositories["ada/open"] = Repository(False)
    assert "ada/open exists, and is public" in refusal(repo="ada/open")
    assert "not the output of an `export` step" in refusal(quantized)
    assert "owner/name" in refusal(repo="tiny")
    (shutil.copytree(exported, tmp_path / "cut") / "model/model.safetensors").write_bytes(b"")
    assert "model.safetensors is missing, or is not of the size" in refusal(tmp_path / "cut")
    for token, message in ((READ_TOKEN, "may only read"), ("hf_wrong", "hf auth login"), ("", "there is none")):
        workspace.env["HF_TOKEN"] = token
        assert message in refusal()
    assert hub.repositories == {"ada/open": Repository(False)}


def test_a_refusal_by_the_hub_is_one_message(workspace, hub, exported):
    publish(workspace, exported, status=1, repo="other/tiny")
    log = workspace.launch("logs").stdout
    assert 'under the namespace "other"' in log and "hf auth login" in log and "Traceback" not in log
