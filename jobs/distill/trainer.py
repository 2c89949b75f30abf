"""A quantized model in training: setting it up on the devices, updating it, and reading it back."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from lalamo import LanguageModel
from lalamo.modules.normalization import Normalization
from lalamo.utils.sharding import ShardingConfig
from lalamo.utils.surgery import map_nodes_of_type_with_path, select_nodes_of_type
from lalamo.weight_matrix import Layout

from launcher.lane import Context, LaneError

from ..data.dataset import Dataset, RowNumbers
from ..model.forward import Network
from ..model.layers import AnyMatrix, LayerPath, linear_layers, with_layers
from ..model.loading import AnyModel
from ..model.placement import on_devices
from ..quant.packing import Quantized, from_lalamo, is_integer_matrix, to_lalamo
from ..runtime.mesh import batch_rows, on_host, put, put_batch, put_replicated, to_host
from . import updates
from .master_weights import FrozenMatrix, FrozenNorm, MasterMatrix, Rates, initial_master
from .updates import Batch, BlockState, FrozenParts, add_gradients, with_arrays

# Quantized matrices for training to start from.
type Starts = Mapping[LayerPath, Quantized]
# For each block, its rounded matrices and its norm scales as they would be saved, on the host.
type Snapshot = list[dict[LayerPath, Any]]


def batch_samples(update: int, batch_size: int, samples: int, seed: int) -> np.ndarray:
    """The rows for an update. Each epoch is a new shuffle. It keeps no state, so a resumed run gets the same rows."""
    epochs, places = np.divmod(np.arange(update * batch_size, (update + 1) * batch_size), samples)
    orders = {epoch: np.random.default_rng([seed, epoch]).permutation(samples) for epoch in np.unique(epochs)}
    return np.concatenate([order[places[epochs == epoch]] for epoch, order in orders.items()])


def _place_master(
    matrix: AnyMatrix, quantized: Quantized, sharding: ShardingConfig, rates: Rates, seed: list[int]
) -> tuple[MasterMatrix, FrozenMatrix]:
    """Puts a quantized matrix on the devices, sharded like `matrix`, and makes its master weights."""
    leading = Layout.OUTPUT_INPUT.weight_partition(matrix.ndim - 2, is_sharded=matrix.is_sharded)[0]

    def placed(array: np.ndarray) -> jax.Array:
        return put(array, sharding.resolve_sharding((leading if array.ndim > 1 else None, *[None] * (array.ndim - 1))))

    arrays = jax.tree.map(placed, (quantized.rounded, quantized.signs, np.array(seed, np.uint32)))
    return initial_master(*arrays, format=quantized.format, rates=rates)


class Trainer:
    """Trains a model's integer matrices and norms. `state` is all that a checkpoint needs to restore it."""

    def __init__(
        self, model: AnyModel, context: Context, rates: Rates, microbatch: int, seed: int, starts: Starts | None = None
    ) -> None:
        """`microbatch` is how many rows go through the model at once.

        A matrix in `starts` is used in place of the model's own, which then need not be quantized yet.
        """
        self._model, self._microbatch, starts = model, microbatch, starts or {}
        matrices = {*starts, *(path for path, each in linear_layers(model.decoder).items() if is_integer_matrix(each))}
        if not matrices:
            raise LaneError("this model has no integer layers. Give the output of a quantize step.", key="model")
        self._network = on_devices(model, context, without=matrices)
        sharding = self._network.sharding
        self.state: list[BlockState] = []
        self._frozen: list[FrozenParts] = []
        for index, block in enumerate(Network.of(model.decoder).blocks):
            parts: dict[LayerPath, tuple[MasterMatrix | jax.Array, FrozenMatrix | FrozenNorm]] = {}
            for number, (path, matrix) in enumerate(linear_layers(block.module).items()):
                if (full_path := (*self._network.block_path(index), *path)) in matrices:
                    start = starts.get(full_path) or from_lalamo(matrix)
                    parts[*path, ".weights"] = _place_master(matrix, start, sharding, rates, [seed, index, number])
            for path, norm in select_nodes_of_type(Normalization, block.module):
                if rates.norms and norm.scales is not None:
                    scales = np.asarray(norm.scales, np.float32)
                    frozen = FrozenNorm(put_replicated(sharding, scales), norm.config.scale_offset or 0.0)
                    parts[*path, ".scales"] = put_replicated(sharding, np.zeros_like(scales)), frozen
            self.state.append(updates.initial_state({path: master for path, (master, _) in parts.items()}))
            self._frozen.append({path: frozen for path, (_, frozen) in parts.items()})
        self.refresh()

    def refresh(self) -> None:
        """Recomputes the student's dense weights from the master weights. Call it after replacing `state`."""
        self._arrays = list(map(updates.block_weights, [state.masters for state in self.state], self._frozen))

    def _student(self) -> Network:
        return self._network._replace(blocks=list(map(with_arrays, self._network.blocks, self._arrays)))

    def _microbatches(self, dataset: Dataset, samples: RowNumbers) -> tuple[list[Batch], int]:
        """The rows as microbatches on the devices, and the number of positions that have a next token."""
        sharding, batches, positions = self._network.sharding, [], 0
        rows = batch_rows(sharding, self._microbatch)
        for first in range(0, len(samples), rows):
            sequences = dataset.sequences(samples[first : first + rows])
            arrays = sequences.tokens, sequences.lengths, dataset.targets(samples[first : first + rows])
            batches.append(Batch(*jax.tree.map(lambda array: put_batch(sharding, array, rows), arrays)))
            positions += int((sequences.lengths - 1).sum())
        return batches, positions

    def update(self, dataset: Dataset, samples: np.ndarray, rates: Rates) -> float:
        """Makes one optimizer update, and returns the batch's mean KL, or NaN if a gradient was not finite."""
        batches, positions = self._microbatches(dataset, samples)
        student, saved_inputs, losses, gradients, finite = self._student(), [], [], [], []
        for batch in batches:
            *inputs, (final, _) = student.block_inputs(batch.tokens)
            loss, gradient = updates.loss_and_gradient(student.embeddings, final, batch, float(positions))
            saved_inputs.append(inputs)
            losses.append(loss)
            gradients.append(gradient)
        del student
        for index, block in reversed(list(enumerate(self._network.blocks))):
            arrays, frozen = self._arrays[index], self._frozen[index]
            totals = updates.empty_gradients(arrays)
            for number, inputs in enumerate(saved_inputs):
                gradients[number], totals = add_gradients(block, arrays, inputs.pop(), gradients[number], totals)
            if frozen:
                self.state[index], were_finite = updates.update_block(self.state[index], frozen, totals, rates)
                self._arrays[index] = updates.block_weights(self.state[index].masters, frozen)
                finite.append(were_finite)
        return float(sum(to_host(losses))) if all(to_host(finite)) else math.nan

    def validate(self, dataset: Dataset, samples: range) -> float:
        """The mean KL over these rows, of the model exactly as it would be saved."""
        student, total, count = self._student(), 0.0, 0
        rows = batch_rows(student.sharding, self._microbatch)
        for first in range(0, len(samples), rows):
            (batch,), positions = self._microbatches(dataset, samples[first : first + rows])
            loss = updates.validation_loss(student.embeddings, student.hidden_states(batch.tokens), batch)
            total += float(to_host(loss))
            count += positions
        return total / count

    def snapshot(self) -> Snapshot:
        """The weights as they are now, for `model` to use later."""
        blocks = zip(self.state, self._frozen, strict=True)
        return [to_host(updates.block_snapshot(state.masters, frozen)) for state, frozen in blocks]

    def model(self, snapshot: Snapshot) -> LanguageModel:
        """The host model with the weights of a snapshot."""
        stored = {
            (*self._network.block_path(index), *path[:-1]): value
            for index, block in enumerate(snapshot)
            for path, value in block.items()
        }
        layers = {
            path: to_lalamo(from_lalamo(matrix)._replace(rounded=stored[path]), is_sharded=matrix.is_sharded)
            for path, matrix in linear_layers(self._model.decoder).items()
            if is_integer_matrix(matrix)
        }

        def trained(path: LayerPath, norm: Normalization) -> Normalization:
            if norm.scales is None or path not in stored:
                return norm
            return replace(norm, scales=jnp.asarray(stored[path], norm.scales.dtype))

        with on_host():
            decoder = map_nodes_of_type_with_path(Normalization, trained, with_layers(self._model.decoder, layers))
        return replace(cast(LanguageModel, self._model), decoder=decoder)
