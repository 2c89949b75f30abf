"""The Modal backend against the harsh sides of the service: kills, commits, errors and a volume that fills up."""

import hashlib
import stat
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from modal_faults import FAULTS, trial
from modal_volume import VolumeCopy, scan
from sites import shell
from workspaces import states, wait_until

from launcher_jobs.runtime.checkpoint import checkpoint_interval

COMMIT = "c" * 40


def test_the_servers_volume_shows_a_write_only_after_commit_and_reload(tmp_path):
    (volume := tmp_path / "volume").mkdir()
    writer, reader = (VolumeCopy(volume, tmp_path / name) for name in ("writer", "reader"))
    (writer.folder / "work").mkdir()
    (writer.folder / "work/file").write_text("text")
    reader.reload()
    writer.commit()
    assert not scan(reader.folder)
    reader.reload()
    (writer.folder / "work").rename(writer.folder / "done")
    (writer.folder / "work").symlink_to("done")
    writer.commit()
    assert set(scan(reader.folder)) == {"work", "work/file"}
    reader.reload()
    assert set(scan(reader.folder)) == {"work", "done", "done/file"}
    assert (reader.folder / "work/file").read_text() == "text"


@pytest.mark.parametrize("fault", ["lost answers", "killed after a partial commit", "killed coordinator"])
def test_a_fault_loses_and_repeats_nothing(tmp_path, fault):
    trial(tmp_path, fault, FAULTS.index(fault))


def test_two_slow_preemptions_do_not_fail_a_task(modal, workspace):
    modal.handle.notice_seconds = 0.5
    script = 'trap "" TERM; echo "attempt $LAUNCH_ATTEMPT" > $LAUNCH_OUTPUT/at; [ $LAUNCH_ATTEMPT = 3 ] || sleep 600'
    modal.run({"resources": {"grace": "10m"}, "steps": {"a": shell(script)}}, "--detach")
    for attempt in "12":
        saved = "runs/*/tasks/a/partial/at"
        wait_until(lambda: any(attempt in path.read_text() for path in modal.handle.volume.glob(saved)))  # noqa: B023
        modal.handle.preempt(*modal.handle.running("work"))
    (task,) = workspace.finished()["tasks"]
    assert (task["state"], task["attempts"]) == ("succeeded", 3)


@pytest.mark.parametrize(
    ("seconds", "save_seconds", "notice", "interval"),
    [(300, 1, None, 300), (300, 0, 30, 30), (300, 5, 30, 100), (300, 60, 30, 300), (10, 5, 30, 10)],
)
def test_a_fixed_notice_brings_checkpoints_as_often_as_is_cheap(seconds, save_seconds, notice, interval):
    assert checkpoint_interval(seconds, save_seconds, notice) == interval


def test_a_follower_waits_for_its_parents_commit_and_spills_stay_off_the_volume(modal, workspace):
    service = modal.handle
    service.in_background, service.commit_seconds = lambda name: name.endswith("status.json"), 1.5
    service.background_seconds = 0.1
    script = """
        import os, pathlib
        from launcher_jobs.runtime.spill import Spill
        from launcher.lane import Context
        output = pathlib.Path(os.environ["LAUNCH_OUTPUT"])
        spill = Spill(output)
        place = os.readlink(f"/proc/self/fd/{spill._file.fileno()}")
        (output / "found").write_text(f"{Context(output=output).notice_seconds} {place}")
    """
    workspace.write("spill.py", script)
    steps = {"a": {"command": [sys.executable, "spill.py"]}, "b": {"command": ["cat", "${output:a}/found"]}}
    assert [task["attempts"] for task in modal.run({"steps": steps})["tasks"]] == [1, 1]
    notice, place = workspace.launch("logs", "b").stdout.split()[:2]
    assert notice == "30.0" and not Path(place).is_relative_to(service.volume) and len(service.calls) == 3


