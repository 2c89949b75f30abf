"""Seeded trials in which a run meets a fault at a random moment, and must still reach the undisturbed result."""

import itertools
import json
import random
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from workspaces import LAUNCH, T4, Workspace, by_id, is_alive, wait_until

from launcher.base.files import try_lock

KILLS = {
    "submitter": ["submitter"],
    "supervisor": ["supervisor"],
    "worker": ["worker"],
    "child": ["child"],
    "launcher": ["submitter", "supervisor", "worker"],
}
# What `cancel` meets: the signal that these processes got just before it.
CANCELS = {
    "cancel": (signal.SIGSTOP, []),
    "cancel, stopped": (signal.SIGSTOP, ["supervisor", "worker", "child"]),
    "cancel, killed": (signal.SIGKILL, KILLS["launcher"]),
    "cancel, full disk": (signal.SIGSTOP, []),
}
FAULTS = (*KILLS, "full disk", "cut record", "cut status", "twice", *CANCELS)

# It writes its result a line at a time from a process of its own, so half of it, or a stray writer, would show.
JOB = """
    echo "$1" >> starts
    name=$1; shift
    : > "$LAUNCH_OUTPUT/result"
    (for line in 1 2 3 4; do echo "$name $line" >> "$LAUNCH_OUTPUT/result" || exit 1; sleep 0.02; done
     while [ -e hold ]; do sleep 0.02; done) &
    wait $! || exit 1
    for input in "$@"; do cat "$input/result" >> "$LAUNCH_OUTPUT/result" || exit 1; done
"""
SPEC = """
    steps:
      a: {command: [bash, job.sh, a], cache: true, resources: {gpu: t4}}
      b: {command: [bash, job.sh, b, "${output:a}"], cache: true, resources: {gpu: t4}}
      c: {command: [bash, job.sh, c, "${output:a}"], cache: true}
      d: {command: [bash, job.sh, d, "${output:b}", "${output:c}"]}
"""
RESULTS = {step: "".join(f"{name} {line}\n" for name in names for line in range(1, 5)) for step, names in
           {"a": "a", "b": "ba", "c": "ca", "d": "dbaca"}.items()}  # fmt: skip
DISK_KIB = 512


