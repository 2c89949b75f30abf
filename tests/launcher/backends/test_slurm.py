"""The Slurm backend: jobs under real daemons."""

import json
import os
import shutil
import signal
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sites import CHECKPOINTING, shell
from slurm_cluster import running_cluster
from workspaces import by_id, states, wait_until

from launcher.backends.slurm.arrays import dependency, make_arrays
from launcher.lane import Shard
from launcher.spec.schema import Task
from launcher.worker.rendezvous import rendezvous


@given(st.lists(st.sets(st.integers(0, 11), max_size=3), max_size=12), st.integers(1, 5))
def test_slurm_never_starts_a_task_before_its_needs_or_drops_it_for_another_tasks_failure(edges, largest):
    tasks = [
        Task(id=str(index), step="s", needs=tuple(str(need) for need in needs if need < index))
        for index, needs in enumerate(edges)
    ]
    arrays = make_arrays(tasks, largest, 10)
    array_of = {task.id: array for array in arrays for task in array.tasks}
    assert sorted(array_of) == sorted(task.id for task in tasks) and all(
        len(array.tasks) <= largest for array in arrays
    )
    for position, array in enumerate(arrays):
        terms = dependency(array, array_of, {earlier: str(index) for index, earlier in enumerate(arrays[:position])})
        for index, task in enumerate(array.tasks):
            awaited, required = set(), set()
            for kind, number in (term.split(":") for term in terms.split(",")) if terms else ():
                ids = [each.id for each in arrays[int(number)].tasks]
                awaited |= {ids[index]} if kind == "aftercorr" else set(ids)
                required |= {"aftercorr": set(ids[index : index + 1]), "afterok": set(ids), "afterany": set()}[kind]
            assert required <= set(task.needs) <= awaited


def count_calls(workspace):
    """Puts a counter in front of each real program."""
    for name in ("sbatch", "squeue", "sinfo", "scontrol", "scancel", "sacct", "srun"):
        workspace.fake_program(name, f'echo {name} >> {workspace.path}/calls; exec {shutil.which(name)} "$@"')
    return lambda: sorted((workspace.path / "calls").read_text().split())


def sweep(points, **steps):
    return {"vars": {"n": 0}, "sweep": {"vars.n": list(range(points))}, "steps": steps}


def test_a_sweep_larger_than_an_array_runs_each_point_once_and_one_failure_spares_the_rest(slurm, workspace):
    first = shell(f"echo ${{vars.n}} >> {workspace.path}/ran; [ ${{vars.n}} != 6 ]")
    tasks = slurm.run(sweep(12, first=first, second=shell("true", needs=["first"])), status=1)["tasks"]
    assert sorted(map(int, (workspace.path / "ran").read_text().split())) == list(range(12))
    assert [(task["id"], task["state"]) for task in tasks if task["state"] != "succeeded"] == [
        ("first.6", "failed"),
        ("second.6", "skipped"),
    ]
    assert slurm.handle("squeue", "--noheader", "--states=pending,running") == ""


def test_scheduler_calls_grow_with_arrays_and_not_with_tasks(slurm, workspace):
    """The partition is down, so that the thousand jobs stay in the queue."""
    calls = count_calls(workspace)
    slurm.configure(partition="paused", max_parallel=30)
    with running_cluster(largest_array=400) as cluster:
        workspace.env |= cluster.env
        assert len(slurm.run(sweep(1000, a=shell("echo ${vars.n}")), "--detach")["tasks"]) == 1000
        assert calls() == ["sbatch"] * 3 + ["scontrol", "scontrol", "sinfo", "squeue"]
        assert sorted(cluster("squeue", "-h", "-o", "%K").split()) == ["0-199%10", "0-399%10", "0-399%10"]
        tasks = workspace.json("status")["tasks"]
        assert calls().count("squeue") == 2 and len(calls()) == 8 and "is queued" in tasks[-1]["detail"]
        assert set(states(workspace.json("cancel")).values()) == {"cancelled"} and calls().count("scancel") == 1
        workspace.cancel_all()


