"""Opening a model from a folder or the hub, or making its shapes alone for a rehearsal, and saving one."""

import hashlib
import json
import math
from dataclasses import asdict, replace
from functools import lru_cache
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, cast

import jax
from lalamo import LanguageModel
from lalamo.initializer import EmptyInitializer
from lalamo.model import BaseModelConfig
from lalamo.models import LanguageModelConfig
from lalamo.modules import Decoder, DecoderConfig
from lalamo.utils.sharding import ShardingConfig
from lalamo.utils.surgery import map_nodes_of_type
from lalamo.weight_matrix import FullPrecisionMatrix, FullPrecisionSpec, ShapeDtypeMatrix
from tokenizers import Tokenizer

from launcher.lane import Rehearsal, Unknowable, phase

from ..downloads import download_config, download_model
from ..inputs.checkpoints import SINGLE_FILE, weight_files
from ..inputs.models import ModelSource, hub_repo, is_lalamo_folder, model_folder, original_model, read_config
from ..inputs.shapes import value_bytes
from ..outputs.base_model import base_model, copy_license_files
from ..outputs.grids import Grids, read_grids, write_grids
from ..outputs.model_card import write_model_card
from ..outputs.provenance import read_provenance, read_seen, write_provenance, write_seen
from ..runtime.compiled import placeholder_array, size_bytes
from ..runtime.mesh import on_host
from . import huggingface
from .experts import active_parameters
from .forward import activation_dtype
from .layers import is_matrix
from .storage import WAITING_BYTES, PendingMatrices, open_weights, save_model
from .threads import IN_FLIGHT_BYTES


@phase("load")
def load_model(source: ModelSource) -> LanguageModel:
    """The model in the dtypes it was stored with. The arrays of its matrices stay on disk, as `LazyArray`s.

    Use `stored_weights`, `on_devices` and `publish_model` on it. lalamo's own methods, `save` among them, need
    `in_memory(model)`.
    """
    folder = source_folder(source)
    with on_host() as host:
        if not is_lalamo_folder(folder):
            return huggingface.convert(folder, hub_repo(source), host)
        config = cast(LanguageModelConfig, BaseModelConfig.from_json(read_config(folder)))
        empty = config.init(_parse_tokenizer((folder / "tokenizer.json").read_bytes()), EmptyInitializer(None, host))
        return replace(empty, decoder=open_weights(empty.decoder, folder))


@lru_cache(maxsize=1)
def _parse_tokenizer(content: bytes) -> Tokenizer:
    """A model and its original have the same tokenizer.json, and parsing one takes up to a second."""
    return Tokenizer.from_buffer(content)


def size_mib(source: ModelSource) -> float:
    """The size of the model's weight files."""
    folder = source_folder(source)
    return sum((folder / name).stat().st_size for name in weight_files(folder)) / 2**20


def model_grids(source: ModelSource) -> Grids:
    return read_grids(source_folder(source))


def source_folder(source: ModelSource) -> Path:
    """The folder with the model's files. A hub model is downloaded."""
    return model_folder(source) if isinstance(source, Path) else download_model(source)


def vocabulary_digest(model: LanguageModel) -> str:
    """A hash that is equal for two models exactly when their token ids mean the same."""
    return _vocabulary_digest(model.token_codec.tokenizer, model.decoder.vocab_size)


@lru_cache(maxsize=2)
def _vocabulary_digest(tokenizer: Tokenizer, table_rows: int) -> str:
    return hashlib.sha256(json.dumps([table_rows, sorted(tokenizer.get_vocab().items())]).encode()).hexdigest()


def publish_model(
    model: LanguageModel,
    output: Path,
    lane: str,
    settings: object,
    source: ModelSource,
    *other_sources: Path | None,
    pending: PendingMatrices = MappingProxyType({}),
    grids: Grids = MappingProxyType({}),
) -> Path:
    """Saves `model/` with its card. It inherits the licence of `source`, and every source's provenance and seen text.

    Each of `pending` is called once, in order, and makes a matrix that is saved in place of the model's own.
    """
    folder = output / "model"
    save_model(model, folder, pending)
    write_grids(folder, grids)
    folders = [model_folder(each) for each in (source, *other_sources) if isinstance(each, Path)]
    base = base_model(source_folder(source), hub_repo(source))
    write_provenance(folder, lane, settings, sources=folders, base_model=asdict(base))
    write_model_card(folder, read_provenance(folder) or {}, base)
    copy_license_files(source_folder(source), folder)
    write_seen(folder, map(read_seen, folders))
    return folder


