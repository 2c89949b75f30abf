"""Seeded trials like those in faults.py, each on Slurm daemons of its own."""

import random
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil
from faults import RESULTS, processes, starts, strike
from slurm_cluster import SEARCH_PATH, running_cluster
from workspaces import Workspace, by_id, is_alive, states, wait_until

# After these a run must finish with no `resume`.
HEALING = ("requeue", "hung node", "submit limit")
FAULTS = (
    "submitter",
    "submitter and sbatch",
    "worker",
    "child",
    "scancel",
    "cancel",
    "cancel, submitting",
    "cut record",
    "submit limit, worker",
    *HEALING,
)
# As in faults.py. A job runs in the snapshot, so it finds the trial's folder by a variable. While the file `hold`
# names it, it stays in the middle of its work.
JOB = """
    echo "$1" >> "$TRIAL/starts"
    name=$1; shift
    : > "$LAUNCH_OUTPUT/result"
    (for line in 1 2 3 4; do
         echo "$name $line" >> "$LAUNCH_OUTPUT/result" || exit 1; sleep 0.02
         while [ $line = 2 ] && grep -qs $name "$TRIAL/hold"; do sleep 0.2; done
     done) &
    wait $! || exit 1
    for input in "$@"; do cat "$input/result" >> "$LAUNCH_OUTPUT/result" || exit 1; done
"""
SPEC = """
    resources: {grace: 1s}
    steps:
      a: {command: [bash, job.sh, a], cache: true}
      b: {command: [bash, job.sh, b, "${output:a}"], cache: true}
      c: {command: [bash, job.sh, c, "${output:a}"], cache: true}
      d: {command: [bash, job.sh, d, "${output:b}", "${output:c}"]}
"""
PATIENCE = 400


def real(program):
    return shutil.which(program, path=SEARCH_PATH)


def limit_submitted_jobs(workspace, most):
    """A QoS needs an accounting database, so this refuses in its place. As there, each task of an array counts."""
    workspace.fake_program(
        "sbatch",
        f"""
        last=$(sed -n 's/^#SBATCH --array=0-\\([0-9]*\\).*/\\1/p' "$1")
        if [ $(( $({real("squeue")} --noheader --array | wc -l) + ${{last:-0}} + 1 )) -gt {most} ]; then
            echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2
            echo "sbatch: error: Batch job submission failed: Job violates accounting/QOS policy" \\
                "(job submit limit, user's size and/or time limits)" >&2
            exit 1
        fi
        exec {real("sbatch")} "$@"
        """,
    )


def having(workspace, word):
    """This trial's processes that have the word in an argument."""
    found = []
    for process in processes(workspace):
        with suppress(psutil.Error):
            found += [process] if any(word in argument for argument in process.cmdline()) else []
    return found


def workers(workspace):
    return having(workspace, "launcher.backends.slurm.job")


def in_queue(cluster):
    return cluster("squeue", "--noheader", "--states=pending,running", "--format=%i").split()


def hang_node(cluster, worker):
    """Slurm gives the worker's node up and starts its job elsewhere, with none of its processes ended."""
    node, frozen = worker.environ()["SLURMD_NODENAME"], [worker.parent(), worker, *worker.children(recursive=True)]
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            is_ours = process.name() == "slurmd" and process.environ().get("SLURM_CONF") == cluster.env["SLURM_CONF"]
            if is_ours and process.cmdline()[-1] == node:
                process.kill()
    strike(frozen, signal.SIGSTOP)
    cluster("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=hung")
    return frozen


def trial(folder, fault, seed):
    """Returns whether the fault struck before the run had ended."""
    with running_cluster() as cluster, Workspace(folder / "work") as workspace:
        workspace.write("job.sh", JOB)
        workspace.write("spec.yaml", SPEC)
        (folder / "notes").mkdir()
        notes = Workspace(folder / "notes")
        workspace.env |= {**cluster.env, "TRIAL": str(notes.path)}
        generator = random.Random(seed)
        if "limit" in fault:
            limit_submitted_jobs(workspace, generator.choice([2, 3]))
        try:
            meet = _while_submitting if "submitt" in fault else _while_running
            struck = meet(workspace, notes, cluster, fault, generator)
            _recover(workspace, notes, cluster, fault)
        finally:
            strike(workers(workspace) + having(workspace, "job.sh"), signal.SIGKILL)
    return struck


def _submit(workspace):
    return workspace.start("run", "spec.yaml", "--on", "slurm", "--no-check", "--detach")


