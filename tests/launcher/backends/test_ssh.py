"""The SSH backend against a real sshd. What it shares with the other remote backends is in test_remote.py."""

import hashlib
import json
import os
import shutil
import signal
from contextlib import suppress

import psutil
import pytest
from environments import UV
from manual import follow, sections
from sites import Site, shell
from ssh_faults import trial
from ssh_server import HOST
from terminals import terminal
from workspaces import T4, by_id, states, wait_until

ONE_STEP = {"steps": {"a": shell("echo done")}}


def test_the_manuals_opening_example_runs(workspace, box):
    workspace.fake_gpus(T4)
    Site(workspace, "ssh://gpu-box", box, backend="ssh", **box.settings)
    follow(workspace, sections("ssh.md")[""])
    assert states(workspace.json("status")) == {"card": "succeeded", "show": "succeeded"}
    assert "Tesla T4" in workspace.launch("logs", "show").stdout


def test_a_bare_box_gets_launch_once_over_one_connection(workspace, box):
    workspace.fake_program("ssh", f'exec {shutil.which("ssh")} -F {box.config} "$@"')
    (box.home / "bin").mkdir()
    (box.home / "bin/uv").symlink_to(UV)
    arguments = ("run", "--on", f"ssh://{HOST}", "--", "sh", "-c", "echo $HOME; echo ${ONLY_HERE-unset}")
    workspace.env["ONLY_HERE"] = "set"
    assert f"{HOST}: Installing launch in {box.folder} with uv" in workspace.launch(*arguments).stderr
    assert workspace.launch("logs").stdout == f"{box.home}\nunset\n"
    assert "Installing" not in workspace.launch(*arguments).stderr
    assert box.relay.connections == 1


def test_a_jump_host_is_used(ssh, workspace):
    box = ssh.handle
    box.config.write_text(f"Host inner\nProxyJump {HOST}\nHost *\n{box.config.read_text()}")
    ssh.configure(host="inner")
    assert ssh.run(ONE_STEP)["state"] == "succeeded" and box.relay.connections == 2


def test_at_a_terminal_ssh_asks_about_a_new_host(ssh, workspace):
    (ssh.handle.path / "known_hosts").write_text("")
    with terminal(workspace, "run", "--on", "ssh", "--", "true") as screen:
        screen.expect("Are you sure you want to continue connecting")
        screen.type("yes\n")
        screen.expect("succeeded")


def test_only_files_that_changed_are_sent_and_a_job_cannot_spoil_them(ssh, workspace):
    relay, mib = ssh.handle.relay, 2**20
    workspace.write(".gitignore", "data/\n")
    for name in ("code.bin", "data/one.bin", "data/two.bin"):
        workspace.write(name, "").write_bytes(os.urandom(2 * mib))
    spoils = "sha256sum data/one.bin code.bin; chmod +w data/one.bin; echo more | tee -a code.bin >> data/one.bin"
    spec = {"steps": {"a": shell("sha256sum data/one.bin code.bin", inputs=["data"])}}

    def mib_sent(spec, status=0):
        before = relay.bytes_to_box
        ssh.run(spec, status=status)
        return (relay.bytes_to_box - before) // mib

    assert mib_sent(spec) >= 6
    hashes = workspace.launch("logs").stdout
    (workspace.path / "data/two.bin").write_bytes(os.urandom(2 * mib))
    assert mib_sent({"steps": {"a": shell(spoils, inputs=["data"])}}) == 2
    assert mib_sent(spec) == 2 and workspace.launch("logs").stdout == hashes
    assert mib_sent(spec) == 0


def test_the_boxs_cards_decide_the_rules_and_the_refusals(ssh, workspace):
    box = ssh.handle
    (box.home / "bin").mkdir()
    workspace.fake_gpus(T4)
    (workspace.path / "bin/nvidia-smi").rename(box.home / "bin/nvidia-smi")
    profile = box.home / ".bash_profile"
    profile.write_text(profile.read_text() + "unset CUDA_VISIBLE_DEVICES\n")
    spec = {"steps": {"a": shell("echo $CUDA_VISIBLE_DEVICES")}}
    (task,) = ssh.run(spec, "--gpu", "any")["tasks"]
    assert task["target"] == "1 x Tesla T4" and task["rewrites"]["lalamo.activation_dtype"] == "float32"
    assert workspace.launch("logs").stdout == "0\n"
    assert (
        f"on {HOST}: the job asks for h100, and this machine has 1 x Tesla T4"
        in ssh.run(spec, "--gpu", "h100", status=3)["error"]
    )
    assert len(workspace.json("ls")["runs"]) == 1
    (planned,) = workspace.json("plan", "spec.yaml", "--on", "ssh", "--gpu", "auto")["tasks"]
    assert "T4" in planned["target"] and planned["request"].startswith(f"{HOST}: ")


