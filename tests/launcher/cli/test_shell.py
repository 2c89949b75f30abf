"""`launch shell`, typed into through a real terminal."""

import pytest
from experiments import site_for
from sites import Site, shell
from terminals import terminal
from workspaces import T4, states, wait_until

DEBUGGED = """
    import os, sys
    earlier = open(sys.argv[1] + "/made").read().strip()
    print("token of", len(os.environ["MY_TOKEN"]), "card", os.environ["CUDA_VISIBLE_DEVICES"], "debug", os.environ.get("DEBUG"))
    if os.environ.get("DEBUG"):
        breakpoint()
    open(os.environ["LAUNCH_OUTPUT"] + "/made", "w").write(earlier)
    sys.exit(not os.environ.get("DEBUG"))
"""


@pytest.mark.parametrize("backend", ["local", "slurm", "ssh", "login_node"])
def test_a_failure_is_run_again_under_a_debugger(request, workspace, backend):
    site = site_for(request, workspace, backend)
    workspace.fake_gpus(T4, T4)
    workspace.env["MY_TOKEN"] = "hunter2-secret"
    workspace.write("job.py", DEBUGGED)
    failing = {"command": ["python", "job.py", "${output:first}"], "secrets": ["MY_TOKEN"], "resources": {"gpu": "t4"}}
    run = site.run({"steps": {"first": shell('echo kept > "$LAUNCH_OUTPUT/made"'), "a": failing}}, status=1)["run"]
    with terminal(workspace, "shell", run, "a", *["--on", "slurm"] * (backend == "slurm")) as screen:
        screen.expect("with 1 x Tesla T4")
        command = screen.expect(r"Its command is:\n  (.*)\n")[1]
        screen.expect(r"\(a\) \$ ")
        screen.type(f"DEBUG=1 {command}\n")
        screen.expect(r"token of 14 card \d debug 1[\s\S]*\(Pdb\) ")
        screen.type("p earlier.upper()\n")
        screen.expect(r"'KEPT'[\s\S]*\(Pdb\) ")
        screen.type("continue\n")
        screen.expect(r"\(a\) \$ ")
        screen.type('echo "job [$SLURM_JOB_ID] $(cat "$LAUNCH_OUTPUT/made")"; sleep 600\n')
        assert bool(screen.expect(r"job \[(\d*)\] kept")[1]) == (backend in ("slurm", "login_node"))
        # Ctrl-C ends the command, and not the shell.
        wait_until(lambda: screen.type("\x03") or screen.has_shown(r"\(a\) \$ "))
        screen.leave(7)
    assert states(workspace.json("status")) == {"first": "succeeded", "a": "failed"}


def test_a_plain_shell_has_the_cards_settings_and_holds_the_card(workspace):
    workspace.fake_gpus(T4)
    with terminal(workspace, "shell", "--gpu", "t4") as screen:
        screen.expect(r"with 1 x Tesla T4[\s\S]*\(launch\) \$ ")
        screen.type('echo "<$CUDA_VISIBLE_DEVICES $LAUNCH_REWRITES>"\n')
        screen.expect(r"<0 .*float32.*>")
        with terminal(workspace, "shell", "--gpu", "t4") as second:
            second.expect("Waiting for t4")
            screen.leave(0)
            second.expect(r"\(launch\) \$ ")
            second.leave(0)


@pytest.mark.parametrize("backend", ["slurm", "ssh"])
def test_a_plain_shell_opens_on_a_site(request, workspace, backend):
    site_for(request, workspace, backend).configure(setup=["export FROM_SETUP=yes"])
    with terminal(workspace, "shell", "--on", backend) as screen:
        screen.expect(r"\(launch\) \$ ")
        screen.type('echo "<$FROM_SETUP ${SLURM_JOB_ID:+slurm}${SSH_TTY:+ssh}>"\n')
        screen.expect(f"<yes {backend}>")
        screen.leave(3)


def test_a_shell_opens_inside_the_tasks_image(workspace, image):
    Site(workspace, "local", None).run({"steps": {"a": {"command": ["false"], "image": image}}}, status=1)
    with terminal(workspace, "shell", "a") as screen:
        screen.expect(r"\(a\) \$ ")
        screen.type("command -v python\n")
        screen.expect("/opt/python/bin/python")
        screen.leave(0)


def test_a_shell_that_cannot_be_opened_says_why(workspace):
    steps = {"a": shell("false"), "b": shell("false"), "c": shell("true", needs=["a"])}
    run = Site(workspace, "local", None).run({"steps": steps}, status=1)["run"]
    assert f"Name one, as in `launch shell {run} a`" in workspace.launch("shell", run, status=2).stderr
    assert "c needs a, which has no output" in workspace.launch("shell", "c", status=2).stderr
    assert "does not have the files of run" in workspace.launch("shell", "a", "--on", "modal", status=2).stderr
    assert "cannot open a shell" in workspace.launch("shell", "--on", "modal", status=2).stderr
