"""Cuts a whole float32 sketch down to what calibrating with `output_block` or `precision` would have stored.

The forms then share their samples and random labels, and none needs a calibration of its own.
"""

import shutil
from pathlib import Path

import lalamo  # noqa: F401 (it has to come before jax)
import numpy as np

from launcher_jobs.sketch.blocks import OutputLimits, split_outputs
from launcher_jobs.sketch.fisher import Factors
from launcher_jobs.sketch.store import SKETCH_FOLDER, SketchWriter, load_sketch
from launcher_jobs.sketch.symmetric import side_length


def diagonal_blocks(triangle: np.ndarray, widest: float) -> np.ndarray:
    shape = OutputLimits(block=widest).factor_shape(size := side_length(triangle))
    if shape is None or len(shape) == 1:
        return triangle
    outputs = split_outputs(np.arange(size), shape[0])
    rows, columns = (outputs[:, places] for places in np.tril_indices(shape[1]))
    return triangle[rows * (rows + 1) // 2 + columns]


def write_compact(calibration: Path, folder: Path, output_block: float, precision: str) -> None:
    """`calibration` is the output of a yaqa.calibrate step, and `folder` becomes one."""

    def compact(factors: Factors) -> Factors:
        inputs, outputs = factors
        sides = inputs, None if outputs is None else diagonal_blocks(np.asarray(outputs), output_block)
        return Factors(*(None if side is None else np.asarray(side).astype(precision) for side in sides))

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name in ("provenance.json", "seen.npy"):
        shutil.copyfile(calibration / name, folder / name)
    sketch = {path: compact(factors) for path, factors in load_sketch(calibration / SKETCH_FOLDER).items()}
    writer = SketchWriter(folder / SKETCH_FOLDER, sketch)
    writer.write(sketch)
    writer.finish()
