"""Loading models, finding their linear layers, and placing them on the devices."""

import hashlib
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from lalamo import LanguageModel
from lalamo.initializer import EmptyInitializer
from lalamo.modules import Decoder, DecoderConfig
from lalamo.utils.sharding import ShardingConfig
from lalamo.utils.surgery import map_nodes_of_type, map_nodes_of_type_with_path, select_nodes_of_type
from lalamo.weight_matrix import FullPrecisionMatrix, FullPrecisionSpec, Layout, ShapeDtypeMatrix, WeightMatrix

from launcher.lane import Context, LaneError

from ..inputs.models import ModelSource, is_lalamo_folder, model_folder
from . import huggingface
from .forward import LayerPath, Network, activation_dtype
from .mesh import device_sharding, on_host, put
from .packing import layout_of

# A mixture's router and its shared experts' gate. They are tiny, and an error in one sends a token elsewhere.
_ROUTING = ((".mlp", ".router", ".weights"), (".mlp", ".gate", ".weights"))


def load_model(source: ModelSource) -> LanguageModel:
    """The model on the host, in the dtypes it was stored with."""
    folder = _folder(source)
    with on_host() as host:
        if is_lalamo_folder(folder):
            return LanguageModel.load(folder, host)
        return huggingface.convert(folder, None if isinstance(source, Path) else source.partition("@")[0], host)


def size_mib(source: ModelSource) -> float:
    return sum(path.stat().st_size for path in _folder(source).glob("*.safetensors")) / 2**20


def _folder(source: ModelSource) -> Path:
    return model_folder(source) if isinstance(source, Path) else huggingface.download(source)


def vocabulary_digest(model: LanguageModel) -> str:
    """Equal for two models whose token ids mean the same."""
    vocabulary = sorted(model.token_codec.tokenizer.get_vocab().items())
    return hashlib.sha256(json.dumps([model.decoder.vocab_size, vocabulary]).encode()).hexdigest()


def layer_name(path: LayerPath) -> str:
    """As in layers.3.mlp.down_projection."""
    return ".".join(part.strip(".[]") for part in path).removeprefix("transformer.").removesuffix(".weights")


def linear_layers(tree: Any) -> dict[LayerPath, WeightMatrix]:
    """The matrices of a decoder's layers, or of one layer, but for those that route tokens to experts."""
    return {
        path: matrix
        for path, matrix in select_nodes_of_type(WeightMatrix, tree)
        if (path[0] == ".transformer" or not isinstance(tree, Decoder)) and path[-3:] not in _ROUTING
    }


def embedding_layers(decoder: Decoder) -> dict[LayerPath, WeightMatrix]:
    """The table, and then the head unless it is the same matrix."""
    return {(".embedding", *path): matrix for path, matrix in select_nodes_of_type(WeightMatrix, decoder.embedding)}


def with_layers[Tree](tree: Tree, layers: Mapping[LayerPath, WeightMatrix]) -> Tree:
    return map_nodes_of_type_with_path(WeightMatrix, layers.get, tree)


def stored_weights(matrix: WeightMatrix) -> np.ndarray:
    """A host matrix in the order of its `shape`, where a table's rows are its tokens. lalamo decompresses it."""
    if isinstance(matrix, FullPrecisionMatrix):
        return np.asarray(matrix.weights)
    with on_host():
        weights = np.asarray(_decompress(matrix))
    return weights.mT if layout_of(matrix) == Layout.INPUT_OUTPUT else weights


@jax.jit
def _decompress(matrix: WeightMatrix) -> jax.Array:
    return matrix.astype(jnp.float32).decompress()


def abstract_decoder(config: DecoderConfig, sharding: ShardingConfig) -> Decoder:
    """What `place` returns, as shapes alone. Any lane's step can be lowered and compiled from it."""

    def as_dense(matrix: Any) -> Any:
        layout = matrix.spec.layout
        # lalamo would split even the one row of a shared expert's gate.
        is_sharded = matrix.is_sharded and matrix.shape[0] > 1
        axes = layout.weight_partition(matrix.ndim - 2, is_sharded=is_sharded)
        weights: Any = jax.ShapeDtypeStruct(matrix.shape, matrix.dtype, sharding=sharding.resolve_sharding(axes))
        return FullPrecisionMatrix(
            spec=FullPrecisionSpec(layout), sharding_config=sharding, is_sharded=is_sharded, weights=weights
        )

    return map_nodes_of_type(ShapeDtypeMatrix, as_dense, config.init(EmptyInitializer(activation_dtype(), sharding)))


def on_devices(model: LanguageModel, context: Context, without: Collection[LayerPath] = ()) -> Network:
    return Network.of(place(model.decoder, device_sharding(context.parallel), without), context.attention)


def place(decoder: Decoder, sharding: ShardingConfig, without: Collection[LayerPath] = ()) -> Decoder:
    """Copies a host decoder to the devices, with dense matrices in the activations' dtype.

    The matrices named in `without` are left with no weights, for the caller to replace.
    """

    def is_matrix(node: object) -> bool:
        return isinstance(node, WeightMatrix)

    slots, structure = jax.tree.flatten_with_path(abstract_decoder(decoder.config, sharding), is_leaf=is_matrix)
    placed: list[Any] = []
    for (keys, slot), source in zip(slots, jax.tree.leaves(decoder, is_leaf=is_matrix), strict=True):
        path = tuple(map(str, keys))
        if not is_matrix(slot):
            placed.append(_put(np.asarray(source), slot, path))
            continue
        try:
            slot.weights.sharding.shard_shape(slot.shape)
        except ValueError:
            raise LaneError(
                f"{layer_name(path)} has {slot.shape[0]} {'rows' if slot.ndim == 2 else 'experts'}, which do not split "
                f"over {sharding.mesh.size} devices. Use --parallel data, or a number of devices that divides it."
            ) from None
        weights: Any = None
        if path not in without:
            weights = _put(stored_weights(source), slot.weights, path)
        placed.append(jax.tree.unflatten(jax.tree.structure(slot), [weights]))
    return jax.tree.unflatten(structure, placed)


def _put(array: np.ndarray, slot: jax.ShapeDtypeStruct, path: LayerPath) -> jax.Array:
    assert array.shape == slot.shape, f"{layer_name(path)} has shape {array.shape}, and its config says {slot.shape}"
    return put(array, slot.sharding, slot.dtype)