def test_a_dropped_link_is_unknown_and_logs_go_on_after_it(ssh, workspace):
    relay, go = ssh.handle.relay, ssh.handle.path / "go"
    ssh.run({"steps": {"a": shell(f"echo before; until [ -e {go} ]; do sleep 0.05; done; echo after")}}, "--detach")
    with workspace.start("logs", "-f") as following:
        assert following.stdout.readline() == "before\n"
        relay.cut()
        result = workspace.launch("status", "--json")
        assert states(document := json.loads(result.stdout)) == {"a": "unknown"} and document["state"] == "unknown"
        assert f"cannot reach {HOST}" in result.stderr
        assert [run["state"] for run in workspace.json("ls", "--state", "unknown")["runs"]] == ["unknown"]
        assert "may go on, since cannot reach" in workspace.launch("cancel", status=3).stderr
        assert "cannot reach" in workspace.launch("resume", status=3).stderr
        assert workspace.json("gc", "--older-than", "1s")["removed"] == []
        go.touch()
        relay.mend()
        assert following.communicate(timeout=120)[0] == "after\n"
    relay.cut()
    assert workspace.json("status")["state"] == "succeeded"
    result = workspace.launch("logs")
    assert (result.stdout, result.stderr) == ("before\nafter\n", "")


def test_ctrl_c_cancels_over_the_link(ssh, workspace):
    workspace.write("spec.yaml", json.dumps({"steps": {"a": shell("sleep 600")}}))
    with workspace.start("run", "spec.yaml", "--on", "ssh", "--json", process_group=0) as submitter:
        wait_until(lambda: submitter.stderr.readline() == "a: running\n")
        os.killpg(submitter.pid, signal.SIGINT)
        assert states(json.loads(submitter.communicate(timeout=120)[0])) == {"a": "cancelled"}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("down", f"cannot reach {HOST}: "),
        ("other user key", f"{HOST} refused the login: Permission denied (publickey). Add your key"),
        ("unknown host", f"ssh does not know the host key of {HOST}. Run `ssh -F"),
        ("changed host", f"{HOST} has another host key than the one that ssh knows"),
        ("no python", "the site's python is envs/none/python, and there is no such program"),
        ("bad setup", "the site's setup lines failed (no such module)"),
        ("no folder", "cannot write to /proc/launch"),
    ],
)
def test_a_box_that_cannot_be_used_is_one_error_before_any_run(ssh, workspace, fault, message):
    box, known = ssh.handle, ssh.handle.path / "known_hosts"
    if fault == "down":
        box.relay.cut()
    other = box.new_key("other")
    box.write_config(IdentityFile=box.path / ("other" if fault == "other user key" else "user-key"))
    known.write_text(text := {"unknown host": "", "changed host": f"{HOST} {other}"}.get(fault, known.read_text()))
    settings = {
        "no python": {"python": "envs/none/python"},
        "bad setup": {"setup": ["sh -c 'echo no such module >&2; exit 1'", "true"]},
        "no folder": {"folder": "/proc/launch"},
    }
    ssh.configure(**settings.get(fault, {}))
    error = ssh.run(ONE_STEP, status=3)["error"]
    assert message in error and "\n" not in error
    assert not (workspace.path / ".launch/runs").exists() and known.read_text() == text


@pytest.mark.parametrize(
    ("where", "site", "message"),
    [
        ("ssh", None, "--on ssh: host: name the machine"),
        ("ssh://-oProxyCommand=false", None, "host: name the machine"),
        ("box", {"backend": "ssh"}, "site.yaml:1: sites.box.host: name the machine"),
        ("box", {"backend": "ssh", "host": "box", "foldr": "x"}, "Did you mean 'folder'?"),
        ("box", {"backend": "slurm", "folder": "x"}, "sites.box.folder: this is for a login node"),
    ],
)
def test_a_site_with_a_mistake_is_named(workspace, where, site, message):
    workspace.write("config/launch/site.yaml", json.dumps({"sites": {"box": site} if site else {}}))
    assert message in workspace.launch("run", "--on", where, "--", "true", status=2).stderr


def test_the_users_text_stays_text_and_a_secret_is_in_no_command_line(ssh, workspace):
    box, folder = ssh.handle, """state 'a' "b" $(touch made) `touch made`; é"""
    ssh.configure(folder=f"~/{folder}", setup=["export FROM_SETUP='one two' # a comment"])
    box.write_profile(ON_THE_BOX="hunter3-secret")
    workspace.env["MY_TOKEN"] = "hunter2-secret"
    workspace.write(os.fsdecode(b"-odd $(touch made)\n\xff.txt"), "found ")
    script = 'cat ./-odd*; echo "$FROM_SETUP" $MY_TOKEN $ON_THE_BOX; ps -eww -o args > "$LAUNCH_OUTPUT/processes"'
    document = ssh.run({"secrets": ["MY_TOKEN", "ON_THE_BOX"], "steps": {"a": shell(script)}})
    assert workspace.launch("logs").stdout == "found one two [secret] [secret]\n"
    workspace.launch("fetch")
    processes = workspace.read_output(document, "a", "processes")
    assert "launcher.control.agent" in processes and "hunter2-secret" not in processes
    assert sorted(path.name for path in box.home.iterdir()) == [".bash_profile", folder]


