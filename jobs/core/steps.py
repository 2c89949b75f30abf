"""Compiled steps. In a rehearsal the same code runs with no arrays: each step is compiled, counted and not run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, update_wrapper
from typing import Any

import jax
import numpy as np

from launcher.lane import Rehearsal

_rehearsal: ContextVar[Rehearsal | None] = ContextVar("rehearsal", default=None)

current_rehearsal = _rehearsal.get


@contextmanager
def rehearsing(rehearsal: Rehearsal) -> Iterator[None]:
    token = _rehearsal.set(rehearsal)
    try:
        yield
    finally:
        _rehearsal.reset(token)


def hollow(shape: tuple[int, ...], dtype: Any) -> Any:
    """Ones that take no memory, in place of a host array."""
    return np.broadcast_to(np.ones((), dtype), shape)


class _Step:
    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self._jitted = jax.jit(function, **options)
        update_wrapper(self, function)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jitted, name)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if rehearsal := current_rehearsal():
            return rehearsal.run(self._jitted, *arguments, **options)
        return self._jitted(*arguments, **options)


def step(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`jax.jit`, for whatever runs on the devices."""
    return partial(_Step, **options)


def algebra_step(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """For float32 products. Tuning Triton's takes twenty times as long as all else to compile, and gains nothing."""
    return step(compiler_options={"xla_gpu_enable_triton_gemm": False}, **options)
