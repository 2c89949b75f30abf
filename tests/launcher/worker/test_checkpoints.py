"""After a time limit, only a whole checkpoint earns another attempt."""

import json

import pytest
from workspaces import by_id

# Each job runs its first part, and its second on SIGTERM. Any later attempt succeeds.
JOB = """
    [ $LAUNCH_ATTEMPT -gt 1 ] && exit
    cd "$LAUNCH_OUTPUT"
    eval "$1"
    trap "$2" TERM
    sleep 600 & wait
"""
SAVED = {
    "new": ("", "echo 1 > model.pt; exit"),
    "overwritten": ("echo 9 > model.pt", "echo 10 > model.pt; exit 1"),
    "in_a_new_folder": ("", "mkdir step-5; echo 1 > step-5/model.pt; exit"),
    "renamed_and_then_killed": ("", "echo 1 > model.tmp; mv model.tmp model.pt; sleep 600"),
    "folder_renamed_and_then_killed": ("mkdir all", "mkdir all/tmp; echo 1 > all/tmp/a; mv all/tmp all/5; sleep 600"),
}
NOT_SAVED = {
    "only_earlier": ("echo 1 > model.pt", "exit"),
    "killed_in_mid_write": ("", "exec 3> model.pt; echo half >&3; sleep 600"),
    "killed_between_two_files": ("", "echo 1 > model.pt; sleep 600; echo 1 > optimizer.pt"),
    "open_when_the_signal_ended_it": ("exec 3> model.pt; echo 11 >&3", "echo 2 > model.pt; trap - TERM; kill $$"),
    "crashed": ("", "echo half > model.pt; kill -SEGV $$"),
    "temporary": ("", "mkdir 5.orbax-checkpoint-tmp-1; echo 1 | tee a.tmp b.partial .c tmpab12cd_x 5.*-1/d; exit"),
    "reports": ("", "echo {} | tee curves.jsonl metrics.json train.log; exit"),
    "grown": ("echo 1 > history.csv", "echo 2 >> history.csv; exit"),
    "flushed": ("exec 3> history.csv", "echo 1 >&3; exit"),
}


@pytest.mark.slow
def test_only_a_whole_checkpoint_earns_another_attempt(workspace):
    workspace.write("job.sh", JOB)
    steps = {name: {"command": ["bash", "job.sh", *parts]} for name, parts in (SAVED | NOT_SAVED).items()}
    workspace.write("spec.yaml", json.dumps({"resources": {"time": "1s", "grace": "2s"}, "steps": steps}))
    tasks = by_id(workspace.json("run", "spec.yaml", status=1))
    outcomes = {name: (task["cause"], task["attempts"]) for name, task in tasks.items()}
    assert outcomes == dict.fromkeys(SAVED, (None, 2)) | dict.fromkeys(NOT_SAVED, ("timeout", 1))
