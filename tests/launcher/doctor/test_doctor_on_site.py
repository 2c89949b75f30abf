"""`launch doctor --on`, against real Slurm daemons and the real Modal client."""

import socket
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from workspaces import T4

from launcher.doctor.on_node import observe
from launcher.doctor.site_findings import card_finding, node_findings
from launcher.hardware.target import GpuRequest, catalog_target


@pytest.fixture(autouse=True)
def closed_port(workspace, monkeypatch):
    """No test asks any hub but this port, which refuses, or the `hub` below."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        workspace.env |= {"HF_ENDPOINT": f"http://127.0.0.1:{unused.getsockname()[1]}", "no_proxy": "127.0.0.1"}
        yield workspace.env["HF_ENDPOINT"]


@pytest.fixture
def hub(workspace):
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        workspace.env["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        yield asked
        server.shutdown()


def examined(site, *arguments, status=0):
    document = site.workspace.json("doctor", "--on", site.name, *arguments, status=status)
    assert document["ok"] == (status == 0) and not (site.workspace.path / ".launch").exists()
    if site.name == "slurm":
        assert not site.handle("squeue", "-h", "--states=pending,running")
    return {check["check"]: f"{check['verdict']}: {check['detail']}" for check in document["checks"]}


def test_a_sound_cluster(slurm, workspace, hub):
    workspace.fake_gpus(T4)
    found = examined(slurm, "--gpu", "t4")
    assert list(found) == ["job", "shared folder", "locks", "python", "network", "card"]
    assert all(found[check].startswith("ok: ") for check in ("job", "locks", "python", "network"))
    assert str(workspace.path / ".launch") in found["shared folder"] and sys.executable in found["python"]
    assert found["card"].startswith("ok: 1 x Tesla T4 with 15360 MiB") and hub == ["/"]


def test_a_node_with_no_card_and_no_network(slurm, closed_port):
    found = examined(slurm, "--gpu", "t4", status=1)
    assert found["card"].startswith("problem: the job asked for t4, and saw no GPU")
    assert found["network"].startswith(f"warning: the job cannot reach the hub at {closed_port}")


def test_a_setup_line_that_fails_is_quoted(slurm):
    slurm.configure(setup=["no-such-module load cuda"])
    found = examined(slurm, status=1)["python"]
    assert "no-such-module: command not found" in found and "`setup`" in found


def test_a_job_that_never_starts_is_cancelled_at_the_time_limit(slurm):
    slurm.configure(sbatch={"begin": "now+1hour"})
    assert "after 5s, and was cancelled" in examined(slurm, "--timeout", "5s", status=1)["job"]


def test_a_card_that_the_cluster_lacks_and_options_that_are_wrong(slurm, workspace):
    assert "t4" in examined(slurm, "--gpu", "h100", status=1)["job"]
    assert "is not a duration" in workspace.launch("doctor", "--on", "slurm", "--timeout", "soon", status=2).stderr
    assert "Leave them out" in workspace.launch("doctor", "--on", "slurm", "--python", "python", status=2).stderr
    assert "--on" in workspace.launch("doctor", "--timeout", "5s", status=2).stderr


def test_modal(modal, workspace, hub):
    found = examined(modal)
    assert [text.partition(":")[0] for text in found.values()] == ["ok", "ok", "no", "ok", "ok", "no"] and hub == ["/"]
    assert not [path for path in modal.handle.volume.rglob("*") if path.is_file()]


def test_a_lock_that_does_not_hold_and_another_jax_are_problems(tmp_path, closed_port):
    seen = observe(tmp_path, closed_port, str(tmp_path / "held by nobody"))
    seen = replace(seen, versions=seen.versions | {"jax": "0.1"})
    problems = [each.check for each in node_findings(seen, closed_port, tmp_path) if each.verdict == "problem"]
    assert problems == ["locks", "python"]


@pytest.mark.parametrize(
    ("asked", "got", "verdict"),
    [
        ("a100-80gb", "a100-40gb", "problem"),
        ("h100", "h200", "warning"),
        ("a100", "a100-40gb", "ok"),
        ("any", "l4", "ok"),
    ],
)
def test_another_card_is_a_problem_if_it_is_smaller(asked, got, verdict):
    assert card_finding(GpuRequest(asked, 1), catalog_target(GpuRequest(got, 1))).verdict == verdict