def _while_submitting(workspace, notes, cluster, fault, generator):
    """sbatch is slow, before and after Slurm has the job, so that the fault can come at any point of any call."""
    before, after, calls = generator.uniform(0, 0.6), generator.uniform(0, 0.6), notes.write("calls", "")
    script = f'echo >> {calls}; sleep {before:.2f}; {real("sbatch")} "$@" || exit; sleep {after:.2f}'
    workspace.fake_program("sbatch", script)
    hold, submitter, call = notes.write("hold", "d"), _submit(workspace), generator.randint(1, 3)
    wait_until(lambda: len(calls.read_text()) >= call, PATIENCE)
    time.sleep(generator.uniform(0, before + after))
    struck = submitter.poll() is None
    if fault.startswith("cancel"):
        _cancel(workspace, cluster)
    else:
        with suppress(psutil.NoSuchProcess):
            victim = psutil.Process(submitter.pid)
            strike([victim, *(victim.children(recursive=True) if "sbatch" in fault else [])], signal.SIGKILL)
        if generator.random() < 0.3:
            _cancel(workspace, cluster)
    hold.unlink()
    assert "Traceback" not in submitter.communicate(timeout=PATIENCE)[1]
    return struck


def _while_running(workspace, notes, cluster, fault, generator):
    step = generator.choice("abcd")
    hold, submitter = notes.write("hold", step), _submit(workspace)
    errors = submitter.communicate(timeout=PATIENCE)[1]
    assert submitter.returncode == 0, errors
    wait_until(lambda: step in starts(notes), PATIENCE)
    child = next(each for each in having(workspace, "job.sh") if _is_step(each, step))
    worker = next(each for each in child.parents() if each in workers(workspace))
    job, frozen = worker.environ()["SLURM_JOB_ID"], []
    if fault in ("worker", "submit limit, worker") and generator.random() < 0.5:
        # The fault may then come while the result is being published.
        hold.unlink()
        time.sleep(generator.uniform(0, 0.4))
    struck = is_alive(worker.pid)
    if fault.endswith("worker"):
        strike([worker], signal.SIGKILL)
    elif fault == "child":
        strike([child], signal.SIGKILL)
    elif fault in ("scancel", "requeue"):
        cluster(*(["scancel"] if fault == "scancel" else ["scontrol", "requeue"]), job)
        wait_until(lambda: not is_alive(worker.pid), PATIENCE)
    elif fault == "hung node":
        frozen = hang_node(cluster, worker)
    elif fault == "cancel":
        _cancel(workspace, cluster)
    elif fault == "cut record":
        names = ["slurm/jobs.json", "slurm/request.json", "run.json", f"tasks/{step}/status.json"]
        (record,) = workspace.path.glob(f".launch/runs/*/{generator.choice(names)}")
        record.write_bytes(record.read_bytes()[: generator.randrange(record.stat().st_size)])
        assert "still running" in workspace.launch("resume", status=2).stderr
    hold.unlink(missing_ok=True)
    if frozen:
        wait_until(lambda: starts(notes).count(step) == 2, PATIENCE)
        time.sleep(generator.uniform(0, 2))
        strike(frozen, signal.SIGCONT)
        wait_until(lambda: not is_alive(worker.pid), PATIENCE)
        # With no slurmd to report to, the job's slurmstepd would try for ever.
        strike(frozen[:1], signal.SIGKILL)
    return struck


def _is_step(process, step):
    with suppress(psutil.Error):
        return process.cmdline()[2:3] == [step] and "job.sh" not in process.parent().cmdline()


def _cancel(workspace, cluster):
    assert workspace.json("cancel")["state"] in ("cancelled", "failed")
    assert in_queue(cluster) == [] and having(workspace, "job.sh") == []


def _recover(workspace, notes, cluster, fault):
    """The first end that `launch` reports has to be the truth, and a `resume` must redo nothing."""
    workspace.launch("logs", "-f")
    reported = workspace.json("status")
    started = starts(notes)
    wait_until(lambda: not in_queue(cluster) and not workers(workspace), PATIENCE)
    assert reported["state"] != "running" and starts(notes) == started, reported
    assert states(workspace.json("status")) == states(reported)
    assert reported["state"] == "succeeded" or fault not in HEALING, reported
    done = {step: task for step, task in by_id(reported).items() if task["state"] in ("succeeded", "cached")}
    assert all(Path(task["output"], "result").read_text() == RESULTS[step] for step, task in done.items())
    # Only a job that Slurm started again may have run twice.
    assert len(started) - len(set(started)) == (fault in ("requeue", "hung node")), started
    home = workspace.path / ".launch"
    published = [path.parent for path in (*home.glob("cache/v1/*/result"), *home.glob("runs/*/tasks/*/output/result"))]
    results = [(folder / "result").read_text() for folder in published if folder.suffix != ".partial"]
    assert set(results) <= set(RESULTS.values())
    tasks = by_id(workspace.json("resume"))
    assert {step: Path(task["output"], "result").read_text() for step, task in tasks.items()} == RESULTS
    again = starts(notes)[len(started) :]
    assert not {result[0] for result in results} & set(again) and len(again) == len(set(again)), (started, again)
