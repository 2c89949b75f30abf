"""Checkpoints of a long lane: one safetensors file, independent of the mesh that wrote it."""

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

from .files import save_arrays
from .mesh import put
from .nodes import on_any_node

FORMAT = 1


def save_checkpoint(path: Path, state: Any, record: Any) -> None:
    """`record` is JSON that says how far the lane has got."""
    arrays = {jax.tree_util.keystr(keys): np.asarray(leaf) for keys, leaf in jax.tree.leaves_with_path(state)}
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise LaneError("the numbers are no longer finite, so no checkpoint is written. Check the model's weights.")
    save_arrays(path, arrays, {"format": str(FORMAT), "record": json.dumps(record)})


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata()
            if int(metadata["format"]) > FORMAT:
                raise LaneError(f"{path} was written by a newer release. Upgrade launch.")
            yield file, json.loads(metadata["record"])
    except SafetensorError as error:
        raise LaneError(f"the checkpoint {path} is damaged ({error}). Delete it to go on without it.") from None


def checkpoint_record(path: Path) -> Any:
    with _opened(path) as (_, record):
        return record


def load_checkpoint[State](path: Path, like: State) -> tuple[State, Any]:
    """Frees the arrays of `like` as it replaces them, so that the devices never hold two states."""
    with _opened(path) as (file, record):

        def read(keys: Any, leaf: Any) -> Any:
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
def stopping(context: Context) -> Iterator[Callable[..., None]]:
    """Gives a function to call between pieces of work. Told to stop, that calls `last` and ends the task."""

    def stop_if_told(last: Callable[[], None] = lambda: None) -> None:
        if on_any_node(stop.is_set()):
            last()
            stop.set()
            raise _Stopped

    with context.deferred_stop() as stop, suppress(_Stopped):
        yield stop_if_told


@contextmanager
def checkpointing(path: Path, seconds: float, context: Context) -> Iterator[Callable[[Any, Any], None]]:
    """Gives a function to call with the state and record after each step. Told to stop, it saves and ends the task."""
    saved_at = time.monotonic()

    def save(state: Any, record: Any) -> None:
        nonlocal saved_at
        if context.node.index == 0:
            save_checkpoint(path, state, record)
            saved_at = time.monotonic()

    def after_step(state: Any, record: Any) -> None:
        stop_if_told(lambda: save(state, record))
        if time.monotonic() - saved_at >= seconds:
            save(state, record)

    with stopping(context) as stop_if_told:
        yield after_step
