"""The first phase of QAD: each matrix in turn is fitted to make up for the errors before it, and is rounded again."""

import math
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array
from lalamo.modules import Decoder

from launcher.lane import Context, LaneError

from ..data.dataset import Split
from ..model.forward import Block, Network
from ..model.halves import adds_to_hidden, split_layer
from ..model.layers import LayerPath, layer_name, linear_layers, stored_weights
from ..model.loading import AnyModel, abstract_decoder
from ..model.placement import on_devices
from ..model.sequences import batches
from ..outputs.files import UNFINISHED
from ..quant.batching import rounding_flops
from ..quant.packing import Packed
from ..quant.quantizer import Method
from ..runtime.checkpoint import stoppable
from ..runtime.compiled import current_rehearsal, size_bytes
from ..runtime.mesh import batch_rows, put, put_batch, put_replicated, wait_for
from ..runtime.nodes import from_first_node
from ..runtime.overlap import read_ahead
from ..sketch.store import Sketch
from .moments import Moments, add_moments, empty_moments, record_inputs
from .refitted import Refitted
from .regression import dequantize
from .solving import Problem, Solver
from .stages import Stages
from .starts import Starts
from .streams import ActivationStream, Room, Rows
from .updates import Arrays, with_arrays

# Each model's hidden states may take this share of the device memory that the weights and the solver leave. The rest
# is for the batch that is being run.
_STREAM_SHARE = 0.2
# What refitting costs for each token, with its sums, counted in forward passes of the model.
_PASSES = 4


class Needs(NamedTuple):
    """What a whole refit takes, beside its results."""

    flops: float
    host_bytes: int
    disk_bytes: int


class _Half(NamedTuple):
    """The mixer or the MLP of one layer."""

    layer: int
    # Its place in what `split_layer` returns.
    part: int
    # The matrices to refit in it, in the order in which the model runs them.
    paths: list[LayerPath]
    # Equal for halves that run the same compiled functions.
    kind: Hashable


def _in_layer(path: LayerPath) -> LayerPath:
    """Turns a path from the decoder into a path from the layer."""
    return path[3:]


def _with_matrices(block: Block, matrices: Arrays) -> Block:
    return with_arrays(block, {(*_in_layer(path), ".weights"): array for path, array in matrices.items()})


def require_same_layers(student: Decoder, original: Decoder) -> None:
    if original.config != student.config:
        raise LaneError("the student has other layers than this model. Give the one it was made from.", key="original")


