"""The Modal backend, through the real client."""

import json
import os
import shutil

import pytest
from sites import CHECKPOINTING, shell
from workspaces import CONFIGS, by_id, doc_examples, states

from launcher.backends.modal.request import function_request
from launcher.backends.modal.settings import Settings
from launcher.base.errors import Refusal
from launcher.base.typed import structure
from launcher.spec.schema import Resources


def request(settings=None, **resources):
    return function_request(structure(Resources, resources), (), structure(Settings, settings))


@pytest.mark.parametrize(
    ("asked", "sent"),
    [
        ("t4", "T4"),
        ("a10g:4", "A10:4"),
        ("a100", "A100"),
        ("a100-80gb:8", "A100-80GB:8"),
        ("h100", "H100"),
        ("h100-sxm", "H100!"),
        ("B200+", "B200+"),
        ("any:2", "T4:2"),
        ("none", None),
    ],
)
def test_gpu_names(asked, sent):
    assert request(gpu=asked).gpu == sent


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"gpu": "v100"}, "Modal has no v100"),
        ({"gpu": "a10:5"}, "at most 4"),
        ({"gpu": "t4:9"}, "at most 8"),
        ({"nodes": 2}, "has one"),
        ({"settings": {"max_time": "25h"}}, "24 hours"),
    ],
)
def test_what_modal_lacks_is_refused_here(asked, message):
    with pytest.raises(Refusal, match=message):
        request(**asked)


@pytest.mark.parametrize(("time", "timeout"), [(None, 86400), ("1h", 3600 + 600 + 240), ("3d", 86400)])
def test_a_call_has_room_for_the_task_and_its_checkpoint_within_24_hours(time, timeout):
    made = request(time=time, grace="10m")
    assert made.timeout == timeout and made.stop_after + 600 < timeout


def test_the_plan_needs_no_account_and_pins_the_image(workspace, tiny_folder):
    workspace.write("launch-site.yaml", doc_examples("modal.md", "yaml")[0])
    # A remote plan compiles each step, so only one that needs a card is left.
    without = [f"steps.{step}=null" for step in ("calibrate", "quantize", "eval_rtn", "eval_yaqa")]
    job = CONFIGS / "yaqa.yaml", f"vars.model={tiny_folder}", *without
    tasks = by_id(workspace.json("plan", *job, "--on", "modal", "--gpu", "h100"))
    assert all(
        part in tasks["rtn"]["request"]
        for part in ('gpu="H100"', '"jax[cuda13]==', '"lalamo==0.17.0"', "timeout=86400")
    )
    assert "gpu=" not in tasks["import"]["request"]


def test_the_smoke_test_sends_a_detached_function_as_planned(modal, workspace):
    workspace.fake_gpus("Tesla T4, 15360 MiB, 7.5")
    assert workspace.json("run", CONFIGS / "smoke.yaml", "--on", "modal", "--gpu", "t4")["state"] == "succeeded"
    from modal_proto import api_pb2

    assert [each.app_state for each in modal.handle.sent("AppCreate")] == [api_pb2.APP_STATE_DETACHED]
    functions = [each.function for each in modal.handle.sent("FunctionCreate")]
    assert sorted(each.resources.gpu_config.gpu_type for each in functions) == ["", "", "T4"]
    assert not any(each.function_serialized for each in functions)


def test_inputs_go_up_once_and_a_cache_hit_starts_no_worker(modal, workspace, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "data.bin").write_bytes(os.urandom(5_000_000))
    spec = {
        "steps": {
            "a": {
                "command": ["sh", "-c", 'cp "$0"/data.bin "$LAUNCH_OUTPUT"', str(folder)],
                "inputs": [str(folder)],
                "cache": True,
            }
        }
    }
    assert "launch fetch" in (modal.run(spec) and workspace.launch("status").stdout)
    before = modal.handle.uploaded_bytes
    assert states(modal.run(spec)) == {"a": "cached"}
    assert modal.handle.uploaded_bytes - before < 100_000 < 5_000_000 < before
    assert [call.function.function_name for call in modal.handle.calls.values()] == [
        "coordinate",
        "work_0",
        "coordinate",
    ]
    (fetched,) = workspace.json("fetch")["tasks"]
    assert (workspace.path / fetched["output"] / "data.bin").read_bytes() == (folder / "data.bin").read_bytes()


