"""A training checkpoint: one safetensors file, independent of the mesh that wrote it."""

import json
from pathlib import Path
from typing import Any

import jax
from safetensors import SafetensorError, safe_open

from launcher.lane import LaneError

from .files import save_arrays
from .mesh import put

FORMAT = 1


def save_checkpoint(path: Path, state: Any, losses: list[float]) -> None:
    """`losses` has an entry for each step taken."""
    arrays = {jax.tree_util.keystr(keys): leaf for keys, leaf in jax.tree.leaves_with_path(state)}
    save_arrays(path, arrays, {"format": str(FORMAT), "losses": json.dumps(losses)})


def load_checkpoint[State](path: Path, like: State) -> tuple[State, list[float]]:
    """Frees the arrays of `like` as it replaces them, so that the devices never hold two states."""
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata()
            if int(metadata["format"]) > FORMAT:
                raise LaneError(f"{path} was written by a newer release. Upgrade launch.")

            def read(keys: Any, leaf: jax.Array) -> jax.Array:
                sharding = leaf.sharding
                leaf.delete()
                return put(file.get_tensor(jax.tree_util.keystr(keys)), sharding)

            return jax.tree.map_with_path(read, like), json.loads(metadata["losses"])
    except SafetensorError as error:
        raise LaneError(f"the checkpoint {path} is damaged ({error}). Delete it to train from the start.") from None
