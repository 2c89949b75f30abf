"""Measures a lane's peak device memory by tracing and compiling its jitted functions on shapes, without data."""

import math
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from ..base.frozen import frozen
from ..lane import Context, Origin, Rehearsal
from ..rules import xla_flags

# XLA's autotuner compares several kernels, and holds about this many copies of a matrix product's result.
_AUTOTUNER_RESULT_COPIES = 2.5


class CompileError(Exception):
    """A jitted function could not be traced or compiled."""


def is_autotuning() -> bool:
    """Whether XLA times kernels on the card while it compiles."""
    return xla_flags.parse(xla_flags.inline_file(os.environ.get("XLA_FLAGS", ""))).get("xla_gpu_autotune_level") != "0"


def _jax() -> ModuleType:
    """JAX is imported only once the lane needs it, because the lane's own libraries may have to be imported first."""
    return import_module("jax")


@frozen
class _CompiledFunction:
    """What XLA reports about the memory of one compiled function."""

    # The cache's key holds the `id` of this object's jaxpr, which stays unique only while the object lives.
    traced: object
    scratch_bytes: int
    # How much of the donated arguments' memory the results reuse.
    reused_bytes: int
    # What the autotuner takes while compiling on a real card, to time kernels for the largest matrix product.
    tuning_bytes: int
    output_shardings: list[object]


_compiled_functions: dict[object, _CompiledFunction] = {}


def _compile(traced: Any, shardings: tuple[object, ...]) -> _CompiledFunction:
    if (key := (id(traced.jaxpr), shardings)) not in _compiled_functions:
        compiled = traced.lower().compile()
        outputs = _jax().tree.leaves(compiled.output_shardings)
        memory, tuning = compiled.memory_analysis(), is_autotuning() * max(_tuning_bytes(traced.jaxpr.jaxpr), default=0)
        scratch, reused = memory.temp_size_in_bytes, memory.alias_size_in_bytes
        _compiled_functions[key] = _CompiledFunction(traced, scratch, reused, tuning, outputs)
    return _compiled_functions[key]


