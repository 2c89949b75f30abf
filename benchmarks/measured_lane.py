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
from importlib import import_module

import jax
import numpy as np
from shapes import deepened

from launcher.base.typed import structure
from launcher.lane import Context
from launcher.plugins import load_lane
from launcher_jobs.model import loading
from launcher_jobs.sketch.store import placeholder_sketch


class Finished(Exception):
    pass


def progress(label: str, done: int, total: int) -> None:
    if label in ("calibrating", "rounding", "training") and done == total:
        raise Finished
    # Every layer is alike.
    if label == "refitting" and done > total / 8:
        raise Finished


def main(name: str, settings: dict[str, Any], layers: int, widest: float, context: dict[str, Any]) -> None:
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
        return jax.tree.map(identity, placeholder_sketch(loaded[0].decoder, widest)) if output else {}

    lane = load_lane(name)
    run = import_module(lane.settings.__module__.removesuffix("settings") + "run")
    replacements = {"load_model": load_model, "load_sketch_of": load_sketch_of, "vocabulary_digest": lambda _: ""}
    with (
        tempfile.TemporaryDirectory() as output,
        mock.patch.multiple(run, **{name: new for name, new in replacements.items() if hasattr(run, name)}),
        suppress(Finished),
    ):
        lane.run(structure(lane.settings, settings), Context(output=Path(output), progress=progress, **context))
    print(json.dumps(jax.devices()[0].memory_stats() or {}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
