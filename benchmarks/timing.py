"""Timing compiled work."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any
from unittest import mock

import jax

from launcher_jobs.runtime.compiled import CompiledFunction


def seconds(function: Callable[[], Any]) -> float:
    started = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - started


@contextmanager
def profile(*modules: ModuleType) -> Iterator[None]:
    """Prints the time in each compiled function of these modules. It waits for each, so the sum is too high."""
    totals = Counter[str]()

    def timed(name: str, step: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            started = time.perf_counter()
            result = jax.block_until_ready(step(*arguments, **options))
            totals[name] += 1000 * (time.perf_counter() - started)  # type: ignore[assignment]
            return result

        return call

    with ExitStack() as stack:
        for module in modules:
            for name in [name for name, value in vars(module).items() if isinstance(value, CompiledFunction)]:
                stack.enter_context(mock.patch.object(module, name, timed(name, getattr(module, name))))
        yield
    print("   ", ", ".join(f"{name} {total:.0f} ms" for name, total in totals.most_common()))
