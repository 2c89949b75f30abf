"""Rehearsing a lane with JAX. JAX is imported only once the lane asks, as its own libraries may have to come first."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from ..lane import Context, Rehearsal

# The tuner compares the results of several kernels.
_TUNED_RESULTS = 2.5


class CompileError(Exception):
    pass


def _jax() -> Any:
    return import_module("jax")


@dataclass(frozen=True)
class _Program:
    # Keeps alive the object whose id is this program's key.
    traced: Any
    scratch_bytes: int
    # Of the donated arguments, what the results take over.
    reused_bytes: int
    # What XLA takes while it compiles on a card, to time the kernels for the largest matrix product.
    tuning_bytes: int
    output_shardings: list[Any]


_programs: dict[object, _Program] = {}


def _compile(traced: Any, shardings: tuple[Any, ...]) -> _Program:
    if (key := (id(traced.jaxpr), shardings)) not in _programs:
        compiled = traced.lower().compile()
        outputs = _jax().tree.leaves(compiled.output_shardings)
        memory, tuning = compiled.memory_analysis(), max(_tuning_bytes(traced.jaxpr.jaxpr), default=0)
        _programs[key] = _Program(traced, memory.temp_size_in_bytes, memory.alias_size_in_bytes, tuning, outputs)
    return _programs[key]


def _tuning_bytes(jaxpr: Any) -> Iterator[int]:
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            operands = sum(_device_bytes(each.aval) for each in equation.invars)
            yield operands + int(_TUNED_RESULTS * _device_bytes(equation.outvars[0].aval))
    for inner in import_module("jax.extend.core").subjaxprs(jaxpr):
        yield from _tuning_bytes(inner)


def _device_bytes(array: Any) -> int:
    sharding = getattr(array, "sharding", None)
    return math.prod(sharding.shard_shape(array.shape) if sharding else array.shape) * array.dtype.itemsize


class Counting(Rehearsal):
    """Without `compiles` no scratch memory is counted, so the peak is a lower bound, and is found much sooner."""

    def __init__(
        self,
        context: Context,
        devices: Callable[[], Sequence[Any]],
        origin: Callable[[Path], Any],
        *,
        compiles: bool,
        has_devices: bool,
    ) -> None:
        self.context, self.has_devices = context, has_devices
        self._devices, self._origin, self._compiles = devices, origin, compiles
        self._held: dict[int, weakref.finalize] = {}
        self._live = 0
        self._seen: set[int] = set()
        self.peak_bytes = 0
        # The step at which the peak is reached.
        self.peak_step: str | None = None
        self.flops = self.host_bytes = self.disk_bytes = 0.0
        self._array_type: Any = None

    @property
    def devices(self) -> Sequence[Any]:
        return self._devices()

    def origin(self, path: Path) -> Any:
        return self._origin(path)

    def needs(self, *, flops: float = 0, host_bytes: float = 0, disk_bytes: float = 0) -> None:
        self.flops += flops
        self.host_bytes += host_bytes
        self.disk_bytes += disk_bytes

    def hold(self, shape: tuple[int, ...], dtype: Any, sharding: Any = None, *, weak_type: bool = False) -> Any:
        jax = _jax()
        # JAX's own class takes no weak reference.
        self._array_type = self._array_type or type("Held", (jax.ShapeDtypeStruct,), {})
        sharding = sharding or jax.sharding.SingleDeviceSharding(self.devices[0])
        array = self._array_type(shape, jax.dtypes.canonicalize_dtype(dtype), sharding=sharding, weak_type=weak_type)
        size = _device_bytes(array)
        self._held[id(array)] = weakref.finalize(array, self._release, id(array), size)
        self._live += size
        self.peak_bytes = max(self.peak_bytes, self._live)
        return array

    def _reach(self, size: int, step: str) -> None:
        if size >= self.peak_bytes:
            self.peak_bytes, self.peak_step = size, step

    def _release(self, key: int, size: int) -> None:
        del self._held[key]
        self._live -= size

    def run(self, step: Any, /, *arguments: Any, **options: Any) -> Any:
        jax, name = _jax(), getattr(step, "__name__", "a step")
        arrays = [leaf for leaf in jax.tree.leaves((arguments, options)) if hasattr(leaf, "shape") and leaf.shape != ()]
        shardings = tuple(array.sharding for array in arrays if id(array) in self._held)
        mesh = next((each.mesh for each in shardings if hasattr(each, "mesh")), None) or jax.sharding.get_mesh()
        # With nothing to say where it runs, JAX would compile the step for the host.
        default = None if shardings or not mesh.empty else jax.sharding.SingleDeviceSharding(self.devices[0])

        def plain(leaf: Any) -> Any:
            """JAX's caches may keep what they are given, which must not keep an array counted."""
            if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
                return leaf
            sharding, weak_type = (leaf.sharding, leaf.weak_type) if id(leaf) in self._held else (default, False)
            dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
            return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=sharding, weak_type=weak_type)

        try:
            shapes, named = jax.tree.map(plain, (arguments, options))
            traced = step.trace(*shapes, **named)
            program = _compile(traced, (*shardings, mesh)) if self._compiles else None
        except Exception as error:
            raise CompileError(
                f"{name}: {str(error).strip().splitlines()[0] if str(error) else repr(error)}"
            ) from error

        _, dynamic = traced.args_info
        given = jax.tree.leaves((arguments, {key: options[key] for key in dynamic}))
        reusable = program.reused_bytes if program else math.inf
        if program and id(program) not in self._seen:
            self._seen.add(id(program))
            self._reach(self._live + program.tuning_bytes, name)
        for leaf, info in zip(given, jax.tree.leaves(traced.args_info), strict=True):
            if info.donated and id(leaf) in self._held and _device_bytes(leaf) <= reusable:
                reusable -= _device_bytes(leaf)
                self._held[id(leaf)]()

        def placed(index: int, result: Any) -> Any:
            sharding = result.sharding
            if sharding is not None and sharding.mesh.explicit_axes:
                return jax.NamedSharding(mesh, sharding.spec)
            if mesh.size > 1 and program:
                return program.output_shardings[index]
            return None if mesh.empty else jax.NamedSharding(mesh, jax.P())

        results, structure = jax.tree.flatten(traced.out_info)
        held = [
            self.hold(result.shape, result.dtype, placed(index, result), weak_type=result.weak_type)
            for index, result in enumerate(results)
        ]
        from_host = sum(_device_bytes(array) for array in arrays if not isinstance(array, self._array_type))
        self._reach(self._live + from_host + (program.scratch_bytes if program else 0), name)
        return jax.tree.unflatten(structure, held)
