"""Finding, naming, reading and replacing the weight matrices of a model."""

from collections.abc import Mapping
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from lalamo.modules import Decoder
from lalamo.utils.surgery import map_nodes_of_type_with_path, select_nodes_of_type
from lalamo.weight_matrix import FullPrecisionMatrix, Layout, WeightMatrix, WeightMatrixSpec

from ..runtime.mesh import on_host
from .lazy import in_memory

# A node's path from the decoder, or from a block's module, in lalamo's spelling: (".transformer", ".layers", "[0]").
type LayerPath = tuple[str, ...]
# A lalamo matrix, quantized or not.
type AnyMatrix = WeightMatrix[WeightMatrixSpec]
type Matrices = Mapping[LayerPath, AnyMatrix]

# Never quantized: the router of a mixture of experts, and the gate of its shared experts. They are tiny, and an error
# in one sends a token to the wrong expert.
_ROUTING = ((".mlp", ".router", ".weights"), (".mlp", ".gate", ".weights"))


def is_matrix(node: object) -> bool:
    return isinstance(node, WeightMatrix)


def layer_name(path: LayerPath) -> str:
    """The name that users see and match patterns against, such as `layers.3.mlp.down_projection`."""
    return ".".join(part.strip(".[]") for part in path).removeprefix("transformer.").removesuffix(".weights")


def linear_layers(tree: eqx.Module) -> dict[LayerPath, AnyMatrix]:
    """The matrices in a decoder's layers, or in one layer, except those that route tokens to experts."""
    return {
        path: matrix
        for path, matrix in select_nodes_of_type(WeightMatrix, tree)
        if (path[0] == ".transformer" or not isinstance(tree, Decoder)) and path[-3:] not in _ROUTING
    }


def embedding_layers(decoder: Decoder) -> dict[LayerPath, AnyMatrix]:
    """The embedding table, followed by the output head unless the two are tied."""
    return {(".embedding", *path): matrix for path, matrix in select_nodes_of_type(WeightMatrix, decoder.embedding)}


def with_layers[Tree](tree: Tree, layers: Matrices) -> Tree:
    return map_nodes_of_type_with_path(WeightMatrix, layers.get, tree)


def stored_weights(matrix: AnyMatrix) -> np.ndarray:
    """A matrix's dense weights on the host, with the axes of its `shape`: an embedding table has a row per token.

    They are read from disk at each call and may be read-only. They take memory for as long as the result is kept.
    """
    if isinstance(matrix, FullPrecisionMatrix):
        return np.asarray(matrix.weights)
    with on_host():
        weights = np.asarray(_decompress(in_memory(matrix)))
    return weights.mT if layout_of(matrix) == Layout.INPUT_OUTPUT else weights


@jax.jit
def _decompress(matrix: AnyMatrix) -> jax.Array:
    return matrix.astype(jnp.float32).decompress()


def layout_of(matrix: AnyMatrix) -> Layout:
    """Which axis holds the outputs. A rotated matrix records that on the quantized matrix inside it."""
    return Layout(getattr(matrix, "quantized", cast(Any, matrix)).spec.layout)