def test_following_a_log_reads_what_is_new_and_fetch_keeps_modes(modal, workspace, tmp_path_factory):
    gates, service = tmp_path_factory.mktemp("gates"), modal.handle
    script = f"""cd $LAUNCH_OUTPUT; touch tool private; chmod 755 tool; chmod 600 private; seq 500000
        until [ -e {gates}/open ]; do sleep 0.05; done; echo more; sleep 1; echo end"""
    modal.run({"steps": {"a": shell(script)}}, "--detach")
    follower = workspace.start("logs", "a", "-f")
    first = "".join(f"{number}\n" for number in range(1, 500001))
    assert follower.stdout.read(len(first)) == first
    wait_until(lambda: str(len(first)) in next(service.volume.glob("runs/*/modal-summary.json")).read_text())
    before = service.downloaded_bytes
    (gates / "open").touch()
    assert follower.communicate()[0] == "more\nend\n" and follower.returncode == 0
    assert service.downloaded_bytes - before < len(first) / 2
    output = Path(workspace.json("fetch", "--to", "copy")["tasks"][0]["output"])
    assert [stat.S_IMODE((output / name).stat().st_mode) for name in ("tool", "private")] == [0o755, 0o600]


def test_gc_cleans_the_volume_of_all_that_no_run_uses(modal, workspace, tmp_path_factory):
    volume, data = modal.handle.volume, tmp_path_factory.mktemp("inputs") / "data"
    data.write_text("data")
    spec = {"steps": {"a": shell("echo made > $LAUNCH_OUTPUT/file", cache=True, inputs=[str(data)])}}
    assert [states(modal.run(spec))["a"] for _ in range(2)] == ["succeeded", "cached"]
    first, second = sorted(path.name for path in volume.glob("runs/*"))
    before = scan(volume)
    assert f"launch:/runs/{first}" in workspace.launch("gc", first, "--dry-run", "--json").stdout
    token = workspace.env.pop("MODAL_TOKEN_ID"), workspace.env.pop("MODAL_TOKEN_SECRET")
    assert f"run {first} stays" in workspace.launch("gc", first).stderr and scan(volume) == before
    workspace.env["MODAL_TOKEN_ID"], workspace.env["MODAL_TOKEN_SECRET"] = token
    workspace.launch("gc", first)
    assert set(scan(volume)) == {name for name in before if not name.startswith(f"runs/{first}")}
    workspace.launch("gc", second)
    assert not [*volume.glob("runs/*"), *volume.glob("cache/*/*"), *volume.glob("inputs/*")]


@pytest.fixture
def gated_hub(workspace, tiny_folder):
    """A stand-in for the hub that gives one model's files only to a request with a token."""

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = tiny_folder / self.path.rpartition("/")[2]
            status = 401 if "Authorization" not in self.headers else 200 if path.is_file() else 404
            body = path.read_bytes() if status == 200 else b""
            blob = hashlib.sha1(b"blob %d\0%s" % (len(body), body)).hexdigest()
            self.send_response(status)
            headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{blob}"', "Content-Length": len(body)}
            errors = {401: {"X-Error-Code": "GatedRepo"}, 404: {"X-Error-Code": "EntryNotFound"}}
            for name, value in (headers | errors.get(status, {})).items():
                self.send_header(name, value)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        workspace.env = {name: value for name, value in workspace.env.items() if not name.startswith("HF_")}
        workspace.env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_TOKEN": "hf_abcdefgh"}
        workspace.env["HF_HOME"] = str(workspace.path / ".hub")
        yield
        server.shutdown()


def test_a_gated_model_needs_its_token_among_the_secrets(modal, workspace, gated_hub):
    steps = {"import": {"lane": "model.import", "with": {"model": "owner/gated"}}}
    # With its memory given, the lane need not be rehearsed.
    spec = {"resources": {"memory": "2G"}, "steps": steps}
    error = modal.run(spec, status=2)["error"]
    assert "owner/gated is gated" in error and "secrets: [HF_TOKEN]" in error and not modal.handle.requests
    # No container may start, since it would ask the real hub.
    modal.handle.broken["coordinate"] = RuntimeError("submitted")
    assert "submitted" in modal.run(spec | {"secrets": ["HF_TOKEN"]}, status=1)["tasks"][0]["detail"]
