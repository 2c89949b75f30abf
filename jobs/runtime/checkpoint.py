"""Checkpoints, and stopping cleanly when asked to. A checkpoint is one safetensors file, and loads on any mesh.

Each array is stored under its path in the state tree, such as `[0].masters[...].weights`. So the field names of every
NamedTuple in a saved state are part of the file format, and must not change.
"""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors import SafetensorError, safe_open

from launcher.lane import Context, LaneError

from ..outputs.files import save_arrays
from .mesh import put
from .nodes import on_any_node

FORMAT = 1

# Where the last checkpoint may not get written, up to this share of the time goes to earlier ones.
_SHARE_FOR_SAVING = 0.05


def save_checkpoint(path: Path, state: object, record: object) -> None:
    """Saves a tree of arrays with a `record`: any JSON value that says how far the lane has got."""
    arrays = {jax.tree_util.keystr(keys): np.asarray(leaf) for keys, leaf in jax.tree.leaves_with_path(state)}
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise LaneError("the numbers are no longer finite, so no checkpoint is written. Check the model's weights.")
    save_arrays(path, arrays, {"format": str(FORMAT), "record": json.dumps(record)})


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
    with _opened(path) as (file, record):

        def read(keys: tuple[object, ...], leaf: object) -> object:
            stored = file.get_tensor(jax.tree_util.keystr(keys))
            if not isinstance(leaf, jax.Array):
                return stored
            sharding = leaf.sharding
            leaf.delete()
            return put(stored, sharding)

        return jax.tree.map_with_path(read, like), record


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


@contextmanager
def checkpointing(path: Path, seconds: float, context: Context) -> Iterator[Callable[[object, object], None]]:
    """Gives a function to call with the state and the record after each batch.

    That function saves a checkpoint if the last one is `seconds` old, or sooner by `checkpoint_interval`. If the task
    was asked to stop, it saves one and ends the task.
    """
    saved_at, save_seconds = time.monotonic(), 0.0

    def save(state: object, record: object) -> None:
        nonlocal saved_at, save_seconds
        if context.node.index == 0:
            started = time.monotonic()
            save_checkpoint(path, state, record)
            saved_at = time.monotonic()
            save_seconds = saved_at - started

    def save_if_due(state: object, record: object) -> None:
        stop_if_requested(lambda: save(state, record))
        if time.monotonic() - saved_at >= checkpoint_interval(seconds, save_seconds, context.notice_seconds):
            save(state, record)

    with stoppable(context) as stop_if_requested:
        yield save_if_due
