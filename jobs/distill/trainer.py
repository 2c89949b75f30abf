"""A quantized model in training: setting it up on the devices, updating it, and reading it back."""

import math

import jax
import numpy as np
from lalamo.modules.normalization import Normalization
from lalamo.utils.sharding import ShardingConfig
from lalamo.utils.surgery import select_nodes_of_type
from lalamo.weight_matrix import Layout

from launcher.lane import Context, LaneError

from ..data.dataset import Dataset, RowNumbers
from ..model.forward import Network
from ..model.layers import AnyMatrix, LayerPath, linear_layers
from ..model.loading import AnyModel
from ..model.placement import on_devices
from ..runtime.compiled import current_rehearsal
from ..runtime.mesh import batch_rows, put, put_batch, put_replicated, to_host, wait_for
from ..runtime.overlap import read_ahead
from . import updates
from .hidden_loss import HiddenLoss, with_error
from .master_weights import FrozenNorm, Rates
from .snapshots import Snapshot
from .starts import Start, Starts
from .updates import Arrays, Batch, BlockState, FrozenParts, PlacedMatrix, add_gradients, with_arrays
from .validation import Validation


def batch_samples(update: int, batch_size: int, samples: int, seed: int) -> np.ndarray:
    """The rows for an update. Each epoch is a new shuffle. It keeps no state, so a resumed run gets the same rows."""
    epochs, places = np.divmod(np.arange(update * batch_size, (update + 1) * batch_size), samples)
    orders = {epoch: np.random.default_rng([seed, epoch]).permutation(samples) for epoch in np.unique(epochs)}
    return np.concatenate([order[places[epochs == epoch]] for epoch, order in orders.items()])


def _place(matrix: AnyMatrix, start: Start, sharding: ShardingConfig, seed: list[int]) -> PlacedMatrix:
    """Copies a packed matrix to the devices, sharded like `matrix`."""
    leading = Layout.OUTPUT_INPUT.weight_partition(matrix.ndim - 2, is_sharded=matrix.is_sharded)[0]

    def placed(array: np.ndarray) -> jax.Array:
        axes = leading if array.ndim > 1 else None, *[None] * (array.ndim - 1)
        return put(array if current_rehearsal() else np.asarray(array), sharding.resolve_sharding(axes))

    packed, signs, key = jax.tree.map(placed, (start.packed, start.signs, np.array(seed, np.uint32)))
    return PlacedMatrix(packed, signs, key, start.format)