def _tuning_bytes(jaxpr: Any) -> Iterator[int]:
    """The autotuner's memory for each matrix product in a jaxpr, including those in nested jaxprs."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            operands = sum(_device_bytes(operand.aval) for operand in equation.invars)
            yield operands + int(_AUTOTUNER_RESULT_COPIES * _device_bytes(equation.outvars[0].aval))
    for inner in import_module("jax.extend.core").subjaxprs(jaxpr):
        yield from _tuning_bytes(inner)


def _device_bytes(array: Any) -> int:
    """The size of the part of an array that one device holds."""
    sharding = getattr(array, "sharding", None)
    return int(math.prod(sharding.shard_shape(array.shape) if sharding else array.shape) * array.dtype.itemsize)


class MeasuringRehearsal(Rehearsal):
    """The `Rehearsal` that lanes are given. It records their peak memory on one device.

    With `compiles` false, functions are only traced. That is much quicker, but leaves out their scratch memory, so the
    peak is a lower bound. `on_traced` gets each function as it is traced, with a key that tells programs apart.
    """

    def __init__(
        self,
        context: Context,
        devices: Callable[[], Sequence[object]],
        origin: Origin,
        *,
        compiles: bool,
        has_devices: bool,
        on_traced: Callable[[object, Any], None] | None = None,
    ) -> None:
        self._on_traced = on_traced
        self.context, self.has_devices = context, has_devices
        self._devices, self._origin, self._compiles = devices, origin, compiles
        # By the `id` of each live placeholder, the finalizer that stops counting it.
        self._held: dict[int, Callable[[], object]] = {}
        self._live_bytes = 0
        self._autotuned: set[int] = set()
        self.peak_bytes = 0
        # The name of the compiled function in which the peak is reached.
        self.peak_function: str | None = None
        self.flops = self.host_bytes = self.disk_bytes = 0.0
        self._placeholder_type: Any = None

    @property
    def devices(self) -> Sequence[object]:
        return self._devices()

    def origin(self, path: Path) -> object:
        return self._origin(path)

    def needs(self, *, flops: float = 0, host_bytes: float = 0, disk_bytes: float = 0) -> None:
        self.flops += flops
        self.host_bytes += host_bytes
        self.disk_bytes += disk_bytes

    def hold(
        self, shape: tuple[int, ...], dtype: object, sharding: object = None, *, weak_type: bool = False
    ) -> object:
        jax = _jax()
        # A subclass, because JAX's own class does not support weak references.
        self._placeholder_type = self._placeholder_type or type("Held", (jax.ShapeDtypeStruct,), {})
        sharding = sharding or jax.sharding.make_single_device_sharding(self.devices[0])
        dtype = jax.dtypes.canonicalize_dtype(dtype)
        array = self._placeholder_type(shape, dtype, sharding=sharding, weak_type=weak_type)
        size = _device_bytes(array)
        self._held[id(array)] = weakref.finalize(array, self._release, id(array), size)
        self._live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)
        return array

    def _record_peak(self, size: int, function_name: str) -> None:
        if size >= self.peak_bytes:
            self.peak_bytes, self.peak_function = size, function_name

    def _release(self, key: int, size: int) -> None:
        del self._held[key]
        self._live_bytes -= size

    def run(self, function: Any, /, *arguments: object, **options: object) -> object:
        jax, name = _jax(), getattr(function, "__name__", "a step")
        arrays = [leaf for leaf in jax.tree.leaves((arguments, options)) if hasattr(leaf, "shape") and leaf.shape != ()]
        shardings = tuple(array.sharding for array in arrays if id(array) in self._held)
        meshes = (sharding.mesh for sharding in shardings if hasattr(sharding, "mesh"))
        mesh = next(meshes, None) or jax.sharding.get_mesh()
        # If no argument has a sharding and there is no mesh, JAX would compile the function for the host.
        default = None if shardings or not mesh.empty else jax.sharding.make_single_device_sharding(self.devices[0])

        def as_shape(leaf: Any) -> object:
            """A fresh shape for an array. JAX's caches keep their arguments, and would keep a placeholder counted."""
            if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
                return leaf
            sharding, weak_type = (leaf.sharding, leaf.weak_type) if id(leaf) in self._held else (default, False)
            dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
            return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=sharding, weak_type=weak_type)

        try:
            shapes, named = jax.tree.map(as_shape, (arguments, options))
            traced = function.trace(*shapes, **named)
            if self._on_traced:
                self._on_traced((id(traced.jaxpr), shardings, mesh), traced)
            compiled = _compile(traced, (*shardings, mesh)) if self._compiles else None
        except Exception as error:
            reason = str(error).strip().splitlines()[0] if str(error) else repr(error)
            raise CompileError(f"{name}: {reason}") from error

        _, dynamic = traced.args_info
        leaves = jax.tree.leaves((arguments, {key: options[key] for key in dynamic}))
        reusable = compiled.reused_bytes if compiled else math.inf
        if compiled and id(compiled) not in self._autotuned:
            self._autotuned.add(id(compiled))
            self._record_peak(self._live_bytes + compiled.tuning_bytes, name)
        # A donated argument stops counting if a result takes over its memory.
        for leaf, info in zip(leaves, jax.tree.leaves(traced.args_info), strict=True):
            if info.donated and id(leaf) in self._held and _device_bytes(leaf) <= reusable:
                reusable -= _device_bytes(leaf)
                self._held[id(leaf)]()

        def result_sharding(index: int, result: Any) -> object:
            sharding = result.sharding
            if sharding is not None and sharding.mesh.explicit_axes:
                return jax.NamedSharding(mesh, sharding.spec)
            if mesh.size > 1 and compiled:
                return compiled.output_shardings[index]
            return None if mesh.empty else jax.NamedSharding(mesh, jax.P())

        results, structure = jax.tree.flatten(traced.out_info)
        held = [
            self.hold(result.shape, result.dtype, result_sharding(index, result), weak_type=result.weak_type)
            for index, result in enumerate(results)
        ]
        # Arguments that are not placeholders are host arrays, which are copied to the device for the call.
        from_host = sum(_device_bytes(array) for array in arrays if not isinstance(array, self._placeholder_type))
        self._record_peak(self._live_bytes + from_host + (compiled.scratch_bytes if compiled else 0), name)
        return jax.tree.unflatten(structure, held)
