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

from launcher.lane import LaneError

from ..inputs.models import ModelSource, is_lalamo_folder, model_folder
from . import huggingface
from .forward import activation_dtype
from .mesh import on_host, put

# The path of a matrix from the decoder, in lalamo's spelling: (".transformer", ".layers", "[0]", ...).
type LayerPath = tuple[str, ...]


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
    return "".join(path).removeprefix(".transformer.").removesuffix(".weights")


def linear_layers(decoder: Decoder) -> dict[LayerPath, WeightMatrix]:
    """The matrices that get quantized: all those in the transformer, and so not the embedding or the head."""
    layers = {path: matrix for path, matrix in select_nodes_of_type(WeightMatrix, decoder) if path[0] == ".transformer"}
    for path, matrix in layers.items():
        if matrix.ndim != 2:
            raise LaneError(
                f"{layer_name(path)} is a mixture of experts, which this lane cannot take. Use a dense model."
            )
    return layers


def with_layers(decoder: Decoder, layers: Mapping[LayerPath, WeightMatrix]) -> Decoder:
    return map_nodes_of_type_with_path(WeightMatrix, layers.get, decoder)


def dense_weights(matrix: WeightMatrix) -> np.ndarray:
    """A host matrix as (outputs, inputs). A quantized one is decompressed by lalamo, in float32."""
    with on_host():
        return np.asarray(matrix.decompress() if isinstance(matrix, FullPrecisionMatrix) else _decompress(matrix))


@jax.jit
def _decompress(matrix: WeightMatrix) -> jax.Array:
    return matrix.astype(jnp.float32).decompress()


def abstract_decoder(config: DecoderConfig, sharding: ShardingConfig) -> Decoder:
    """What `place` returns, as shapes alone. Any lane's step can be lowered and compiled from it."""

    def as_dense(matrix: Any) -> Any:
        layout = matrix.spec.layout
        axes = layout.weight_partition(matrix.ndim - 2, is_sharded=matrix.is_sharded)
        weights: Any = jax.ShapeDtypeStruct(matrix.shape, matrix.dtype, sharding=sharding.resolve_sharding(axes))
        return FullPrecisionMatrix(
            spec=FullPrecisionSpec(layout), sharding_config=sharding, is_sharded=matrix.is_sharded, weights=weights
        )

    return map_nodes_of_type(ShapeDtypeMatrix, as_dense, config.init(EmptyInitializer(activation_dtype(), sharding)))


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
                f"{layer_name(path)} has {slot.shape[0]} rows, which do not split over {sharding.mesh.size} devices. "
                "Use --parallel data, or a number of devices that divides it."
            ) from None
        weights: Any = None
        if path not in without:
            weights = dense_weights(source)
            weights = _put(weights.T if slot.spec.layout == Layout.INPUT_OUTPUT else weights, slot.weights, path)
        placed.append(jax.tree.unflatten(jax.tree.structure(slot), [weights]))
    return jax.tree.unflatten(structure, placed)


def _put(array: np.ndarray, slot: jax.ShapeDtypeStruct, path: LayerPath) -> jax.Array:
    assert array.shape == slot.shape, f"{layer_name(path)} has shape {array.shape}, and its config says {slot.shape}"
    return put(array.astype(slot.dtype, copy=False), slot.sharding)
