"""Turning running sums into a sketch's factors, on the devices."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from launcher.lane import LaneError

from ..model.forward import Network
from ..model.layers import LayerPath, embedding_layers, layer_name
from ..runtime.compiled import compiled
from ..runtime.mesh import to_host
from .fisher import Factors, Sums
from .recipe import Recipe
from .store import Sketch
from .symmetric import Panels, diagonal, to_triangle


@compiled(static_argnames=("is_iterated", "precision"))
def mean_factors(
    sums: list[Factors[Panels]], samples: int, *, is_iterated: bool, precision: str
) -> tuple[list[Factors[Any]], Bool[Array, " matrices"]]:
    """The sums over `samples` as triangles, and whether each matrix's are finite."""

    def mean(panels: Factors[Panels]) -> Factors[Any]:
        inputs, outputs = to_triangle(panels.input), to_triangle(panels.output) if panels.output else None
        if is_iterated and outputs is not None:
            # Sketch A fixes only the product's scale. Give each factor the product's trace, as in Sketch B.
            experts = inputs.shape[:-1]
            input_trace, output_trace = (diagonal(side).reshape(*experts, -1).sum(-1) for side in (inputs, outputs))
            inputs *= output_trace[..., None]
            outputs *= input_trace.reshape(experts + (1,) * (outputs.ndim - len(experts)))
        return Factors._make(jax.tree.map(lambda side: (side / samples).astype(precision), (inputs, outputs)))

    # A sum of squares that is not finite shows on the diagonal.
    factors = list(map(mean, sums))
    are_finite = [jnp.array([jnp.isfinite(diagonal(side)).all() for side in jax.tree.leaves(each)]) for each in factors]
    return factors, jnp.array([each.all() for each in are_finite])


def _finished(sums: dict[LayerPath, Factors[Panels]], samples: int, recipe: Recipe) -> Sketch:
    is_iterated = len(recipe.passes) > 1
    factors, are_finite = mean_factors([*sums.values()], samples, is_iterated=is_iterated, precision=recipe.precision)
    for path, is_finite in zip(sums, to_host(are_finite), strict=True):
        if not is_finite:
            raise LaneError(f"the gradients of {layer_name(path)} are not finite. Check the model's weights.")
    return dict(zip(sums, factors, strict=True))


def finished_block(network: Network, index: int, sums: Sums, samples: int, recipe: Recipe) -> Sketch:
    return _finished({(*network.block_path(index), *path): each for path, each in sums.items()}, samples, recipe)


def finished_head(network: Network, sums: Panels, samples: int, recipe: Recipe) -> Sketch:
    return _finished({[*embedding_layers(network.embeddings)][-1]: Factors(sums)}, samples, recipe)
