"""A quantized model in training: setting it up on the devices, stepping it, and reading it back."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from lalamo import LanguageModel
from lalamo.utils.sharding import LogicalAxis, ShardingConfig

from launcher.lane import LaneError

from .dataset_store import Dataset
from .distill import Batch, Frozen, Master, initial_master, initial_state, round_master, storable_scales, train_step
from .mesh import batch_rows, put, put_batch, put_replicated
from .model import LayerPath, linear_layers, place, with_layers
from .packing import Quantized, from_lalamo, to_lalamo


def batch_samples(step: int, batch_size: int, samples: int, seed: int) -> np.ndarray:
    """The rows for a step, from a new shuffle each epoch. It needs no state, so a resumed run sees the same ones."""
    epochs, places = np.divmod(np.arange(step * batch_size, (step + 1) * batch_size), samples)
    return np.concatenate(
        [
            np.random.default_rng([seed, epoch]).permutation(samples)[places[epochs == epoch]]
            for epoch in np.unique(epochs)
        ]
    )


class Trainer:
    def __init__(self, model: LanguageModel, sharding: ShardingConfig, seed: int) -> None:
        self._model = model
        self._sharding = sharding
        layers = linear_layers(model.decoder)
        found = {path: quantized for path, matrix in layers.items() if (quantized := from_lalamo(matrix))}
        if not found:
            raise LaneError("this model has no integer layers. Give the output of a quantize step.", key="model")
        self._decoder = place(model.decoder, sharding, without=found)
        self._frozen: dict[LayerPath, Frozen] = {}
        masters = {}
        self._seeds = {path: seed * len(found) + index for index, path in enumerate(found)}
        for path, quantized in found.items():
            master = initial_master(quantized.rounded, self._seeds[path])
            masters[path], self._frozen[path] = self._place(master, quantized, is_sharded=layers[path].is_sharded)
        self.state = initial_state(masters)

    def _place(self, master: Master, quantized: Quantized, *, is_sharded: bool) -> tuple[Master, Frozen]:
        def put_rows(array: Any) -> jax.Array:
            axes = (LogicalAxis.MATRIX if is_sharded else None, *[None] * (array.ndim - 1))
            return put(np.asarray(array, np.float32), self._sharding.resolve_sharding(axes))

        _, scales, zero_points = quantized.rounded
        signs = jax.tree.map(lambda array: put_replicated(self._sharding, array), quantized.signs)
        frozen = Frozen(put_rows(scales), put_rows(zero_points), signs, quantized.grid, is_sharded)
        return Master(*map(put_rows, master)), frozen

    def step(self, dataset: Dataset, samples: np.ndarray, rates: tuple[float, float]) -> float:
        sequences = dataset.sequences(samples)
        rows = batch_rows(self._sharding, len(samples))
        arrays: Any = (sequences.tokens, sequences.lengths, dataset.targets(samples))
        batch = Batch(*jax.tree.map(lambda array: put_batch(self._sharding, array, rows), arrays))
        self.state, loss = train_step(self._decoder, self._frozen, self.state, batch, *rates)
        return float(loss)

    def model(self) -> LanguageModel:
        layers = {}
        for path, frozen in self._frozen.items():
            rounded, signs = jax.device_get((round_master(self.state.masters[path], frozen), frozen.signs))
            rounded = rounded._replace(scales=storable_scales(rounded.scales, frozen.grid, self._seeds[path]))
            layers[path] = to_lalamo(Quantized(rounded, signs, frozen.grid), is_sharded=frozen.is_sharded)
        return replace(self._model, decoder=with_layers(self._model.decoder, layers))