class Trainer:
    """Trains a model's integer matrices and norms, after `start`. `state` is all that a checkpoint has to restore."""

    def __init__(
        self, model: AnyModel, starts: Starts, context: Context, rates: Rates, microbatch: int, seed: int
    ) -> None:
        """`starts` names the matrices to train, which in `model` need not be quantized yet.

        `microbatch` is how many rows go through the model at once.
        """
        if not starts:
            raise LaneError("this model has no integer layers. Give the output of a quantize step.", key="model")
        self._stored, self._rates, self._microbatch, self._seed = Network.of(model.decoder), rates, microbatch, seed
        # The model on the devices, without the matrices that are trained.
        self.network = on_devices(model, context, without=starts)
        self.clear()

    def clear(self) -> None:
        """Frees the devices of everything but `network`."""
        self.state: list[BlockState] = []
        self._frozen: list[FrozenParts] = []
        self._arrays: list[Arrays] = []

    def start(self, starts: Starts) -> None:
        """Makes new master weights on the devices, from these matrices and the model's norms."""
        self.clear()
        for placed in read_ahead(lambda index: self._place_block(index, starts), range(len(self._stored.blocks))):
            state, frozen = updates.initial_state(placed, rates=self._rates)
            self.state.append(state)
            self._frozen.append(frozen)
        self.refresh()

    def _place_block(self, index: int, starts: Starts) -> dict[LayerPath, PlacedMatrix | FrozenNorm]:
        module, sharding = self._stored.blocks[index].module, self.network.sharding
        placed: dict[LayerPath, PlacedMatrix | FrozenNorm] = {}
        for number, (path, matrix) in enumerate(linear_layers(module).items()):
            if start := starts.get((*self._stored.block_path(index), *path)):
                placed[*path, ".weights"] = _place(matrix, start, sharding, [self._seed, index, number])
        for path, norm in select_nodes_of_type(Normalization, module):
            if self._rates.norms and norm.scales is not None:
                scales = put_replicated(sharding, np.asarray(norm.scales, np.float32))
                placed[*path, ".scales"] = FrozenNorm(scales, norm.config.scale_offset or 0.0)
        return placed

    def refresh(self) -> None:
        """Recomputes the student's dense weights from the master weights. Call it after replacing `state`."""
        self._arrays = []
        self._arrays = list(map(updates.block_weights, [state.masters for state in self.state], self._frozen))

    def _student(self) -> Network:
        return self.network._replace(blocks=list(map(with_arrays, self.network.blocks, self._arrays)))

    def _microbatches(self, samples: RowNumbers) -> list[RowNumbers]:
        rows = batch_rows(self.network.sharding, self._microbatch)
        return [samples[first : first + rows] for first in range(0, len(samples), rows)]

    def _put(self, array: np.ndarray) -> jax.Array:
        return put_batch(self.network.sharding, array, batch_rows(self.network.sharding, self._microbatch))

    def update(
        self, dataset: Dataset, samples: np.ndarray, rates: Rates, hidden_loss: HiddenLoss | None = None
    ) -> float:
        """Makes one optimizer update, and returns the batch's mean KL, or NaN if a gradient was not finite."""
        batches = [(rows, dataset.sequences(rows)) for rows in self._microbatches(samples)]
        positions = float(sum((sequences.lengths - 1).sum() for _, sequences in batches))
        student, saved_inputs, losses, gradients, finite = self._student(), [], [], [], []
        errors = []
        for rows, sequences in batches:
            tokens = self._put(sequences.tokens)
            *inputs, (final, _) = student.block_inputs(tokens)
            # The targets are large, so they are read while the devices run the blocks.
            batch = Batch(tokens, *jax.tree.map(self._put, (sequences.lengths, dataset.targets(rows))))
            loss, gradient = updates.loss_and_gradient(student.embeddings, final, batch, positions)
            saved_inputs.append(inputs)
            losses.append(loss)
            gradients.append(gradient)
            if hidden_loss:
                errors.append(hidden_loss.errors(inputs, tokens, batch.lengths))
        del student
        scales = hidden_loss.scales(errors, float(sum(to_host(losses)))) if hidden_loss else []
        for index, block in reversed(list(enumerate(self.network.blocks))):
            arrays, frozen = self._arrays[index], self._frozen[index]
            totals = updates.empty_gradients(arrays)
            for number, inputs in enumerate(saved_inputs):
                gradients[number], totals = add_gradients(block, arrays, inputs.pop(), gradients[number], totals)
            if scales:
                # This block's input is the output of the layer before it.
                scale = scales.pop()
                gradients = [with_error(ours, each.pop(), scale) for ours, each in zip(gradients, errors, strict=True)]
            if frozen:
                self.state[index], were_finite = updates.update_block(self.state[index], frozen, totals, rates)
                self._arrays[index] = updates.block_weights(self.state[index].masters, frozen)
                finite.append(were_finite)
        return float(sum(to_host(losses))) if all(to_host(finite)) else math.nan

    def validate(self, dataset: Dataset, samples: range) -> Validation:
        """The KL on these rows, of the model exactly as it would be saved."""
        student, counts = self._student(), []
        losses: list[jax.Array] = []
        for rows in self._microbatches(samples):
            sequences = dataset.sequences(rows)
            hidden = student.hidden_states(tokens := self._put(sequences.tokens))
            batch = Batch(tokens, *jax.tree.map(self._put, (sequences.lengths, dataset.targets(rows))))
            # The host stays one microbatch ahead of the devices, and no further.
            wait_for(losses[-1:])
            losses.append(updates.validation_loss(student.embeddings, hidden, batch))
            counts.append(sequences.lengths - 1)
        # Only the last microbatch has rows of padding.
        sums = np.concatenate(to_host(losses), dtype=np.float64)[: len(samples)]
        return Validation(sums, np.concatenate(counts))

    def snapshot(self) -> Snapshot:
        """The weights as they are now, on the host."""
        blocks = zip(self.state, self._frozen, strict=True)
        return [to_host(updates.block_snapshot(state.masters, frozen)) for state, frozen in blocks]
