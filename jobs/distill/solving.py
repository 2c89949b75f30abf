"""From a matrix's moments to its new codes: the regression and the rounding, on the devices.

Rounding is a long chain of small steps that more devices would not shorten, so one matrix takes one device. The experts
of a layer are independent, and are spread over all of this node's devices.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from launcher.lane import Context, phase

from ..formats import NumberFormat
from ..joined import JoinedFormat
from ..model.layers import LayerPath, layer_name
from ..model.sequences import batches
from ..quant.batching import batch_size_for, stack_experts
from ..quant.packing import Packed, pack_on_device
from ..quant.parts import join_packed, take_part
from ..quant.quantizer import Matrix, Method, round_on_device, working_bytes
from ..runtime.compiled import compiled, current_rehearsal, size_bytes
from ..runtime.mesh import local_devices, on_device, put, to_host
from ..sketch.blocks import block_count
from ..sketch.fisher import Factors
from ..sketch.store import Sketch, outline_of
from .moments import Moments
from .regression import fit_matrix
from .starts import Starts


class Problem(NamedTuple):
    """The teacher's weights of one matrix, and the moments of the fitted rows and of the held-out rows."""

    weights: Array
    fitted: Moments
    held_out: Moments


@compiled()
def whole_problem(problem: Problem, expert: tuple[int, ...]) -> Problem:
    """The problem of one expert, or of a matrix without experts, in full on every device."""

    def whole(array: Array) -> Array:
        sharding = jax.typeof(array).sharding.update(spec=jax.P())
        if not expert:
            return cast(Array, jax.sharding.reshard(array, sharding))
        # Arrays as indices make this a gather. A slice cannot take one expert of those that the devices share out.
        return array.at[tuple(jnp.atleast_1d(index) for index in expert)].get(out_sharding=sharding)[0]

    return cast(Problem, jax.tree.map(whole, problem))


def _copy_on(array: Array, sharding: jax.NamedSharding) -> Array:
    """One device's own copy of a replicated array. Nothing is transferred."""
    if not current_rehearsal():
        (array,) = (shard.data for shard in array.addressable_shards if shard.device in sharding.device_set)
    return put(array, sharding)


class Solver:
    """Fits and rounds the matrices in `starts`, each to the format and with the rotation that it has there."""

    def __init__(self, starts: Starts, sketch: Sketch, method: Method, context: Context) -> None:
        self._starts, self._sketch, self._method, self._context = starts, sketch, method, context
        self._devices = local_devices()

    def outline(self, path: LayerPath) -> Factors[Any]:
        """Placeholders for a matrix's factors."""
        return outline_of(self._sketch).get(path, Factors(None))

    def blocks(self, path: LayerPath) -> int:
        """The number of blocks in a matrix's output factor, or zero if it has none."""
        output = self.outline(path).output
        return 0 if output is None else block_count(output, self._starts[path].packed.scales.shape[-2])

    def working_bytes(self, path: LayerPath) -> int:
        """The device memory that rounding a matrix, or one of its experts, takes."""
        start, blocks = self._starts[path], self.blocks(path)
        rows, groups = start.packed.scales.shape[-2:]
        columns = groups * start.format.as_stored.group_size
        return working_bytes(rows, columns, has_output_factor=blocks > 0, blocks=max(1, blocks))

    def read_factors(self, path: LayerPath) -> Factors[Any]:
        """A matrix's factors, on the device that will round it. Those of experts wait on the host for their turn."""
        factors = self._sketch.get(path, Factors(None))
        if self._starts[path].packed.scales.ndim > 2:
            return factors
        with on_device(self._devices[0]) as sharding:
            return cast(Factors[Any], jax.tree.map(lambda side: put(side, sharding), factors))

    def solve(self, path: LayerPath, problem: Problem, factors: Factors[Any], fits_hidden: bool) -> Packed:
        """The new matrix, on the host. Keep no reference to the arguments, so that their memory is freed early."""
        if experts := problem.weights.shape[:-2]:
            return stack_experts(self._solve_experts(path, problem, factors, fits_hidden), experts)
        if not all(array.sharding.is_fully_replicated for array in jax.tree.leaves(problem)):
            problem = whole_problem(problem, ())
        matrix = self._fit(path, problem, factors, fits_hidden, self._devices[0])
        del problem, factors
        return self._round(path, [matrix], 1, self._devices[0])[0]

    def _solve_experts(
        self, path: LayerPath, problem: Problem, factors: Factors[Any], fits_hidden: bool
    ) -> list[Packed]:
        experts, memory = list(np.ndindex(*problem.weights.shape[:-2])), self._context.memory_bytes
        # Halved, since each matrix of a batch is on the device twice: as fitted, and again in the stacked batch.
        room = memory and max(2, (memory - size_bytes(problem)) // 2)
        size = batch_size_for(len(experts), self.working_bytes(path), memory_bytes=room)

        def fit(expert: tuple[int, ...], device: jax.Device) -> Matrix:
            with on_device(device) as sharding:
                own = jax.tree.map(lambda side: put(side[expert], sharding), factors)
            return self._fit(path, whole_problem(problem, expert), own, fits_hidden, device)

        if current_rehearsal():
            first = self._devices[0]
            return self._round(path, [fit(expert, first) for expert in experts[:size]], size, first)[:1] * len(experts)
        parts = []
        with ThreadPoolExecutor(len(self._devices)) as pool:
            for turn in batches(range(len(experts)), size * len(self._devices)):
                # This thread picks the experts out, as that involves every device. Each then rounds by itself.
                rounds = [
                    partial(self._round, path, [fit(experts[index], device) for index in batch], size, device)
                    for batch, device in zip(batches(turn, size), self._devices, strict=False)
                ]
                started = [pool.submit(each) for each in rounds[1:]]
                parts += rounds[0]()
                del rounds
                with phase("device"):
                    parts += [packed for each in started for packed in each.result()]
        return parts

    def _fit(
        self, path: LayerPath, problem: Problem, factors: Factors[Any], fits_hidden: bool, device: jax.Device
    ) -> Matrix:
        with on_device(device) as sharding:
            weights, fitted, held_out = jax.tree.map(lambda array: _copy_on(array, sharding), problem)
            target, input_factor = fit_matrix(weights, fitted, held_out, factors, fits_hidden=fits_hidden)
        return Matrix(layer_name(path), target, factors._replace(input=input_factor))

    def _round(self, path: LayerPath, matrices: list[Matrix], size: int, device: jax.Device) -> list[Packed]:
        _, signs, format = self._starts[path]

        def on_grid(matrices: list[Matrix], grid: NumberFormat) -> list[Packed]:
            results = round_on_device(matrices, size, signs, grid, self._method, self._context.warn)
            return to_host([pack_on_device(rounded, format=grid) for rounded in results])

        with on_device(device):
            if not isinstance(format, JoinedFormat):
                return on_grid(matrices, format)
            ((name, weights, factors),) = matrices
            parts = [
                on_grid([Matrix(name, *take_part(weights, factors, part=part))], grid)[0] for part, grid in format.parts
            ]
        return [self._starts[path].packed if current_rehearsal() else join_packed(parts, format)]
