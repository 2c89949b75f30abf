"""What the child process behind `inputs.shapes` runs."""

from pathlib import Path

import lalamo  # noqa: F401 (it has to come before jax)

# isort: split
import jax

from ..inputs.shapes import Shapes
from .layers import embedding_layers, layer_name, linear_layers
from .loading import placeholder_model


def describe(source: str) -> dict[str, object]:
    """`source` is a hub id, or a folder's absolute path."""
    model = placeholder_model(Path(source) if source.startswith("/") else source)
    matrices = linear_layers(model.decoder) | embedding_layers(model.decoder)
    shapes = {layer_name(path): list(matrix.shape) for path, matrix in matrices.items()}
    in_matrices = sum(leaf.size for leaf in jax.tree.leaves(list(matrices.values())))
    return vars(Shapes(shapes, len(jax.tree.leaves(model.decoder)), model.parameters - in_matrices))
