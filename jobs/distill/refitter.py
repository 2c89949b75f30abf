"""The first phase of QAD: each matrix in turn is fitted to make up for the errors before it, and is rounded again."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from launcher.lane import Context, LaneError

from ..data.dataset import Split
from ..model.forward import Activations, Block
from ..model.halves import adds_to_hidden, split_layer
from ..model.layers import LayerPath, layer_name, linear_layers, stored_weights
from ..model.loading import AnyModel, abstract_decoder
from ..model.placement import on_devices
from ..model.sequences import batches
from ..outputs.files import UNFINISHED, save_arrays
from ..quant.batching import Formats, batch_size_for, load_rounded, require_finite, stack_experts
from ..quant.grid import Rounded
from ..quant.packing import Quantized, rotation_signs, stored_signs
from ..quant.quantizer import Matrix, Method, quantize_batch, working_bytes
from ..runtime.checkpoint import stoppable
from ..runtime.compiled import current_rehearsal
from ..runtime.mesh import batch_rows, on_device, put, to_host
from ..runtime.nodes import from_first_node
from ..runtime.spill import Spill
from ..sketch.fisher import Factors
from ..sketch.store import Sketch
from .moments import Moments, add_moments, empty_moments, record_inputs
from .regression import dequantize, fit_matrix
from .streams import ActivationStream
from .updates import with_arrays


class _Half(NamedTuple):
    """The mixer or the MLP of one layer, in both models."""

    layer: int
    teacher: Block
    student: Block
    # The matrices to refit in it, in the order in which the model runs them.
    paths: list[LayerPath]


def _in_layer(path: LayerPath) -> LayerPath:
    """Turns a path from the decoder into a path from the layer."""
    return path[3:]


class Refitter:
    """Refits the matrices that `formats` names. Only those of half a layer are on the devices at a time."""

    def __init__(
        self, model: AnyModel, original: AnyModel, formats: Formats, sketch: Sketch, method: Method, context: Context
    ) -> None:
        if original.decoder.config != model.decoder.config:
            message = "the student has other layers than this model. Give the one it was made from."
            raise LaneError(message, key="original")
        self._formats, self._sketch, self._method, self._context = formats, sketch, method, context
        self._networks = on_devices(original, context, without=formats), on_devices(model, context, without=formats)
        self._originals, sharding = linear_layers(original.decoder), self._networks[0].sharding
        # The shape, dtype and sharding that each matrix has on the devices.
        self._slots: dict[LayerPath, Any] = linear_layers(abstract_decoder(model.decoder.config, sharding))
        # Each matrix keeps its rotation. In a rehearsal the student is a placeholder, which has none.
        self._signs = {
            path: stored_signs(matrix) or rotation_signs(*matrix.shape[-2:], hadamard=formats[path].hadamard)
            for path, matrix in linear_layers(model.decoder).items()
            if path in formats
        }
        self._device = (rehearsal.devices if (rehearsal := current_rehearsal()) else jax.local_devices())[0]
        self._folder = context.output / UNFINISHED

    def run(self, fitted: Split, held_out: Split, batch_size: int) -> dict[LayerPath, Quantized]:
        """Refits on the `fitted` rows, and checks each change on the `held_out` ones.

        Matrices that an earlier attempt finished are loaded, and are only run, to recompute the activations after them.
        """
        self._folder.mkdir(parents=True, exist_ok=True)
        done = {path: load_rounded(file) for path in self._formats if (file := self._file(path)).exists()}
        if len(done) < len(self._formats):
            if done:
                print(f"resuming after {len(done)} refitted matrices")
            self._begin(fitted, held_out, batch_size)
            sizes = {path: int(np.prod(self._slots[path].shape)) for path in self._formats}
            with stoppable(self._context) as stop_if_requested:
                for half in self._halves():
                    self._context.progress("refitting", sum(map(sizes.__getitem__, done)), sum(sizes.values()))
                    if len(done) < len(sizes):
                        self._refit(half, done)
                    stop_if_requested()
        return {path: Quantized(done[path], self._signs[path], format) for path, format in self._formats.items()}

    def rehearse(self, fitted: Split, held_out: Split, batch_size: int) -> None:
        """Refits only the matrices that take the most memory, as each costs as much to compile as a whole layer."""
        self._begin(fitted, held_out, batch_size)
        measures = self._rounding_bytes, lambda path: self._slots[path].shape[-1]
        largest = {max(self._formats, key=measure) for measure in measures}
        for half in self._halves():
            self._refit(half, {}, only=largest)

    def _rounding_bytes(self, path: LayerPath) -> int:
        has_output_factor = self._sketch.get(path, Factors(None)).output is not None
        return working_bytes(*self._slots[path].shape[-2:], has_output_factor=has_output_factor)

    def _file(self, path: LayerPath) -> Path:
        return self._folder / f"refitted.{layer_name(path)}.safetensors"

    def _begin(self, fitted: Split, held_out: Split, batch_size: int) -> None:
        """Embeds all rows for both models. In each stream the fitted batches come first, and then the held-out ones."""
        size = batch_rows(self._networks[0].sharding, batch_size)
        first, second = ([(dataset, batch) for batch in batches(rows, size)] for dataset, rows in (fitted, held_out))
        self._fitted_batches = len(first)
        self._teacher = ActivationStream(self._networks[0], first + second, size, self._folder)
        self._student = ActivationStream(self._networks[1], first + second, size, self._folder)

    def _halves(self) -> Iterator[_Half]:
        teacher, student = self._networks
        for layer, blocks in enumerate(zip(teacher.blocks[:-1], student.blocks, strict=False)):
            for teacher_half, student_half in zip(*map(split_layer, blocks), strict=True):
                paths = [(*teacher.block_path(layer), *path) for path in linear_layers(teacher_half.module)]
                yield _Half(layer, teacher_half, student_half, [path for path in paths if path in self._formats])

    def _placed(self, weights: Mapping[LayerPath, np.ndarray]) -> dict[LayerPath, jax.Array]:
        """Copies dense matrices to the devices, keyed as `with_arrays` takes them."""
        slots = ((path, self._slots[path].weights) for path in weights)
        return {(*_in_layer(path), ".weights"): put(weights[path], slot.sharding, slot.dtype) for path, slot in slots}

    def _refit(self, half: _Half, done: dict[LayerPath, Rounded], only: set[LayerPath] | None = None) -> None:
        """Refits the half's matrices that are not yet in `done`, adds them to it, and advances both streams past it."""
        weights = {path: stored_weights(self._originals[path]) for path in half.paths}
        arrays = self._placed(weights)
        teacher, student, outputs = with_arrays(half.teacher, arrays), with_arrays(half.student, arrays), None
        for path in half.paths:
            if only is not None and path not in only:
                continue
            if path not in done:
                fits_hidden = adds_to_hidden(student, _in_layer(path))
                outputs = Spill[Activations](self._folder) if path == half.paths[-1] else None
                moments = self._moments(half._replace(teacher=teacher, student=student), path, fits_hidden, outputs)
                done[path] = from_first_node(self._round(path, weights[path], moments, fits_hidden))
                if self._context.node.index == 0 and only is None:
                    save_arrays(self._file(path), done[path]._asdict())
            with on_device(self._device):
                values = np.asarray(to_host(dequantize(done[path], self._signs[path])))
            student = with_arrays(student, self._placed({path: values}))
        if outputs is None:
            self._teacher.advance(teacher, half.layer)
        else:
            self._teacher.move_to(outputs)
        self._student.advance(student, half.layer)

    def _moments(
        self, half: _Half, path: LayerPath, fits_hidden: bool, spill: Spill[Activations] | None
    ) -> list[Moments]:
        """The moments of the fitted rows and of the held-out rows.

        If `spill` is given, the teacher's outputs are saved there, which spares running the teacher again.
        """
        path = _in_layer(path)
        moments = [empty_moments(half.student, path=path, fits_hidden=fits_hidden) for _ in range(2)]
        needs_output = fits_hidden or spill is not None
        streams = zip(self._teacher.inputs(half.layer), self._student.inputs(half.layer), strict=True)
        for number, ((teacher_inputs, lengths), (student_inputs, _)) in enumerate(streams):
            teacher = record_inputs(half.teacher, teacher_inputs, path=path, with_output=needs_output)
            student = record_inputs(half.student, student_inputs, path=path, with_output=fits_hidden)
            fold = number >= self._fitted_batches
            moments[fold] = jax.block_until_ready(add_moments(moments[fold], teacher, student, lengths))
            if spill is not None and teacher.output is not None:
                spill.append(teacher.output)
        return to_host(moments)

    def _round(self, path: LayerPath, weights: np.ndarray, moments: list[Moments], fits_hidden: bool) -> Rounded:
        """Fits a matrix, or each of its experts, and rounds the result."""
        experts = weights.shape[:-2]
        name, factors, members = layer_name(path), self._sketch.get(path, Factors(None)), list(np.ndindex(*experts))
        if not current_rehearsal():
            require_finite(name, weights)

        def fit_expert(expert: tuple[int, ...]) -> Matrix:
            start, (fitted, held_out), sketch = jax.tree.map(lambda array: array[expert], (weights, moments, factors))
            target, input_factor = fit_matrix(start, fitted, held_out, sketch, fits_hidden=fits_hidden)
            return Matrix(name, target, sketch._replace(input=input_factor))

        # Halved, since each matrix of a batch is on the device twice: as fitted, and again in the stacked batch.
        room = self._context.memory_bytes and self._context.memory_bytes // 2
        size = batch_size_for(len(members), self._rounding_bytes(path), memory_bytes=room)
        signs, format, parts = self._signs[path], self._formats[path], []
        with on_device(self._device):
            for batch in batches(range(len(members)), size):
                matrices = [fit_expert(members[index]) for index in batch]
                parts += quantize_batch(matrices, size, signs, format, self._method, self._context.warn)
        return stack_experts(parts, experts)