def test_a_job_reads_nothing_from_the_submitters_disk(modal, workspace):
    workspace.write(".gitignore", "data\n")
    workspace.write("data/text", "uploaded\n")
    modal.run(
        {
            "steps": {
                "wait": shell("sleep 1"),
                "a": {"command": ["cat", "data/text"], "inputs": ["data"], "needs": ["wait"]},
            }
        },
        "--detach",
    )
    for folder in (
        workspace.path / "data",
        *workspace.path.glob(".launch/runs/*/code"),
        *workspace.path.glob(".launch/runs/*/packages"),
    ):
        shutil.rmtree(folder)
    assert workspace.launch("logs", "a", "-f").stdout == "uploaded\n"


def test_the_worker_and_the_coordinator_both_survive_preemption(modal, workspace):
    modal.start_checkpointing()
    for name in ("coordinate", "work"):
        modal.handle.preempt(*modal.handle.running(name))
    document = workspace.finished()
    assert (document["state"], by_id(document)["a"]["attempts"]) == ("succeeded", 2)
    assert "resumed from checkpoint" in workspace.launch("logs", "a").stdout and len(modal.handle.calls) == 3


def test_a_lost_worker_is_tried_once_more_and_then_fails(modal, workspace):
    workspace.write(
        "spec.yaml", json.dumps({"steps": {"a": shell("kill -KILL $PPID"), "b": shell("true", needs=["a"])}})
    )
    document = workspace.json("run", "spec.yaml", "--on", "modal", status=1)
    assert [(task["state"], task["cause"], task["attempts"]) for task in document["tasks"]] == [
        ("failed", "lost", 2),
        ("skipped", None, 0),
    ]


def test_a_task_and_its_coordinator_carry_on_past_the_longest_call(modal, workspace):
    modal.configure(max_time="12s")
    workspace.write("job.sh", CHECKPOINTING)
    document = modal.run(
        {"resources": {"time": "2d"}, "retry": {"timeout": 0}, "steps": {"a": {"command": ["bash", "job.sh"]}}}
    )
    names = [call.function.function_name for call in modal.handle.calls.values()]
    assert document["tasks"][0]["attempts"] == names.count("work_0") == 2 and names.count("coordinate") > 1


def test_a_secret_of_modals_own_is_never_seen_here(modal, workspace):
    modal.configure(secrets={"HF_TOKEN": "huggingface"})
    spec = {"secrets": ["HF_TOKEN"], "steps": {"a": shell("echo $HF_TOKEN")}}
    assert "Secret 'huggingface' not found" in modal.run(spec, status=3)["error"]
    modal.handle.named_secrets["huggingface"] = {"HF_TOKEN": "hf_abcdefgh"}
    assert workspace.json("resume")["state"] == "succeeded" and workspace.launch("logs").stdout == "[secret]\n"


def test_a_function_that_raises_is_a_lost_task_with_that_error(modal, workspace):
    modal.handle.broken["work_0"] = ModuleNotFoundError("No module named 'psutil'")
    (task,) = modal.run({"steps": {"a": shell("true")}}, status=1)["tasks"]
    assert task["cause"] == "lost" and "No module named 'psutil'" in task["detail"]


def test_a_silent_service_is_given_up_on_and_no_token_is_explained(modal, workspace):
    modal.start_checkpointing()
    workspace.write("site/sitecustomize.py", "from launcher.backends.modal import remote\nremote.TIMEOUT_SECONDS = 1")
    workspace.env["PYTHONPATH"], modal.handle.is_silent = "site", True
    assert "Modal did not answer in 1 seconds" in workspace.launch("status").stderr
    del workspace.env["PYTHONPATH"]
    modal.handle.is_silent = False
    workspace.launch("cancel")
    del workspace.env["MODAL_TOKEN_ID"], workspace.env["MODAL_TOKEN_SECRET"]
    assert "modal setup" in workspace.launch("resume", status=3).stderr
