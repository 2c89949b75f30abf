"""A quantized model in training: setting it up on the devices, stepping it, and reading it back."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from lalamo import LanguageModel
from lalamo.modules.normalization import Normalization
from lalamo.utils.sharding import ShardingConfig
from lalamo.utils.surgery import map_nodes_of_type_with_path, select_nodes_of_type
from lalamo.weight_matrix import Layout

from launcher.lane import Context, LaneError

from .dataset_store import Dataset
from .distill import (
    Batch,
    BlockState,
    Fixed,
    dense_step,
    empty_gradients,
    gradient_step,
    initial_state,
    loss_step,
    stored_step,
    update_step,
    validation_step,
    with_arrays,
)
from .forward import LayerPath, Network
from .masters import FrozenNorm, Rates, initial_master
from .mesh import batch_rows, on_host, put, put_batch, put_replicated, to_host
from .model import linear_layers, on_devices, with_layers
from .packing import Quantized, from_lalamo, is_ours, to_lalamo

# Each block's matrices and norms as they would be stored, on the host.
type Snapshot = list[dict[LayerPath, Any]]


def batch_samples(step: int, batch_size: int, samples: int, seed: int) -> np.ndarray:
    """The rows for a step, from a new shuffle each epoch. It needs no state, so a resumed run sees the same ones."""
    epochs, places = np.divmod(np.arange(step * batch_size, (step + 1) * batch_size), samples)
    return np.concatenate(
        [
            np.random.default_rng([seed, epoch]).permutation(samples)[places[epochs == epoch]]
            for epoch in np.unique(epochs)
        ]
    )


def _placed_matrix(matrix: Any, quantized: Any, sharding: ShardingConfig, rates: Rates, seed: Any) -> tuple[Any, Any]:
    leading = Layout.OUTPUT_INPUT.weight_partition(matrix.ndim - 2, is_sharded=matrix.is_sharded)[0]

    def placed(array: np.ndarray) -> jax.Array:
        return put(array, sharding.resolve_sharding((leading if array.ndim > 1 else None, *[None] * (array.ndim - 1))))

    arrays = jax.tree.map(placed, (quantized.rounded, quantized.signs, np.array(seed, np.uint32)))
    return initial_master(*arrays, grid=quantized.grid, rates=rates)


class Trainer:
    def __init__(
        self,
        model: LanguageModel,
        context: Context,
        rates: Rates,
        microbatch_size: int,
        seed: int,
        starts: Mapping[LayerPath, Quantized] | None = None,
    ) -> None:
        """`starts` takes the place of the model's integer matrices, which need not exist yet."""
        self._model, self._microbatch_size, starts = model, microbatch_size, starts or {}
        matrices = {path for path, each in linear_layers(model.decoder).items() if path in starts or is_ours(each)}
        if not matrices:
            raise LaneError("this model has no integer layers. Give the output of a quantize step.", key="model")
        self._network = on_devices(model, context, without=matrices)
        sharding = self._network.sharding
        self.state: list[BlockState] = []
        self._fixed: list[Fixed] = []
        for index, block in enumerate(Network.of(model.decoder).blocks):
            found = {}
            for number, (path, matrix) in enumerate(linear_layers(block.module).items()):
                if (whole := (*self._network.block_path(index), *path)) in matrices:
                    start = starts.get(whole) or from_lalamo(matrix)
                    found[*path, ".weights"] = _placed_matrix(matrix, start, sharding, rates, [seed, index, number])
            for path, norm in select_nodes_of_type(Normalization, block.module):
                if rates.norms and norm.scales is not None:
                    scales = np.asarray(norm.scales, np.float32)
                    frozen = FrozenNorm(put_replicated(sharding, scales), norm.config.scale_offset or 0.0)
                    found[*path, ".scales"] = put_replicated(sharding, np.zeros_like(scales)), frozen
            self.state.append(initial_state({path: master for path, (master, _) in found.items()}))
            self._fixed.append({path: frozen for path, (_, frozen) in found.items()})
        self.refresh()

    def refresh(self) -> None:
        """Call it after replacing `state`."""
        self._arrays = [dense_step(state.masters, fixed) for state, fixed in zip(self.state, self._fixed, strict=True)]

    def _student(self) -> Network:
        return self._network._replace(blocks=list(map(with_arrays, self._network.blocks, self._arrays)))

    def _microbatches(self, dataset: Dataset, samples: Any) -> tuple[list[Batch], int]:
        """With the number of positions that count."""
        sharding, batches, positions = self._network.sharding, [], 0
        rows = batch_rows(sharding, self._microbatch_size)
        for first in range(0, len(samples), rows):
            sequences = dataset.sequences(samples[first : first + rows])
            arrays: Any = sequences.tokens, sequences.lengths, dataset.targets(samples[first : first + rows])
            batches.append(Batch(*jax.tree.map(lambda array: put_batch(sharding, array, rows), arrays)))
            positions += int((sequences.lengths - 1).sum())
        return batches, positions

    def step(self, dataset: Dataset, samples: np.ndarray, rates: Rates) -> float:
        """The batch's mean KL, or NaN if a gradient was not finite."""
        batches, positions = self._microbatches(dataset, samples)
        student, trails, losses, gradients, finite = self._student(), [], [], [], []
        for batch in batches:
            *trail, (carry, _) = student.walk(batch.tokens)
            loss, gradient = loss_step(student.ends, carry, batch, float(positions))
            trails.append(trail)
            losses.append(loss)
            gradients.append(gradient)
        del student
        for index, block in reversed(list(enumerate(self._network.blocks))):
            arrays, fixed = self._arrays[index], self._fixed[index]
            totals = empty_gradients(arrays)
            for number, trail in enumerate(trails):
                gradients[number], totals = gradient_step(block, arrays, *trail.pop(), gradients[number], totals)
            if fixed:
                self.state[index], were_finite = update_step(self.state[index], fixed, totals, rates)
                self._arrays[index] = dense_step(self.state[index].masters, fixed)
                finite.append(were_finite)
        return float(sum(to_host(losses))) if all(to_host(finite)) else math.nan

    def validate(self, dataset: Dataset, samples: Sequence[int]) -> float:
        student, total, count = self._student(), 0.0, 0
        rows = batch_rows(student.sharding, self._microbatch_size)
        for first in range(0, len(samples), rows):
            (batch,), positions = self._microbatches(dataset, samples[first : first + rows])
            total += float(to_host(validation_step(student.ends, student.hidden_states(batch.tokens), batch)))
            count += positions
        return total / count

    def snapshot(self) -> Snapshot:
        blocks = zip(self.state, self._fixed, strict=True)
        return [to_host(stored_step(state.masters, fixed)) for state, fixed in blocks]

    def model(self, snapshot: Snapshot) -> LanguageModel:
        stored = {
            (*self._network.block_path(index), *path[:-1]): value
            for index, block in enumerate(snapshot)
            for path, value in block.items()
        }
        layers = {
            path: to_lalamo(start._replace(rounded=stored[path]), is_sharded=matrix.is_sharded)
            for path, matrix in linear_layers(self._model.decoder).items()
            if (start := from_lalamo(matrix))
        }

        def trained(path: LayerPath, norm: Any) -> Normalization:
            return replace(norm, scales=jnp.asarray(stored[path], norm.scales.dtype)) if path in stored else norm

        with on_host():
            decoder = map_nodes_of_type_with_path(Normalization, trained, with_layers(self._model.decoder, layers))
        return replace(self._model, decoder=decoder)
