"""Quantizing one layer: rotate, damp and factor, round."""

from typing import Any, NamedTuple

import jax
import numpy as np

from launcher.lane import LaneError

from .grid import Grid, round_to_nearest
from .packing import Quantized, rotation_signs
from .rotation import BLOCK_SIZE, rotate_matrix
from .rounding import Feedback, feedback_matrix, round_with_feedback
from .sketch import Factors

_DAMPING_TRIES = 6
_SMALLEST_RETRY_DAMPING = 1e-3

_rotate = jax.jit(rotate_matrix)


class LayerResult(NamedTuple):
    quantized: Quantized
    # The most that either factor needed. None for round-to-nearest.
    damping: float | None


def check_shape(name: str, shape: tuple[int, ...], grid: Grid, *, hadamard: bool) -> None:
    outputs, inputs = shape
    if inputs % grid.group_size:
        raise LaneError(
            f"{name} has {inputs} inputs, which do not split into groups of {grid.group_size}. "
            "Use a group size that divides it.",
            key="group_size",
        )
    if hadamard and outputs % BLOCK_SIZE:
        raise LaneError(
            f"{name} has {outputs} outputs, and the rotation needs a multiple of {BLOCK_SIZE}. Set it to false.",
            key="hadamard",
        )


def quantize_layer(
    name: str,
    weights: np.ndarray,
    factors: Factors | None,
    grid: Grid,
    *,
    hadamard: bool,
    damping: float,
    candidates: int = 0,
) -> LayerResult:
    """With no `candidates` for the scale, a group is rounded whole, as lalamo does."""
    matrix: Any = weights.astype(np.float32)
    if not np.isfinite(matrix).all():
        raise LaneError(f"{name} has weights that are not finite. Check the model.")
    signs = rotation_signs(*matrix.shape) if hadamard else None
    if signs is not None:
        matrix = _rotate(matrix, signs.output, signs.input)
    if factors is None:
        return LayerResult(Quantized(round_to_nearest(matrix, grid=grid), signs, grid), None)
    output_signs, input_signs = signs or (None, None)
    input_feedback, input_damping = _factor(name, factors.input, input_signs, grid.group_size, damping)
    output_feedback, output_damping = _factor(name, factors.output, output_signs, 1, damping)
    within = input_feedback.within if candidates else None
    rounded = round_with_feedback(
        matrix, input_feedback.between, output_feedback.between, within, grid=grid, candidates=candidates
    )
    if not np.isfinite(rounded.scales).all():
        raise LaneError(f"the error feedback in {name} diverged. Raise it.", key="damping")
    return LayerResult(Quantized(rounded, signs, grid), max(input_damping, output_damping))


def _factor(name: str, factor: Any, signs: Any, block_size: int, damping: float) -> tuple[Feedback, float]:
    if signs is not None:
        factor = _rotate(factor, signs, signs)
    for _ in range(_DAMPING_TRIES):
        feedback = feedback_matrix(factor, damping, block_size=block_size)
        if feedback.exists:
            return feedback, damping
        damping = max(4 * damping, _SMALLEST_RETRY_DAMPING)
    raise LaneError(
        f"the sketch of {name} has no Cholesky factor, even with damping {damping / 4:g}. "
        "It is not finite or not positive semidefinite: calibrate again.",
        key="sketch",
    )