class Refitter:
    """Refits the matrices in `starts`. The devices hold those of one half of a layer, and the teacher's of the next."""

    def __init__(
        self, student: Network, original: AnyModel, starts: Starts, sketch: Sketch, method: Method, context: Context
    ) -> None:
        """`student` is on the devices, without those matrices."""
        require_same_layers(student.embeddings, original.decoder)
        self._original, self._starts, self._context = original, starts, context
        self._solver, self._matrices = Solver(starts, sketch, method, context), linear_layers(original.decoder)
        self._networks = on_devices(original, context, without=starts), student
        abstract = abstract_decoder(original.decoder.config, student.sharding)
        # Each matrix's `weights` has the shape, dtype and sharding that it has on the devices.
        self._slots: dict[LayerPath, Any] = linear_layers(abstract)
        self._halves, self._stages = list(self._halves_of(Network.of(abstract))), Stages()

    def run(self, fitted: Split, held_out: Split, batch_size: int, done: Refitted) -> None:
        """Refits on the `fitted` rows, checks each change on the `held_out` ones, and adds the results to `done`.

        Matrices that are in it already are only run, to recompute the activations after them.
        """
        if done.matrices:
            print(f"resuming after {len(done.matrices)} refitted matrices")
        (self._context.output / UNFINISHED).mkdir(parents=True, exist_ok=True)
        self._begin(fitted, held_out, batch_size)
        sizes = {path: math.prod(self._slots[path].shape) for path in self._starts}
        with stoppable(self._context) as stop_if_requested:
            self._context.progress("refitting", 0, sum(sizes.values()))
            for _ in self._refit(self._halves, done.matrices):
                done.save_if_due()
                stop_if_requested(done.save)
                self._context.progress("refitting", sum(map(sizes.__getitem__, done.matrices)), sum(sizes.values()))
                if done.is_complete:
                    break
        print(f"the refit's time: {self._stages}")

    def rehearse(self, fitted: Split, held_out: Split, batch_size: int) -> Needs:
        """Refits one half of each kind, which compiles all that the whole refit does."""
        self._begin(fitted, held_out, batch_size)
        first_of_kind: dict[Hashable, _Half] = {}
        for half in self._halves:
            first_of_kind.setdefault(half.kind, half)
        for _ in self._refit([*first_of_kind.values()], {}):
            pass
        tokens = (len(fitted[1]) + len(held_out[1])) * self._batches[0].tokens.shape[1]
        flops = _PASSES * 2.0 * tokens * sum(math.prod(slot.shape) for slot in self._slots.values())
        for path in self._starts:
            *experts, rows, columns = self._slots[path].shape
            flops += math.prod(experts) * rounding_flops(rows, columns, (1, self._solver.blocks(path)))
        # One matrix's factors are read while those before them are still in use. The teacher's weights are read a half
        # at a time, and each is there twice if it has to be converted.
        host_bytes = 2 * max(size_bytes(self._solver.outline(path)) for path in self._starts) + 2 * self._half_bytes()
        # On disk are the teacher's hidden states, the student's, and the next ones of either. Each of the three files
        # has up to two batches on their way through the host.
        spilled = self._teacher.disk_bytes
        return Needs(flops, host_bytes + 3 * 2 * spilled // self._room.batches, 3 * spilled)

    def _halves_of(self, network: Network) -> Iterator[_Half]:
        shared = 0
        for layer, block in enumerate(network.blocks[:-1]):
            for part, half in enumerate(split_layer(block)):
                paths = [(*network.block_path(layer), *path) for path in linear_layers(half.module)]
                paths = [path for path in paths if path in self._starts]
                arrays, structure = jax.tree.flatten((half, list(map(self._solver.outline, paths))))
                formats = [(_in_layer(path), self._starts[path].format) for path in paths]
                yield _Half(layer, part, paths, (shared, structure, *formats, *(array.shape for array in arrays)))
                shared += half.shared_as is not None

    def _half_bytes(self) -> int:
        """The size of the dense matrices of the largest half."""
        return max(size_bytes([self._slots[path] for path in half.paths]) for half in self._halves)

    def _stream_bytes(self) -> int:
        """How much of each device's memory one model's hidden states may take. A CPU's is not known, so none."""
        if self._context.memory_bytes is None:
            return 0

        def solver_bytes(path: LayerPath) -> int:
            *experts, _, columns = self._slots[path].shape
            moments = 2 * 2 * 4 * math.prod(experts) * columns**2
            return int(moments) + 2 * self._solver.working_bytes(path)

        weights = size_bytes([network.embeddings for network in self._networks]) + 3 * self._half_bytes()
        return int(_STREAM_SHARE * (self._context.memory_bytes - weights - max(map(solver_bytes, self._starts))))

    def _begin(self, fitted: Split, held_out: Split, batch_size: int) -> None:
        """Embeds all rows for both models. In each stream the fitted batches come first, and then the held-out ones."""
        sharding = self._networks[0].sharding
        size = batch_rows(sharding, batch_size)
        first, second = ([(dataset, batch) for batch in batches(rows, size)] for dataset, rows in (fitted, held_out))
        self._room = room = Room(self._stream_bytes(), self._context.output / UNFINISHED, len(first) + len(second))
        if current_rehearsal():
            # Three batches are as many as a stream on disk has on the devices.
            first, second = first[:2], second[:1]
        self._fitted_batches = len(first)
        self._batches = [
            Rows(*(put_batch(sharding, array, size) for array in (sequences.tokens, sequences.lengths)))
            for sequences in (dataset.sequences(rows) for dataset, rows in first + second)
        ]
        self._teacher, self._student = (ActivationStream(network, self._batches, room) for network in self._networks)

    def _read_weights(self, half: _Half) -> tuple[Arrays, Arrays]:
        """The teacher's matrices on the devices: as it runs them, and in a dtype that loses nothing, to fit from."""
        running, exact = {}, {}
        for path in half.paths:
            weights, slot = stored_weights(self._matrices[path]), self._slots[path].weights
            running[path] = exact[path] = put(weights, slot.sharding, slot.dtype)
            if slot.dtype not in (weights.dtype, np.float32):
                exact[path] = put(weights, slot.sharding)
        return running, exact

    def _dense(self, path: LayerPath, packed: Packed) -> Array:
        (_, signs, format), slot = self._starts[path], self._slots[path].weights
        arrays = jax.tree.map(partial(put_replicated, self._networks[1].sharding), (packed, signs))
        return dequantize(*arrays, format=format.as_stored, dtype=slot.dtype, partition=slot.sharding.spec)

    def _refit(self, halves: Sequence[_Half], done: dict[LayerPath, Packed]) -> Iterator[None]:
        """Refits the matrices that are not yet in `done`, and adds them to it. It yields after each half."""
        waiting = [path for half in halves for path in half.paths if path not in done]
        factors, weights = read_ahead(self._solver.read_factors, waiting), read_ahead(self._read_weights, halves)
        for half in halves:
            with self._stages.timing("waiting for weights"):
                running, exact = next(weights)
            self._refit_half(half, running, exact, factors, done)
            del running, exact
            yield

    def _refit_half(
        self, half: _Half, running: Arrays, exact: Arrays, factors: Iterator[Any], done: dict[LayerPath, Packed]
    ) -> None:
        """Also advances both streams past the half."""
        teacher, student = (
            _with_matrices(split_layer(network.blocks[half.layer])[half.part], running) for network in self._networks
        )
        next_factors = self._stages.timing("waiting for the sketch")(factors.__next__)
        # The teacher's outputs come with the moments of the last matrix, which spares running it again.
        advances_teacher = bool(half.paths) and half.paths[-1] not in done
        for path in half.paths:
            if path not in done:
                fits_hidden = adds_to_hidden(student, _in_layer(path))
                moments = partial(self._moments, teacher, student, half.layer, _in_layer(path), fits_hidden)
                moments = self._stages.timing("moments")(partial(moments, advances=path == half.paths[-1]))
                with self._stages.timing(f"solving {layer_name(_in_layer(path))}"):
                    # No name refers to the moments or the factors, so the solver can free them before it rounds.
                    packed = self._solver.solve(path, Problem(exact[path], *moments()), next_factors(), fits_hidden)
                done[path] = from_first_node(packed)
            student = _with_matrices(student, {path: self._dense(path, done[path])})
        with self._stages.timing("advancing"):
            if not advances_teacher:
                self._teacher.advance(teacher, half.layer)
            self._student.advance(student, half.layer)

    def _moments(
        self, teacher: Block, student: Block, layer: int, path: LayerPath, fits_hidden: bool, *, advances: bool
    ) -> list[Moments]:
        """The moments of the fitted rows and of the held-out rows. With `advances`, the teacher's stream moves on."""
        moments = [empty_moments(student, path=path, fits_hidden=fits_hidden) for _ in range(2)]
        streams = self._teacher.inputs(layer, is_last_use=advances), self._student.inputs(layer)
        for number, (teacher_inputs, student_inputs, rows) in enumerate(zip(*streams, self._batches, strict=True)):
            wanted = record_inputs(teacher, teacher_inputs, path=path, with_output=fits_hidden or advances)
            actual = record_inputs(student, student_inputs, path=path, with_output=fits_hidden)
            # Waiting for the previous batch only now keeps the devices busy, and the host at most one batch ahead.
            wait_for(moments)
            fold = number >= self._fitted_batches
            moments[fold] = add_moments(moments[fold], wanted, actual, rows.lengths)
            if advances and wanted.output is not None:
                self._teacher.append(wanted.output)
        return wait_for(moments)