class PlaceholderModel(NamedTuple):
    """Stands in for a `LanguageModel`. Its decoder's arrays are placeholders."""

    decoder: Decoder
    # The size of an unquantized weight in the model's files. The placeholders have the activations' dtype.
    value_bytes: int = 2

    @property
    def _nodes(self) -> list[Any]:
        return jax.tree.leaves(self.decoder, is_leaf=is_matrix)

    @property
    def parameters(self) -> int:
        return sum(math.prod(node.shape) for node in self._nodes)

    @property
    def active_parameters(self) -> int:
        """Those that one token uses, which leaves out the experts that it is not sent to."""
        return active_parameters(self.decoder)

    @property
    def stored_bytes(self) -> int:
        """The size of its weight files."""
        return sum(
            size_bytes(node)
            if is_matrix(node) and not isinstance(node, FullPrecisionMatrix)
            else self.value_bytes * math.prod(node.shape)
            for node in self._nodes
        )

    @property
    def _in_flight_bytes(self) -> int:
        """The arrays that are worked on at one time, as they are stored without quantization."""
        largest = self.value_bytes * max(math.prod(node.shape) for node in self._nodes)
        return min(self.value_bytes * self.parameters, max(largest, IN_FLIGHT_BYTES))

    @property
    def converting_bytes(self) -> int:
        """The host memory that loading the model and saving it take.

        The arrays in flight are there as they are read, and as they are rearranged. Experts are rearranged twice: they
        are stacked, and then their up and gate projections are joined.
        """
        has_experts = any(is_matrix(node) and len(node.shape) > 2 for node in self._nodes)
        return (3 if has_experts else 2) * self._in_flight_bytes

    @property
    def streaming_bytes(self) -> int:
        """The host memory that loading the model, placing it on the devices or saving it takes.

        On their way to the devices, the arrays in flight are there as they are read and in the activations' dtype.
        """
        staged = self._in_flight_bytes // self.value_bytes * activation_dtype().itemsize
        return max(self.converting_bytes, self._in_flight_bytes + staged)

    @property
    def pending_bytes(self) -> int:
        """The most host memory that `publish_model` holds on top of that, for its `pending` matrices."""
        return min(self.stored_bytes, WAITING_BYTES)


type AnyModel = LanguageModel | PlaceholderModel


def placeholder_model(source: ModelSource) -> PlaceholderModel:
    """The model as shapes alone, from its config.json. No weights are read or downloaded."""
    folder = model_folder(source) if isinstance(source, Path) else download_config(source)
    if is_lalamo_folder(folder):
        config = BaseModelConfig.from_json(read_config(folder)).decoder_config  # type: ignore[attr-defined]
    else:
        config = huggingface.decoder_config(folder)
    with on_host() as host:
        shapes = abstract_decoder(config, host)
    return PlaceholderModel(jax.tree.map(lambda leaf: placeholder_array(leaf.shape, leaf.dtype), shapes))


def rehearsed_as_stored(source: ModelSource, rehearsal: Rehearsal) -> PlaceholderModel:
    """`rehearsed_model`, but with the quantized matrices of a lalamo folder that exists, which stay unread."""
    model = rehearsed_model(source, rehearsal)
    if not (isinstance(source, Path) and (model_folder(source) / SINGLE_FILE).exists()):
        return model
    if not is_lalamo_folder(folder := model_folder(source)):
        return model
    with on_host() as host:
        return model._replace(decoder=open_weights(model.decoder.config.init(EmptyInitializer(None, host)), folder))


def rehearsed_model(source: ModelSource, rehearsal: Rehearsal) -> PlaceholderModel:
    """A placeholder for `source`, or for the model that earlier steps will make it from."""
    if (original := original_model(source, rehearsal.origin)) is None:
        raise Unknowable("its model has yet to be made, by a step that does not name one")
    return placeholder_model(original)._replace(value_bytes=value_bytes(original, rehearsal.origin))


def abstract_decoder(config: DecoderConfig, sharding: ShardingConfig) -> Decoder:
    """The shapes and shardings of a decoder on the devices. Any compiled function can be lowered from them."""

    def as_dense(matrix: ShapeDtypeMatrix) -> Any:
        layout = matrix.spec.layout
        # lalamo would try to shard even a matrix with one row, as the gate of a shared expert is.
        is_sharded = matrix.is_sharded and matrix.shape[0] > 1
        axes = layout.weight_partition(matrix.ndim - 2, is_sharded=is_sharded)
        weights: Any = jax.ShapeDtypeStruct(matrix.shape, matrix.dtype, sharding=sharding.resolve_sharding(axes))
        return FullPrecisionMatrix(
            spec=FullPrecisionSpec(layout), sharding_config=sharding, is_sharded=is_sharded, weights=weights
        )

    return map_nodes_of_type(ShapeDtypeMatrix, as_dense, config.init(EmptyInitializer(activation_dtype(), sharding)))
