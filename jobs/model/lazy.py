"""Arrays that stay on disk until they are used, and functions of them that are computed only then.

lalamo's loaders and exporters are written for arrays in memory. `defer` traces one on shapes, and gives each result as
a `LazyArray` that runs just its own part of the trace. Most of that only rearranges values, which numpy does with views
and without compiling anything.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, cast

import jax
import numpy as np
from jax.extend.core import Literal
from numpy.typing import DTypeLike

from ..runtime.mesh import on_host


@dataclass(frozen=True, eq=False)
class LazyArray:
    """Stands in for an array in a model. `np.asarray` reads it anew each time, and the result may be read-only."""

    shape: tuple[int, ...]
    dtype: np.dtype
    # Gives the array in consecutive parts of its first axis, so that a fused matrix can be written without joining it.
    parts: Callable[[], Iterator[np.ndarray]]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        parts = list(self.parts())
        return np.asarray(parts[0] if len(parts) == 1 else np.concatenate(parts), dtype, copy=copy)


def in_memory[Tree](tree: Tree) -> Tree:
    """The same tree with each `LazyArray` read into a JAX array on the host, as lalamo's own methods need it."""

    def read(leaf: object) -> object:
        if not isinstance(leaf, LazyArray):
            return leaf
        return jax.device_put(np.array(leaf), host.make_sharding((None,) * leaf.ndim))

    with on_host() as host:
        return cast(Tree, jax.tree.map(read, tree))


def defer(jitted: Any, *arguments: object, **static: object) -> Any:
    """What a jitted function would return, with a `LazyArray` for each array. Nothing is compiled or read yet."""
    leaves = jax.tree.leaves(arguments)
    with on_host() as host:

        def shape_of(leaf: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=host.make_sharding((None,) * leaf.ndim))

        traced = jitted.trace(*jax.tree.map(shape_of, arguments), **static)
    trace = _Trace(traced.jaxpr, leaves)
    shapes, structure = jax.tree.flatten(traced.out_info)
    results = [
        LazyArray(tuple(shape.shape), np.dtype(shape.dtype), partial(trace.parts, variable))
        for shape, variable in zip(shapes, traced.jaxpr.jaxpr.outvars, strict=True)
    ]
    return jax.tree.unflatten(structure, results)


class _Trace:
    """A jaxpr with its arguments, of which any one variable can be computed alone."""

    def __init__(self, closed: Any, arguments: Sequence[object]) -> None:
        jaxpr = closed.jaxpr
        self._given = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))
        self._equations = {variable: equation for equation in jaxpr.eqns for variable in equation.outvars}

    def parts(self, variable: Any) -> Iterator[np.ndarray]:
        equation = None if isinstance(variable, Literal) else self._equations.get(variable)
        if equation is None:
            given = None if isinstance(variable, Literal) else self._given[variable]
            yield from given.parts() if isinstance(given, LazyArray) else [self.value(variable)]
        elif equation.primitive.name in _IDENTITIES:
            yield from self.parts(equation.invars[equation.outvars.index(variable)])
        elif equation.primitive.name == "concatenate" and equation.params["dimension"] == 0:
            for operand in equation.invars:
                yield from self.parts(operand)
        else:
            yield self.value(variable)

    def value(self, variable: Any) -> np.ndarray:
        """Nothing is kept between variables, so that each intermediate array is freed as soon as it has been used."""
        if isinstance(variable, Literal):
            return np.asarray(variable.val, cast(Any, variable.aval).dtype)
        if variable in self._given:
            return np.asarray(self._given[variable])
        equation = self._equations[variable]
        name, position = equation.primitive.name, equation.outvars.index(variable)
        if name in _IDENTITIES:
            return self.value(equation.invars[position])
        if name == "jit":
            inner = equation.params["jaxpr"]
            operands = [
                LazyArray(each.aval.shape, each.aval.dtype, partial(self.parts, each)) for each in equation.invars
            ]
            return _Trace(inner, operands).value(inner.jaxpr.outvars[position])
        values = [self.value(operand) for operand in equation.invars]
        if name in _IN_NUMPY:
            return np.asarray(_IN_NUMPY[name](*values, **equation.params), variable.aval.dtype)
        with on_host() as host:
            arrays = [jax.device_put(each, host.make_sharding((None,) * each.ndim)) for each in values]
            result = equation.primitive.bind(*arrays, **equation.params)
        return np.asarray(result[position] if equation.primitive.multiple_results else result)


def _broadcast(array: np.ndarray, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: object) -> object:
    sizes = dict(zip(broadcast_dimensions, array.shape, strict=True))
    return np.broadcast_to(array.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _iota(*, shape: Sequence[int], dimension: int, **_: object) -> object:
    return _broadcast(np.arange(shape[dimension]), shape=shape, broadcast_dimensions=[dimension])


def _pad(array: np.ndarray, value: np.ndarray, *, padding_config: Sequence[tuple[int, int, int]]) -> object:
    assert not any(between for _, _, between in padding_config), "padding between elements is not supported"
    widths = [(before, after) for before, after, _ in padding_config]
    return np.pad(array, widths, constant_values=value) if np.any(widths) else array


def _reshape(array: np.ndarray, *, new_sizes: Sequence[int], dimensions: Sequence[int] | None, **_: object) -> object:
    return (array if dimensions is None else array.transpose(dimensions)).reshape(new_sizes)


def _slice(
    array: np.ndarray, *, start_indices: Sequence[int], limit_indices: Sequence[int], strides: Sequence[int] | None
) -> object:
    return array[tuple(map(slice, start_indices, limit_indices, strides or [1] * array.ndim))]


def _sum(array: np.ndarray, *, axes: Sequence[int], **_: object) -> object:
    """Packing sums over an axis of two values, where adding slices is many times quicker than `np.sum`."""
    for axis in sorted(axes, reverse=True):
        first, *others = np.moveaxis(array, axis, 0)
        array = reduce(np.add, others, first)
    return array


# On the host there is one device, so these change nothing.
_IDENTITIES = {"device_put", "reshard", "sharding_constraint", "copy"}

# The primitives that numpy computes. JAX compiles and runs any other. The caller casts each result to its dtype.
_IN_NUMPY: dict[str, Callable[..., object]] = {
    "add": np.add,
    "and": np.bitwise_and,
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *arrays, dimension: np.concatenate(arrays, dimension),
    "convert_element_type": lambda array, **_: array,
    "iota": _iota,
    "mul": lambda left, right, **_: left * right,
    "pad": _pad,
    "reduce_sum": _sum,
    "reshape": _reshape,
    "shift_left": np.left_shift,
    "shift_right_logical": lambda array, bits: array.view(f"u{array.itemsize}") >> bits.view(f"u{bits.itemsize}"),
    "slice": _slice,
    "squeeze": lambda array, dimensions: array.squeeze(tuple(dimensions)),
    "stack": lambda *arrays, axis: np.stack(arrays, axis),
    "transpose": lambda array, permutation: array.transpose(permutation),
}