def test_the_plan_is_the_script_that_is_submitted_also_from_inside_an_allocation(slurm, workspace):
    slurm.configure(
        account="lab", qos="normal", setup=["export FROM_MODULE='a b'"], sbatch={"nice": 5, "contiguous": "true"}
    )
    workspace.env |= {
        "SLURM_JOB_ID": "999999",
        "SLURM_NTASKS": "64",
        "SLURM_ARRAY_TASK_ID": "3",
        "CUDA_VISIBLE_DEVICES": "7",
        "SBATCH_EXPORT": "NONE",
    }
    workspace.env["MINE"] = "kept"
    resources = {"cpus": 2, "memory": "1G", "time": "10m"}
    document = slurm.run(
        {
            "resources": resources,
            "steps": {"a": shell("echo $FROM_MODULE $MINE $SLURM_JOB_ACCOUNT $SLURM_CPUS_PER_TASK $SLURM_NTASKS")},
        }
    )
    assert workspace.launch("logs").stdout == "a b kept lab 2 1\n"
    (script,) = (workspace.path / ".launch/runs" / document["run"] / "slurm").glob("*_submission.sh")
    planned = workspace.json("plan", "spec.yaml", "--on", "slurm")["tasks"][0]["request"]
    assert planned.replace("RUN", document["run"]) == script.read_text()
    assert "#SBATCH --qos=normal" in workspace.launch("plan", "spec.yaml", "--on", "slurm").stdout


def test_refusals_and_a_rejected_job_leave_nothing_queued(slurm, workspace):
    spec = {"steps": {"a": shell("sleep 600"), "b": shell("true", needs=["a"], resources={"cpus": 2})}}
    assert (
        "this cluster has t4:2 in main, t4:2 in paused, t4:2 in short"
        in slurm.run(spec, "--gpu", "h100", status=3)["error"]
    )
    assert "unknown card 't44'" in slurm.run(spec, "--gpu", "t44", status=2)["error"]
    workspace.fake_program(
        "sbatch",
        f'grep -q dependency "$1" && {{ echo "sbatch: error: QOSMaxCpuPerJobLimit" >&2; exit 1; }}; exec {shutil.which("sbatch")} "$@"',
    )
    assert "sbatch for b" in (error := slurm.run(spec, status=3)["error"]) and "QOSMaxCpu" in error
    assert workspace.finished()["state"] == "cancelled"


def job_of(slurm):
    return slurm.handle("squeue", "-h", "-t", "running", "-o", "%i")


@pytest.mark.parametrize("how", ["requeue", "preempt", "sigterm", "warning"])
def test_an_interrupted_job_saves_a_checkpoint_and_continues(slurm, workspace, how):
    worker = slurm.start_checkpointing()
    if how == "requeue":
        slurm.handle("scontrol", "requeue", job_of(slurm))
    elif how == "preempt":
        slurm.handle("sbatch", "-p", "urgent", "-N", "2", "-n", "8", "-o", os.devnull, "--wrap", "true")
    else:
        os.kill(worker, signal.SIGTERM if how == "sigterm" else signal.SIGUSR2)
    document = workspace.finished()
    assert (document["state"], by_id(document)["a"]["attempts"]) == ("succeeded", 2)
    assert "resumed from checkpoint" in workspace.launch("logs", "a").stdout


def test_a_task_longer_than_its_partition_allows_goes_on_in_another_job(slurm, workspace):
    slurm.configure(partition="short")
    workspace.write("job.sh", CHECKPOINTING)
    document = slurm.run(
        {"resources": {"time": "1h"}, "retry": {"timeout": 0}, "steps": {"a": {"command": ["bash", "job.sh"]}}}
    )
    assert document["tasks"][0]["attempts"] == 2


