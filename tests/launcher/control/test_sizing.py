"""The memory and CPUs that a lane asks a remote backend for."""

import json
import math
import re

import pytest
from workspaces import by_id, wait_until

from launcher.base.typed import structure
from launcher.control.sizing import lane_request
from launcher.spec.schema import Resources


@pytest.mark.parametrize(
    ("asked", "host_mib", "expected"),
    [
        ({}, 3000, (5120, 4)),
        ({"gpu": "t4:2"}, 1024, (2048, 6)),
        ({"memory": "1G", "cpus": 1}, 3000, (1024, 1)),
        ({}, 30_000, (15360, 4)),
        ({}, None, (None, 4)),
        # No node can run it anyway, so `plan` shows what it needs.
        ({"cpus": 99}, 30_000, (45056, 99)),
    ],
)
def test_a_request_has_a_margin_and_fits_a_node(asked, host_mib, expected):
    def can_give(resources):
        return (resources.cpus or 1) <= 6 and (resources.memory is None or resources.memory.mib <= 16_000)

    given = lane_request(structure(Resources, asked), host_mib, can_give)
    assert (given.memory and given.memory.mib, given.cpus) == expected


@pytest.fixture
def spec(workspace, tiny_folder):
    steps = {"import": {"lane": "model.import", "with": {"model": str(tiny_folder)}}, "other": {"command": ["true"]}}
    return workspace.write("spec.yaml", json.dumps({"steps": steps}))


def test_slurm_gets_what_was_planned_at_submit_and_at_resume(slurm, workspace, spec):
    def queued():
        return sorted(slurm.handle("squeue", "-h", "--states=pending", "-o", "%k %m %c").splitlines())[0]

    gib = math.ceil(1.5 * by_id(workspace.json("check", spec, "--on", "slurm"))["import"]["host_mib"] / 1024)
    slurm.configure(sbatch={"begin": "now+1hour"})
    planned = by_id(workspace.json("plan", spec, "--on", "slurm"))
    assert {f"--mem={1024 * gib}M", "--cpus-per-task=4"} <= set(planned["import"]["request"].split())
    assert "--mem" not in planned["other"]["request"]
    workspace.launch("run", spec, "--on", "slurm", "--no-check", "--detach")
    assert queued() == f"import {gib}G 4"
    workspace.launch("cancel")
    workspace.launch("resume", "--detach")
    assert queued() == f"import {gib}G 4"
    for job in slurm.handle("squeue", "-h", "--states=pending", "-o", "%i").split():
        slurm.handle("scontrol", "update", f"JobId={job}", "StartTime=now")
    assert wait_until(workspace.finished)["state"] == "succeeded"
    assert by_id(workspace.json("plan", spec))["import"]["cached"]


def test_modal_gets_a_request_and_a_low_one_is_warned_of(workspace, spec):
    request = by_id(workspace.json("plan", spec, "--on", "modal"))["import"]["request"]
    assert "cpu=4," in request and "memory=2048," in request
    low = workspace.launch("plan", spec, "resources.memory=100M", "--on", "modal")
    assert "memory=100," in low.stdout
    assert (
        len(re.findall(r"step import: it may take \d+ MiB of host memory, and resources.memory is 100M", low.stderr))
        == 1
    )