def test_an_output_arrives_as_it_is_and_a_failed_tasks_work_too(ssh, workspace):
    script = """cd "$LAUNCH_OUTPUT"; mkdir empty sub; head -c 3000000 /dev/urandom > sub/large; sha256sum sub/large
        echo : > run; chmod +x run; ln -s sub/large link; ln run twin; printf x > $'odd \\n\\xff name'"""
    steps = {"good": shell(script, cache=True), "bad": shell('echo half > "$LAUNCH_OUTPUT/part"; false')}
    ssh.run({"steps": steps}, status=1)
    workspace.launch("fetch", "--to", "results")
    good = workspace.path / "results/good"
    assert sorted(os.listdir(bytes(good))) == [b"empty", b"link", b"odd \n\xff name", b"run", b"sub", b"twin"]  # noqa: PTH208
    assert (good / "link").is_symlink() and os.access(good / "run", os.X_OK)
    assert hashlib.sha256((good / "link").read_bytes()).hexdigest() in workspace.launch("logs", "good").stdout
    assert (workspace.path / "results/bad/part").read_text() == "half\n"


def test_gc_removes_a_runs_files_from_the_box_and_keeps_the_others(ssh, workspace):
    folder, runs = ssh.handle.folder, []
    workspace.write(".gitignore", "data\n")
    for text in ("first", "second"):
        workspace.write("data", text)
        runs.append(ssh.run({"steps": {"a": shell('cp data "$LAUNCH_OUTPUT"', inputs=["data"], cache=True)}})["run"])

    def kept():
        files = (path for name in ("runs", "cache", "inputs", "blobs") for path in (folder / name).rglob("*"))
        return {path.read_bytes() for path in files if path.is_file()} & {b"first", b"second"}

    assert workspace.json("gc", runs[0], "--dry-run")["bytes"] > 0 and kept() == {b"first", b"second"}
    workspace.launch("gc", runs[0])
    assert kept() == {b"second"} and [path.name for path in (folder / "runs").iterdir()] == runs[1:]
    workspace.launch("gc", runs[1])
    assert not any(path for name in ("runs", "inputs", "blobs") for path in (folder / name).iterdir())


def test_a_box_that_restarted_has_lost_its_task_and_a_resume_goes_on(ssh, workspace):
    worker = psutil.Process(ssh.start_checkpointing())
    for process in (worker.parent(), worker, *worker.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    tasks = by_id(workspace.finished())
    assert (tasks["a"]["cause"], tasks["b"]["state"]) == ("lost", "skipped")
    workspace.write("job.sh", "echo mended")
    assert workspace.json("resume", "--code")["state"] == "succeeded"
    assert workspace.launch("logs", "a").stdout.endswith("mended\n")


def test_doctor_tries_a_box_and_leaves_nothing(ssh, workspace):
    ssh.handle.write_profile(HF_ENDPOINT="http://127.0.0.1:1")
    workspace.env["HF_ENDPOINT"] = "http://127.0.0.1:1"
    checks = {check["check"]: check for check in workspace.json("doctor", "--on", "ssh")["checks"]}
    assert checks["job"]["verdict"] == "ok" and not list((ssh.handle.folder / "runs").iterdir())


@pytest.mark.parametrize("fault", ["cut while submitting", "cut while running", "submitter", "cut while fetching"])
def test_a_fault_over_ssh_loses_and_repeats_nothing(tmp_path, fault):
    assert any(trial(tmp_path / str(seed), fault, f"{fault} {seed}") for seed in range(5))


def test_slurm_is_reached_from_a_laptop(login_node, workspace, cluster):
    workspace.fake_gpus(T4, T4)
    login_node.configure(partition="short", setup=["export FROM_SETUP=yes"])
    steps = {
        "a": shell(
            'echo $SLURM_JOB_PARTITION $FROM_SETUP > "$LAUNCH_OUTPUT/where"',
            cache=True,
            code=[],
            resources={"gpu": "t4"},
        ),
        "b": {"command": ["cat", "${output:a}/where"]},
    }
    (a, _) = login_node.run({"steps": steps})["tasks"]
    assert "T4" in a["target"] and workspace.launch("logs", "b").stdout == "short yes\n"
    assert "--gres=gpu:t4:1" in workspace.launch("plan", "spec.yaml", "--on", login_node.name).stdout
    assert "does not divide that card" in login_node.run({"steps": steps}, "--gpu", "t4:0.5", status=3)["error"]
    # No held job starts, so the hit cannot have waited for one.
    login_node.configure(partition="short", sbatch={"hold": "true"})
    login_node.run({"steps": steps}, "--detach")
    assert states(workspace.json("status")) == {"a": "cached", "b": "pending"}
    assert states(workspace.json("cancel")) == {"a": "cached", "b": "cancelled"}
    assert cluster("squeue", "--noheader", "--states=pending,running") == ""
