"""Checkpoints, and stopping cleanly when asked to. A checkpoint is one safetensors file, and loads on any mesh.

Each array is stored under its path in the state tree, such as `[0].masters[...].weights`. So the field names of every
NamedTuple in a saved state are part of the file format, and must not change.
"""

import copy
import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
from lalamo.safetensors import SFTensorInfo
from safetensors import SafetensorError, safe_open

from launcher.lane import Context, LaneError, phase

from .compiled import bytes_per_device
from .mesh import put, to_host
from .nodes import on_any_node
from .overlap import WriteBehind, read_ahead

FORMAT = 1

# Where the last checkpoint may not get written, up to this share of the time goes to earlier ones.
_SHARE_FOR_SAVING = 0.05
# A copy of the state may take this share of the device memory that the lane has never used.
_SHARE_FOR_COPY = 0.5


def _checked_on_host(leaf: Any) -> np.ndarray:
    if isinstance(leaf, jax.Array):
        # JAX keeps the host's copy for as long as the array lives, so read a copy that is dropped at once.
        leaf = to_host(_copied(leaf))
    if not np.isfinite(array := np.asarray(leaf, order="C")).all():
        raise LaneError("the numbers are no longer finite, so no checkpoint is written. Check the model's weights.")
    return array


@phase("disk")
def save_checkpoint(path: Path, state: object, record: object) -> None:
    """Saves a tree of arrays with a `record`: any JSON value that says how far the lane has got.

    One array is written while the next is copied to the host. An interrupted task leaves the previous file as it was.
    """
    leaves = sorted(jax.tree.leaves_with_path(state), key=lambda each: -each[1].dtype.itemsize)
    header: dict[str, object] = {"__metadata__": {"format": str(FORMAT), "record": json.dumps(record)}}
    end = 0
    for keys, leaf in leaves:
        start, end = end, end + leaf.nbytes
        header[jax.tree_util.keystr(keys)] = SFTensorInfo(leaf.dtype, leaf.shape, (start, end)).to_dict()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(exist_ok=True)
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for array in read_ahead(_checked_on_host, [leaf for _, leaf in leaves]):
                file.write(array.reshape(-1).view(np.uint8).data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[safe_open, Any]]:
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata()
            if int(metadata["format"]) > FORMAT:
                raise LaneError(f"{path} was written by a newer release. Upgrade launch.")
            yield file, json.loads(metadata["record"])
    except SafetensorError as error:
        raise LaneError(f"the checkpoint {path} is damaged ({error}). Delete it to go on without it.") from None


def checkpoint_record(path: Path) -> Any:
    """Reads a checkpoint's record without its arrays."""
    with _opened(path) as (_, record):
        return record


def load_checkpoint[State](path: Path, like: State) -> tuple[State, Any]:
    """The saved state, with the structure and sharding of `like`, and the record.

    It deletes each array of `like` before loading its replacement, so that the devices never hold two states.
    """

    def read(keys: tuple[object, ...], leaf: object) -> object:
        # What has been read of an open file counts towards the process's memory, so it is opened for each array.
        with _opened(path) as (file, _):
            stored = file.get_tensor(jax.tree_util.keystr(keys))
        if not isinstance(leaf, jax.Array):
            return stored
        sharding = leaf.sharding
        leaf.delete()
        return put(stored, sharding)

    return jax.tree.map_with_path(read, like), checkpoint_record(path)


class _Stopped(Exception):
    pass


@contextmanager
def stoppable(context: Context) -> Iterator[Callable[..., None]]:
    """Delays a request to stop (SIGTERM) until the work reaches a safe point.

    Call the function that this gives at each safe point. If any node was asked to stop, it calls `before_stopping` and
    ends the task.
    """

    def stop_if_requested(before_stopping: Callable[[], None] = lambda: None) -> None:
        if on_any_node(stop.is_set()):
            before_stopping()
            stop.set()
            raise _Stopped

    with context.deferred_stop() as stop, suppress(_Stopped):
        yield stop_if_requested


def checkpoint_interval(seconds: float, save_seconds: float, notice_seconds: float | None) -> float:
    """A fixed notice may be too short to end a batch, save and upload. Then checkpoints come as often as is cheap."""
    return seconds if notice_seconds is None else min(seconds, max(notice_seconds, save_seconds / _SHARE_FOR_SAVING))


def _unused_bytes(device: jax.Device) -> int:
    """The device's memory above the most that has been in use. A CPU's is not known, so none."""
    stats = device.memory_stats() or {}
    return int(stats.get("bytes_limit", 0) - stats.get("peak_bytes_in_use", 0))


def _copy_bytes(state: object) -> int:
    """What a copy of the state takes on each device."""
    return bytes_per_device([leaf for leaf in jax.tree.leaves(state) if isinstance(leaf, jax.Array)])


def _copied(leaf: Any) -> Any:
    """A copy on the devices, which outlives the array's donation to the next update. One replica is enough."""
    if not isinstance(leaf, jax.Array):
        return leaf
    source = leaf.addressable_data(0) if leaf.is_fully_replicated else leaf
    return jax.device_put(source, source.sharding, may_alias=False)


@contextmanager
def checkpointing(path: Path, seconds: float, context: Context) -> Iterator[Callable[[object, object], None]]:
    """Gives a function to call with the state and the record after each batch.

    That function saves a checkpoint if the last one is `seconds` old, or sooner by `checkpoint_interval`. If the task
    was asked to stop, it saves one and ends the task.

    If the devices have room for a copy of the state, that is written in the background while the lane goes on. So the
    state's host arrays must not be changed in place. Leaving the block waits for the write.
    """
    saved_at, save_seconds, writer = time.monotonic(), 0.0, WriteBehind()

    def write(copies: list[tuple[object, object]]) -> None:
        # Popped, so that the copy is freed as soon as it is written.
        save_checkpoint(path, *copies.pop())

    def save(state: object, record: object, *, is_last: bool = False) -> None:
        nonlocal saved_at, save_seconds
        if context.node.index != 0:
            return
        started = time.monotonic()
        writer.wait()
        has_room = _copy_bytes(state) < _SHARE_FOR_COPY * min(map(_unused_bytes, jax.local_devices()))
        if has_room and not is_last:
            writer.start(write, [(jax.tree.map(_copied, state), copy.deepcopy(record))])
        else:
            save_checkpoint(path, state, record)
        saved_at = time.monotonic()
        save_seconds = saved_at - started

    def save_if_due(state: object, record: object) -> None:
        stop_if_requested(lambda: save(state, record, is_last=True))
        if time.monotonic() - saved_at >= checkpoint_interval(seconds, save_seconds, context.notice_seconds):
            save(state, record)

    with stoppable(context) as stop_if_requested:
        try:
            yield save_if_due
        finally:
            writer.wait()
