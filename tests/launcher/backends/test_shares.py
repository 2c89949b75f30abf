"""Tasks that share a card. The cards are made up, so only the packing and the settings are tested here."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sites import Site, shell
from slurm_cluster import SHARDED, running_cluster
from workspaces import CONFIGS, T4, by_id, wait_until

from launcher.backends.slurm.cluster import place, read_nodes
from launcher.backends.slurm.settings import Settings
from launcher.hardware.target import GpuRequest
from launcher.spec.schema import Resources


def waiting_tasks(workspace, count, name="a"):
    """Each notes its card and its fraction, and then waits for the file `go`."""
    notes = f"echo $CUDA_VISIBLE_DEVICES $XLA_PYTHON_CLIENT_MEM_FRACTION >> {workspace.path}/started"
    step = shell(f"{notes}; until [ -e {workspace.path}/go ]; do sleep 0.05; done")
    return {"steps": {f"{name}{number}": step for number in range(count)}}


def started(workspace, count):
    path = workspace.path / "started"
    return wait_until(lambda: path.exists() and len(lines := path.read_text().splitlines()) >= count and lines)


@given(st.integers(1, 99))
def test_a_share_reads_back(percent):
    request = GpuRequest.parse(f"t4:{percent / 100}")
    assert request == GpuRequest.parse(str(request)) == GpuRequest("t4", 1, percent / 100)


@pytest.mark.parametrize("text", ["t4:1.5", "t4:0.0", "t4:0.001", "t4:1/4"])
def test_what_is_no_share_is_refused(text):
    with pytest.raises(ValueError, match="Write t4:"):
        GpuRequest.parse(text)


def test_four_quarters_fill_a_card_and_other_runs_wait_whatever_their_tmpdir(workspace, tmp_path_factory):
    workspace.fake_gpus(T4)
    site = Site(workspace, "local", None)
    # The real folder of locks, with a card that no other test or machine has.
    del workspace.env["LAUNCH_GPU_LOCKS"]
    workspace.fake_nvidia_smi(f"echo '0, GPU-{workspace.path.parent.parent.name}-shared, {T4}, 580.65.06, [N/A]'")
    runs = [site.run(waiting_tasks(workspace, 5), "--gpu", "t4:0.25", "--detach")["run"]]
    assert started(workspace, 4) == ["0 0.2171"] * 4
    workspace.env["TMPDIR"] = str(tmp_path_factory.mktemp("other"))
    runs += [site.run(waiting_tasks(workspace, 1), "--gpu", gpu, "--detach")["run"] for gpu in ("t4", "t4:0.25")]
    states = [task["state"] for run in runs for task in workspace.json("status", run)["tasks"]]
    assert states == ["running"] * 4 + ["pending"] * 3
    workspace.write("go", "")
    assert [workspace.finished(run)["state"] for run in runs] == ["succeeded"] * 3


@pytest.mark.slow
def test_check_fits_against_the_share(workspace, tiny_folder):
    job = [CONFIGS / "yaqa.yaml", f"vars.model={tiny_folder}", "--only", "rtn"]
    whole, quarter = (by_id(workspace.json("check", *job, "--gpu", gpu))["rtn"] for gpu in ("t4", "t4:0.25"))
    assert 0.2171 * 15360 < quarter["available_mib"] < 15360 / 4 < whole["available_mib"] / 3


@pytest.mark.parametrize(("gres", "asked"), [("gpu:t4:2,shard:t4:16", "shard:2"), ("gpu:t4:4,mps:400", "mps:25")])
def test_slurm_is_asked_for_shards_or_mps(workspace, monkeypatch, gres, asked):
    rows = [
        f"g1|gpu|up|{gres}|(null)|4:00:00|8|64000|idle",
        f"g2|gpu|up|{gres.replace('t4', 'l4')}|(null)|4:00:00|8|64000|idle",
    ]
    workspace.fake_program("sinfo", "cat <<'END'\n" + "\n".join(rows) + "\nEND")
    workspace.fake_program("scontrol", "echo 'MaxArraySize = 1001'")
    monkeypatch.setenv("PATH", workspace.env["PATH"])
    placement = place(Resources(gpu=GpuRequest.parse("t4:0.25")), read_nodes(), Settings())
    assert (placement.gres, placement.exclude) == (asked, "g2")


@pytest.mark.slow
def test_real_slurm_packs_four_quarters_on_a_card(workspace):
    workspace.fake_gpus(T4)
    with running_cluster(layout=SHARDED) as cluster:
        workspace.env |= cluster.env
        Site(workspace, "slurm", cluster).run(waiting_tasks(workspace, 5), "--gpu", "t4:0.25", "--detach")
        assert started(workspace, 4) == ["0 0.2171"] * 4
        assert sorted(cluster("squeue", "-h", "-o", "%T").split()) == ["PENDING"] + ["RUNNING"] * 4
        workspace.write("go", "")
        assert workspace.finished()["state"] == "succeeded"


def test_modal_refuses_a_share(workspace):
    workspace.write("spec.yaml", json.dumps({"steps": {"a": shell("true")}}))
    assert (
        "only whole cards" in workspace.launch("run", "spec.yaml", "--on", "modal", "--gpu", "t4:0.5", status=3).stderr
    )
