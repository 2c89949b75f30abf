"""Describes a model without its weights. The child process behind `inputs.shapes` runs this."""

from pathlib import Path
from typing import Any, cast

import lalamo  # noqa: F401 (it has to come before jax)

# isort: split
import jax
import jax.numpy as jnp
from lalamo.modules import Decoder

from ..inputs.shapes import LayerConfig, Shapes
from .layers import embedding_layers, layer_name, linear_layers
from .loading import placeholder_model


def describe(source: str) -> dict[str, object]:
    """`source` is a hub id, or a folder's absolute path."""
    model = placeholder_model(Path(source) if source.startswith("/") else source)
    matrices = linear_layers(model.decoder) | embedding_layers(model.decoder)
    shapes = {layer_name(path): list(matrix.shape) for path, matrix in matrices.items()}
    in_matrices = sum(leaf.size for leaf in jax.tree.leaves(list(matrices.values())))
    arrays, others = len(jax.tree.leaves(model.decoder)), list(other_dtypes(model.decoder))
    config = cast(dict[str, Any], model.decoder.config.to_json())
    return vars(Shapes(shapes, arrays, model.parameters - in_matrices, others, config))


def other_dtypes(decoder: Decoder) -> dict[str, str]:
    """By name, the dtype of each float array outside the matrices that can be quantized."""
    matrices = {id(matrix) for matrix in (linear_layers(decoder) | embedding_layers(decoder)).values()}
    return {
        layer_name(tuple(map(str, path))): leaf.dtype.name
        for path, leaf in jax.tree.leaves_with_path(decoder, is_leaf=lambda node: id(node) in matrices)
        if id(leaf) not in matrices and jnp.issubdtype(leaf.dtype, jnp.floating)
    }


def layer_configs(decoder: Decoder) -> list[LayerConfig]:
    return [cast(LayerConfig, layer.to_json()) for layer in decoder.config.transformer_config.layer_configs]
