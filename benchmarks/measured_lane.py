"""One real lane run for check.py, on a model whose one layer on disk is repeated. It prints the device's peak.

The run is ended after its last step on the device, before it would write tens of gigabytes.
"""

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

import lalamo  # noqa: F401 (it has to come before jax)

# isort: split

import jax
import numpy as np
from shapes import deepened

from launcher.base.typed import structure
from launcher.lane import Context
from launcher.plugins import load_lane
from launcher_jobs.model import loading
from launcher_jobs.sketch import store
from launcher_jobs.sketch.blocks import OutputLimits


class Finished(Exception):
    pass


def progress(label: str, done: int, total: int) -> None:
    if label in ("calibrating", "rounding", "quantizing", "training") and done == total:
        raise Finished
    # Every layer is alike.
    if label == "refitting" and done > total / 8:
        raise Finished


def main(name: str, settings: dict[str, Any], layers: int, context: dict[str, Any]) -> None:
    load, triangles, loaded = loading.load_model, {}, []

    def load_model(source: Any) -> Any:
        loaded.append(deepened(load(source), layers))
        return loaded[-1]

    def identity(like: np.ndarray) -> np.ndarray:
        if like.shape not in triangles:
            rows = np.arange(int((2 * like.size) ** 0.5))
            triangles[like.shape] = np.zeros(like.shape, np.float32)
            triangles[like.shape][rows * (rows + 3) // 2] = 1
        return triangles[like.shape]

    def load_sketch_of(matrices: Any, output: Path | None) -> Any:
        return jax.tree.map(identity, store.placeholder_sketch(loaded[0].decoder, OutputLimits())) if output else {}

    lane = load_lane(name)
    # The lane imports its run.py on the first call, and so takes these replacements.
    with (
        tempfile.TemporaryDirectory() as output,
        mock.patch.object(loading, "load_model", load_model),
        mock.patch.object(store, "load_sketch_of", load_sketch_of),
        mock.patch.object(loading, "vocabulary_digest", return_value=""),
        suppress(Finished),
    ):
        lane.run(structure(lane.settings, settings), Context(output=Path(output), progress=progress, **context))
    print(json.dumps(jax.devices()[0].memory_stats() or {}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
