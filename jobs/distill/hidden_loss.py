"""A second loss for training, which pulls each layer's output towards the teacher's.

The KL has little to say about one token, so on little data its gradient is mostly noise. Hidden states say much more.
A layer's error is its squared distance from the teacher's state, over that state's squared length. Each layer's sum is
scaled to the batch's KL, so that one weight suits any model and any number of bits.
"""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ..model.forward import Activations, BlockInput, Network, has_next_token
from ..runtime.compiled import compiled
from ..runtime.mesh import to_host


class LayerError(NamedTuple):
    """A microbatch's summed error at one layer's output, and its gradient."""

    total: Float[Array, ""]
    gradient: Float[Array, "batch tokens channels"]


class HiddenLoss(NamedTuple):
    teacher: Network
    # Of the mean over the layers, against the KL's weight of one.
    weight: float

    def errors(self, inputs: Sequence[BlockInput], tokens: Array, lengths: Array) -> list[LayerError]:
        """For each layer. `inputs` are those of the student's blocks, and so all but the first are a layer's output."""
        pairs = islice(zip(inputs, self.teacher.block_inputs(tokens), strict=False), 1, None)
        return [_layer_error(ours.hidden, theirs.hidden, lengths) for (ours, _), (theirs, _) in pairs]

    def scales(self, errors: Sequence[Sequence[LayerError]], kl: float) -> list[float]:
        """What to multiply each layer's gradient by, given the errors of all the batch's microbatches."""
        totals = np.sum(to_host([[error.total for error in each] for each in errors]), axis=0).tolist()
        return [self.weight * kl / (len(totals) * total) if total > 0 else 0.0 for total in totals]


@compiled()
def _layer_error(ours: Array, theirs: Array, lengths: Int[Array, " batch"]) -> LayerError:
    wanted = theirs.astype(jnp.float32)
    squared_lengths, differences = jnp.square(wanted).sum(-1), ours - wanted
    weights = jnp.where(has_next_token(ours, lengths) & (squared_lengths > 0), 1 / squared_lengths, 0)[..., None]
    return LayerError((weights * jnp.square(differences)).sum(), (2 * weights * differences).astype(ours.dtype))


@compiled(donate_argnames="gradient")
def with_error(gradient: Activations, error: LayerError, scale: float) -> Activations:
    """Adds a layer's error to the gradient at its output."""
    return gradient._replace(hidden=gradient.hidden + (scale * error.gradient).astype(gradient.hidden.dtype))