def processes(workspace):
    """Those that this trial started."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("TMPDIR") == str(workspace.path) and is_alive(process.pid):
                found.append(process)
    return found


def by_role(workspace, submitter):
    roles, alive = {}, processes(workspace)
    launchers = {}
    for process in alive:
        with suppress(psutil.Error):
            if "launcher" in " ".join(process.cmdline()[1:4]):
                launchers[process.pid] = process
    for process in alive:
        with suppress(psutil.Error):
            if process.pid not in launchers:
                role = "child" if "job.sh" in process.cmdline() else None
            elif process.pid == submitter.pid:
                role = "submitter"
            else:
                role = "worker" if process.ppid() in launchers.keys() - {submitter.pid} else "supervisor"
            roles.setdefault(role, []).append(process)
    return roles


@contextmanager
def small_disk(path, inodes=1000, kib=DISK_KIB):
    """It needs root."""
    path.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={kib}k,nr_inodes={inodes}", "tmpfs", path], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


def fill(disk, what="space"):
    """Leaves no space or no inodes, until the folder `ballast` is removed."""
    with suppress(OSError):
        (disk / "ballast").mkdir()
        for number in itertools.count():
            (disk / "ballast" / str(number)).write_bytes(bytes(4096 * (what == "space")))


def strike(victims, number):
    """They are all stopped first, so that none can react to the death of another."""
    for each in (signal.SIGSTOP, number):
        for victim in victims:
            with suppress(psutil.NoSuchProcess):
                victim.send_signal(each)


def starts(workspace):
    path = workspace.path / "starts"
    return path.read_text().split() if path.exists() else []


def trial(folder, fault, seed):
    """Returns whether the fault struck before the run had ended."""
    with Workspace(folder) as workspace:
        workspace.write("job.sh", JOB)
        workspace.write("spec.yaml", SPEC)
        workspace.fake_gpus(T4)
        if "full disk" not in fault:
            return _trial(workspace, fault, random.Random(seed))
        with small_disk(folder / ".launch"):
            return _trial(workspace, fault, random.Random(seed))


def _trial(workspace, fault, generator):
    home, submitters = workspace.path / ".launch", [workspace.start("run", "spec.yaml", "--json")]
    if fault == "twice":
        time.sleep(generator.uniform(0, 0.2))
        submitters.append(workspace.start("run", "spec.yaml", "--json"))
    # The moment is counted from a step's start, or from the submitter's, so that it suits a machine of any speed.
    started = generator.randrange(fault not in ("submitter", "full disk", "launcher"), 5)
    wait_until(lambda: len(starts(workspace)) >= started)
    time.sleep(generator.uniform(0, 0.08 if started else 0.5))
    struck = submitters[0].poll() is None
    if fault in KILLS or fault.startswith("cut"):
        roles = by_role(workspace, submitters[0])
        victims = [process for role in KILLS.get(fault, KILLS["launcher"]) for process in roles.get(role, ())]
        struck = bool(victims)
        strike(victims, signal.SIGKILL)
    elif fault == "full disk":
        fill(home, generator.choice(["space", "inodes"]))
    elif fault in CANCELS:
        struck = _cancel(workspace, fault, generator, submitters[0])
    outputs = [submitter.communicate(timeout=120) for submitter in submitters]
    assert not any("Traceback" in errors for _, errors in outputs), outputs
    if fault == "twice":
        first, second = (by_id(json.loads(output)) for output, _ in outputs)
        assert sorted(starts(workspace)) == ["a", "b", "c", "d", "d"]
        assert all(
            Path(tasks[step]["output"], "result").read_text() == RESULTS[step]
            for tasks in (first, second)
            for step in RESULTS
        )
    else:
        _recover(workspace, fault, generator)
    wait_until(lambda: not processes(workspace), 10)
    for lock in workspace.path.glob("launch-gpus/*.lock"):
        with try_lock(lock):
            pass
    return struck


def _cancel(workspace, fault, generator, submitter):
    # Otherwise the run could end in the time that `cancel` takes to start.
    hold = workspace.write("hold", "")
    number, targets = CANCELS[fault]
    roles = by_role(workspace, submitter)
    strike([process for role in targets for process in roles.get(role, ())], number)
    if "full disk" in fault:
        fill(workspace.path / ".launch", generator.choice(["space", "inodes"]))
    result = workspace.launch("cancel", "--json")
    assert [process for process in processes(workspace) if process.pid != submitter.pid] == []
    state = json.loads(result.stdout)["state"]
    # The last step may have been past its work already.
    assert state in ("cancelled", "succeeded") or "already ended" in result.stderr, result.stdout
    hold.unlink()
    return state == "cancelled"


def _recover(workspace, fault, generator):
    home = workspace.path / ".launch"
    wait_until(lambda: not {"supervisor", "worker"} & by_role(workspace, psutil.Process()).keys())
    shutil.rmtree(home / "ballast", ignore_errors=True)
    published = [path.parent for path in (*home.glob("cache/v1/*/result"), *home.glob("runs/*/tasks/*/output/result"))]
    results = [(folder / "result").read_text() for folder in published if folder.suffix != ".partial"]
    assert set(results) <= set(RESULTS.values())
    finished, before = {result[0] for result in results}, len(starts(workspace))
    records = sorted(home.glob("runs/*/run.json" if fault == "cut record" else "runs/*/tasks/*/status.json"))
    if fault.startswith("cut") and records:
        record = generator.choice(records)
        record.write_bytes(record.read_bytes()[: generator.randrange(record.stat().st_size)])
    # A submitter that was killed before it recorded the run leaves nothing to resume.
    again = ["resume"] if list(home.glob("runs/*/run.json")) else ["run", "spec.yaml"]
    result = subprocess.run(
        [*LAUNCH, *again, "--json"], cwd=workspace.path, env=workspace.env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    tasks = by_id(json.loads(result.stdout))
    assert {step: Path(task["output"], "result").read_text() for step, task in tasks.items()} == RESULTS
    assert not finished & set(starts(workspace)[before:])
