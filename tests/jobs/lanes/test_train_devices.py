"""The refit and training on several devices. JAX fixes their number at its start, so each case is a process."""

import json
import os
import subprocess
import sys

import pytest
from stock import arrays

# It also notes how the batches are split in the refit and in training.
PROGRAM = """
import json, sys
from pathlib import Path
from unittest import mock
import lalamo, jax
from lalamo.modules import embedding, token_mixer
from launcher.hooks._launch_hooks import for_lalamo
for_lalamo._activation_dtype("float32", embedding)
for_lalamo._attention("xla", token_mixer)
from launcher.lane import Context
from launcher.plugins import load_lane
from launcher_jobs.distill import refitter, trainer
from launcher_jobs.runtime.mesh import device_sharding

output, parallel, given = Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3])
lane = load_lane("qad.train")
settings = lane.prepare(lane.settings(**{key: Path(v) if isinstance(v, str) else v for key, v in given.items()}))
with (
    jax.set_mesh(device_sharding(parallel).mesh),
    mock.patch.object(refitter, "record_inputs", wraps=refitter.record_inputs) as refitting,
    mock.patch.object(trainer, "add_gradients", wraps=trainer.add_gradients) as training,
):
    lane.run(settings, Context(output=output, parallel=parallel, memory_bytes=2**30))
states = refitting.call_args.args[1][0].hidden, training.call_args.args[2][0].hidden
print(json.dumps([[len(shard.data) for shard in hidden.addressable_shards] for hidden in states]))
"""


@pytest.fixture(scope="module")
def settings(imported, sketch, quantized, dataset):
    folders = {"model": quantized, "original": imported, "sketch": sketch, "data": dataset}
    return folders | {"steps": 2, "validations": 1, "batch_size": 8, "microbatch_size": 8}


@pytest.fixture(scope="module")
def expected(run_lane, settings):
    """From devices that each do all of the work."""
    return run_lane("qad.train", **settings)[0]


@pytest.mark.parametrize(("devices", "parallel"), [(4, "fsdp"), (8, "data")])
def test_devices_share_the_rows_and_change_no_result(settings, expected, tmp_path, devices, parallel):
    command = sys.executable, "-c", PROGRAM, tmp_path, parallel, json.dumps(settings, default=str)
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.splitlines()[-1]) == [[8 // devices] * devices] * 2
    ours, theirs = (json.loads((folder / "losses.json").read_text()) for folder in (tmp_path, expected))
    for key in ("start_kl", "refit_kl", "train_kl"):
        assert ours[key] == pytest.approx(theirs[key], rel=1e-3)
    ours, theirs = arrays(tmp_path), arrays(expected)
    assert min((ours[name] == theirs[name]).mean() for name in theirs if theirs[name].dtype == "uint8") > 0.99
