"""Writing checkpoints while the lane goes on."""

import signal
import threading

import jax
import numpy as np
import pytest

from launcher.lane import Context, LaneError
from launcher_jobs.runtime import checkpoint
from launcher_jobs.runtime.checkpoint import checkpoint_record, checkpointing, load_checkpoint, save_checkpoint
from launcher_jobs.runtime.mesh import device_sharding, put_batch, put_replicated

VALUES = np.arange(8, dtype=np.float32)


def new_state(values=VALUES):
    sharding = device_sharding("data")
    return {"whole": put_replicated(sharding, values), "split": put_batch(sharding, values, 8)}


def give_room(monkeypatch, size):
    monkeypatch.setattr(checkpoint, "_unused_bytes", lambda _: size)


def test_with_room_the_lane_goes_on_and_the_file_has_the_state_of_the_call(tmp_path, monkeypatch):
    path, may_write = tmp_path / "checkpoint.safetensors", threading.Event()

    def held_back(*arguments):
        assert may_write.wait(60)
        save_checkpoint(*arguments)

    give_room(monkeypatch, 2**20)
    monkeypatch.setattr(checkpoint, "save_checkpoint", held_back)
    state, record = new_state(), {"losses": [1]}
    with checkpointing(path, 0, Context(output=tmp_path)) as save_if_due:
        save_if_due(state, record)
        # As the next update does.
        jax.tree.map(lambda array: array.delete(), state)
        record["losses"].append(2)
        assert not path.exists()
        may_write.set()
    saved, record = load_checkpoint(path, new_state(0 * VALUES))
    assert record == {"losses": [1]} and all((np.asarray(array) == VALUES).all() for array in saved.values())


def test_without_room_the_file_is_written_at_once(tmp_path, monkeypatch):
    give_room(monkeypatch, VALUES.nbytes)
    monkeypatch.setattr(checkpoint.WriteBehind, "start", lambda *_: pytest.fail("there is no room for a copy"))
    with checkpointing(path := tmp_path / "checkpoint.safetensors", 0, Context(output=tmp_path)) as save_if_due:
        save_if_due(new_state(), 1)
        assert checkpoint_record(path) == 1


def test_a_task_told_to_stop_leaves_its_latest_state(tmp_path, monkeypatch):
    give_room(monkeypatch, 2**20)
    path = tmp_path / "checkpoint.safetensors"
    with pytest.raises(SystemExit), checkpointing(path, 0, Context(output=tmp_path)) as save_if_due:
        save_if_due(new_state(), 1)
        signal.raise_signal(signal.SIGTERM)
        save_if_due(new_state(), 2)
    assert checkpoint_record(path) == 2


def test_a_failed_write_in_the_background_fails_the_task_and_keeps_the_last_file(tmp_path, monkeypatch):
    give_room(monkeypatch, 2**20)
    path = tmp_path / "checkpoint.safetensors"
    with pytest.raises(LaneError, match="finite"), checkpointing(path, 0, Context(output=tmp_path)) as save_if_due:
        save_if_due(new_state(), 1)
        save_if_due(new_state(VALUES * np.nan), 2)
    assert checkpoint_record(path) == 1 and list(tmp_path.iterdir()) == [path]
