"""QAD a matrix at a time: each is fitted to make up for the errors of those before it, and then rounded again."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from launcher.lane import Context

from .batching import batch_size_for, load_rounded, require_finite, stacked
from .checkpoint import stopping
from .distill import with_arrays
from .files import UNFINISHED, save_arrays
from .forward import Block, LayerPath
from .grid import Grid, Rounded
from .halves import adds_to_hidden, halves
from .mesh import batch_rows, on_device, put, to_host
from .model import abstract_decoder, layer_name, linear_layers, on_devices, stored_weights
from .nodes import of_first_node
from .packing import Quantized
from .quantizer import Matrix, Method, quantize_batch, working_bytes
from .regression import Moments, empty_moments, fit_step, moments_step, values_step, watch_step
from .rotation import Signs
from .sequences import batches
from .sketch import Factors
from .sketch_store import Sketch
from .spill import Spill
from .steps import current_rehearsal
from .streams import Rows, Stream

# The matrices to refit, and how each is stored.
type Forms = Mapping[LayerPath, tuple[Signs, Grid]]


class _Half(NamedTuple):
    layer: int
    teacher: Block
    student: Block
    # Its matrices to refit, in the order in which they run.
    paths: list[LayerPath]


def _own(path: LayerPath) -> LayerPath:
    """From the layer, for a path from the decoder."""
    return path[3:]


class Refitter:
    """The devices hold the matrices of half a layer at a time."""

    def __init__(
        self, model: Any, original: Any, forms: Forms, sketch: Sketch, method: Method, context: Context
    ) -> None:
        self._forms, self._sketch, self._method, self._context = forms, sketch, method, context
        self._networks = on_devices(original, context, without=forms), on_devices(model, context, without=forms)
        self._originals = linear_layers(original.decoder)
        self._slots: Any = linear_layers(abstract_decoder(original.decoder.config, self._networks[0].sharding))
        self._device = (rehearsal.devices if (rehearsal := current_rehearsal()) else jax.local_devices())[0]
        self._folder = context.output / UNFINISHED

    def run(self, fitted: Rows, held_out: Rows, batch_size: int) -> dict[LayerPath, Quantized]:
        """Matrices that an earlier attempt finished are only run, to get the hidden states back."""
        self._folder.mkdir(parents=True, exist_ok=True)
        found = {path: load_rounded(file) for path in self._forms if (file := self._file(path)).exists()}
        if len(found) < len(self._forms):
            if found:
                print(f"resuming after {len(found)} refitted matrices")
            self._begin(fitted, held_out, batch_size)
            sizes = {path: int(np.prod(self._slots[path].shape)) for path in self._forms}
            with stopping(self._context) as stop_if_told:
                for half in self._halves():
                    self._context.progress("refitting", sum(map(sizes.__getitem__, found)), sum(sizes.values()))
                    if len(found) < len(sizes):
                        self._refit(half, found)
                    stop_if_told()
        return {path: Quantized(found[path], *form) for path, form in self._forms.items()}

    def rehearse(self, fitted: Rows, held_out: Rows, batch_size: int) -> None:
        """Only the matrices that take the most memory are refitted, as each costs as much to compile as a layer."""
        self._begin(fitted, held_out, batch_size)

        def rounding_bytes(path: LayerPath) -> int:
            has_output_factor = self._sketch.get(path, Factors(None)).output is not None
            return working_bytes(*self._slots[path].shape[-2:], has_output_factor=has_output_factor)

        largest = {max(self._forms, key=key) for key in (rounding_bytes, lambda path: self._slots[path].shape[-1])}
        for half in self._halves():
            self._refit(half, {}, only=largest)

    def _file(self, path: LayerPath) -> Path:
        return self._folder / f"refitted.{layer_name(path)}.safetensors"

    def _begin(self, fitted: Rows, held_out: Rows, batch_size: int) -> None:
        size = batch_rows(self._networks[0].sharding, batch_size)
        first, second = ([(dataset, batch) for batch in batches(rows, size)] for dataset, rows in (fitted, held_out))
        self._fitted_batches = len(first)
        self._teacher, self._student = (Stream(each, first + second, size, self._folder) for each in self._networks)

    def _halves(self) -> Iterator[_Half]:
        teacher, student = self._networks
        for layer, blocks in enumerate(zip(teacher.blocks[:-1], student.blocks, strict=False)):
            for of_teacher, of_student in zip(*map(halves, blocks), strict=True):
                paths = [(*teacher.block_path(layer), *path) for path in linear_layers(of_teacher.module)]
                yield _Half(layer, of_teacher, of_student, [path for path in paths if path in self._forms])

    def _placed(self, weights: Mapping[LayerPath, np.ndarray]) -> dict[LayerPath, Any]:
        slots = {path: self._slots[path].weights for path in weights}
        return {
            (*_own(path), ".weights"): put(weights[path], slot.sharding, slot.dtype) for path, slot in slots.items()
        }

    def _refit(self, half: _Half, found: dict[LayerPath, Rounded], only: set[LayerPath] | None = None) -> None:
        weights = {path: stored_weights(self._originals[path]) for path in half.paths}
        arrays = self._placed(weights)
        teacher, student, results = with_arrays(half.teacher, arrays), with_arrays(half.student, arrays), None
        for path in half.paths:
            if only is not None and path not in only:
                continue
            if path not in found:
                of_hidden = adds_to_hidden(student, _own(path))
                results = Spill(self._folder) if path == half.paths[-1] else None
                moments = self._moments(half._replace(teacher=teacher, student=student), path, of_hidden, results)
                found[path] = of_first_node(self._round(path, weights[path], moments, of_hidden))
                if self._context.node.index == 0 and only is None:
                    save_arrays(self._file(path), found[path]._asdict())
            with on_device(self._device):
                values = to_host(values_step(found[path], self._forms[path][0]))
            student = with_arrays(student, self._placed({path: values}))
        if results is None:
            self._teacher.advance(teacher, half.layer)
        else:
            self._teacher.move_to(results)
        self._student.advance(student, half.layer)

    def _moments(self, half: _Half, path: LayerPath, of_hidden: bool, results: Spill | None) -> list[Moments]:
        """Of the fitted rows and of the held-out ones. The teacher's `results` come with them at little cost."""
        own = _own(path)
        moments = [empty_moments(half.student, path=own, of_hidden=of_hidden) for _ in range(2)]
        given = zip(self._teacher.given(half.layer), self._student.given(half.layer), strict=True)
        for number, ((*teacher_given, lengths), (*student_given, _)) in enumerate(given):
            wanted = watch_step(half.teacher, *teacher_given, path=own, with_result=of_hidden or results is not None)
            seen = watch_step(half.student, *student_given, path=own, with_result=of_hidden)
            fold = number >= self._fitted_batches
            moments[fold] = jax.block_until_ready(moments_step(moments[fold], wanted, seen, lengths))
            if results is not None:
                results.append(wanted.result)
        return list(to_host(moments))

    def _round(self, path: LayerPath, weights: np.ndarray, moments: list[Moments], of_hidden: bool) -> Rounded:
        *experts, rows, columns = weights.shape
        name, factors, members = layer_name(path), self._sketch.get(path, Factors(None)), list(np.ndindex(*experts))
        if not current_rehearsal():
            require_finite(name, weights)

        def fitted(expert: tuple[int, ...]) -> Matrix:
            own_weights, own_moments, own = jax.tree.map(lambda array: array[expert], (weights, moments, factors))
            target, input_factor = fit_step(own_weights, *own_moments, own, of_hidden=of_hidden)
            return Matrix(name, target, own._replace(input=input_factor))

        # Each matrix of a batch is held twice.
        room = self._context.memory_bytes and self._context.memory_bytes // 2
        has_output_factor, parts = factors.output is not None, []
        size = batch_size_for(len(members), rows, columns, has_output_factor=has_output_factor, memory_bytes=room)
        with on_device(self._device):
            for batch in batches(range(len(members)), size):
                given = [fitted(members[index]) for index in batch]
                parts += quantize_batch(given, size, *self._forms[path], self._method, self._context.warn)
        return stacked(parts, experts)
