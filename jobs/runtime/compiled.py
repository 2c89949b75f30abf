"""Compiled functions: `jax.jit`, made aware of rehearsals.

A rehearsal runs a lane's code on shapes instead of arrays, to find out whether it compiles and how much memory it
needs. There a compiled function is compiled and its memory is counted, but it is not executed.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, update_wrapper
from typing import Any, Protocol, cast

import jax
import numpy as np
from numpy.typing import DTypeLike

from launcher.lane import Rehearsal, phase

_rehearsal: ContextVar[Rehearsal | None] = ContextVar("rehearsal", default=None)

current_rehearsal = _rehearsal.get


@contextmanager
def rehearsing(rehearsal: Rehearsal) -> Iterator[None]:
    """Inside this block, compiled functions and transfers to the devices go to the rehearsal."""
    token = _rehearsal.set(rehearsal)
    try:
        yield
    finally:
        _rehearsal.reset(token)


def placeholder_array(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """A host array of ones with this shape that takes no memory, for compiling without data."""
    return np.broadcast_to(np.ones((), dtype), shape)


def array_sizes(tree: object) -> list[int]:
    """The bytes that each of a tree's arrays takes, or would take if it is a placeholder."""
    return [leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree)]


def size_bytes(tree: object) -> int:
    return sum(array_sizes(tree))


def bytes_per_device(tree: object) -> int:
    """The bytes that each device holds of a tree of arrays that are on the devices."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)


def entry_count(tree: object) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


class CompiledFunction[**Arguments, Result]:
    """Called like the function that it wraps. `jitted` is JAX's own object, with `lower` and `eval_shape`."""

    def __init__(self, function: Callable[Arguments, Result], **jit_options: Any) -> None:
        self.jitted = jax.jit(function, **jit_options)
        update_wrapper(self, function)

    def __call__(self, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        call = partial(rehearsal.run, self.jitted) if (rehearsal := current_rehearsal()) else self.jitted
        # A call waits for the device when many others are already queued there.
        with phase("device"):
            return cast(Result, call(*arguments, **options))


class _Decorator(Protocol):
    def __call__[**Args, Result](self, function: Callable[Args, Result], /) -> CompiledFunction[Args, Result]: ...


def compiled(**jit_options: Any) -> _Decorator:
    """Use this in place of `jax.jit` for everything that runs on the devices, so that it can be rehearsed."""
    return cast(_Decorator, partial(CompiledFunction, **jit_options))


def compiled_algebra(**jit_options: object) -> _Decorator:
    """`compiled` for float32 linear algebra, with XLA's Triton matrix products turned off.

    Autotuning those takes twenty times as long as the rest of the compilation, and makes nothing faster.
    """
    return compiled(compiler_options={"xla_gpu_enable_triton_gemm": False}, **jit_options)