def test_a_lost_node_is_retried(slurm, workspace):
    worker = slurm.start_checkpointing()
    node = slurm.handle("squeue", "-h", "-t", "running", "-o", "%N")
    # Frozen, the worker records nothing, as on a node that has died.
    os.kill(worker, signal.SIGSTOP)
    slurm.handle("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
    os.kill(worker, signal.SIGKILL)
    slurm.handle("scontrol", "update", f"NodeName={node}", "State=RESUME")
    workspace.logged("a", "started", 2)
    (status,) = workspace.path.glob(".launch/runs/*/tasks/a/status.json")
    assert [json.loads(status.read_text())[key] for key in ("attempts", "failures")] == [2, {"lost": 1}]


@pytest.mark.parametrize("how", ["scancel", "sigkill"])
def test_a_job_killed_from_outside_is_lost_and_nothing_hangs(slurm, workspace, how):
    worker = slurm.start_checkpointing()
    slurm.handle("scancel", job_of(slurm)) if how == "scancel" else os.kill(worker, signal.SIGKILL)
    workspace.launch("logs", "-f")
    document = workspace.json("status")
    assert (states(document), by_id(document)["a"]["cause"]) == ({"a": "failed", "b": "skipped"}, "lost")
    wait_until(lambda: slurm.handle("squeue", "--noheader") == "")


def test_each_node_gets_the_rendezvous_and_the_signal_to_stop(slurm, workspace):
    script = """
        [ $LAUNCH_ATTEMPT = 2 ] && exit
        trap 'sleep $((2 - RANK * 2)); echo $RANK/$WORLD_SIZE $JAX_PROCESS_ID $MASTER_ADDR:$MASTER_PORT $JAX_COORDINATOR_ADDRESS > "$LAUNCH_OUTPUT/$RANK"; exit 1' TERM
        echo started; while true; do sleep 0.1; done
    """
    workspace.write("job.sh", script)
    slurm.run({"resources": {"nodes": 2}, "steps": {"a": {"command": ["bash", "job.sh"]}}}, "--detach")
    workspace.logged("a", "started", 2)
    slurm.handle("scancel", "--batch", "--signal=USR2", job_of(slurm))
    output = workspace.path / workspace.finished()["tasks"][0]["output"]
    first, second = ((output / rank).read_text().split() for rank in "01")
    assert (first[:2], second[:2]) == (["0/2", "0"], ["1/2", "1"]) and len({*first[2:], *second[2:]}) == 1


@pytest.mark.parametrize(("number", "state"), [(signal.SIGHUP, "succeeded"), (signal.SIGINT, "cancelled")])
def test_ctrl_c_cancels_an_attached_run_and_a_dropped_connection_does_not(slurm, workspace, number, state):
    wait = f"echo > {workspace.path}/started; until [ -e {workspace.path}/go ]; do sleep 0.1; done"
    workspace.write("spec.yaml", json.dumps({"steps": {"a": shell(wait)}}))
    with workspace.start("run", "spec.yaml", "--on", "slurm", before=["env", "--default-signal=HUP"]) as process:
        workspace.read("started")
        process.send_signal(number)
        process.communicate()
    workspace.write("go", "")
    assert (process.returncode, workspace.finished()["state"]) == (128 + number, state)


def test_a_run_of_cache_hits_queues_nothing_and_can_remake_a_removed_output(slurm, workspace):
    workspace.write("spec.yaml", json.dumps({"steps": {"a": shell("true", cache=True)}}))
    # First, since the counters are scripts in the project, and so are part of the key.
    calls = count_calls(workspace)
    workspace.launch("run", "spec.yaml")
    (task,) = workspace.json("run", "spec.yaml", "--on", "slurm")["tasks"]
    assert task["state"] == "cached" and "sbatch" not in calls()
    shutil.rmtree(task["output"])
    assert states(workspace.json("resume")) == {"a": "succeeded"}


def test_torchrun_takes_its_options_from_the_rendezvous(torch_python):
    script = "from torch.distributed.run import parse_args; a = parse_args(['x.py']); print(a.nnodes, a.node_rank, a.nproc_per_node, a.master_addr, a.master_port)"
    shown = subprocess.check_output(
        [torch_python, "-c", script], env=rendezvous(Shard(1, 2), 4, "node7", "1234"), text=True
    )
    assert shown.split() == ["2", "1", "4", "node7", "1234"]
