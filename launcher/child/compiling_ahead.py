"""Compiles a lane's functions on idle cores before it calls them.

A rehearsal finds the functions. JAX keeps what it has traced and compiled, and a call that needs a program which is
still being compiled waits for it. So the lane needs no handle on any of this.
"""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any

from .rehearsal import is_autotuning

_LEAST_CORES = 4
_MOST_THREADS = 8
# The lane's thread takes Python's lock again after each call to the card. The usual wait of 5 ms would starve the card.
_SWITCH_SECONDS = 0.0002


def can_compile_ahead() -> bool:
    """Not with the autotuner on: its trial runs would take memory and time from the lane, and be mistimed."""
    return len(os.sched_getaffinity(0)) >= _LEAST_CORES and not is_autotuning()


class _Ended(BaseException):
    """Ends the rehearsal in the background, past any handler of the lane's."""


class CompilerPool:
    """Call `close` before the process ends, since XLA crashes if it is still compiling then."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0))))
        # The traced functions are kept, so that the `id` in each key stays unique.
        self._started: dict[object, object] = {}
        self._rehearser: threading.Thread | None = None
        self._is_ending = False
        self._usual_switch_seconds = sys.getswitchinterval()

    def compile(self, key: object, traced: Any) -> None:
        """Starts compiling a traced function. If that fails, the lane's own call will fail and report it."""
        if self._is_ending:
            raise _Ended
        if key in self._started:
            return
        self._started[key], jax = traced, import_module("jax")
        mesh = jax.sharding.get_mesh()

        def work() -> None:
            # JAX's caches are keyed by the current mesh, which belongs to the thread.
            with jax.set_mesh(None if mesh.empty else mesh):
                traced.lower().compile()

        self._pool.submit(work)

    def rehearse_in_background(self, rehearse: Callable[[], object]) -> None:
        """`rehearse` is to call `compile` with each function."""

        def work() -> None:
            try:
                rehearse()
            except _Ended:
                pass
            except Exception as error:
                print(f"the remaining functions will be compiled as they are called, because of {error!r}")

        if self._rehearser is None:
            sys.setswitchinterval(_SWITCH_SECONDS)
            self._rehearser = threading.Thread(target=work)
            self._rehearser.start()

    def close(self, *, finishes: bool = False) -> None:
        """Drops the work that has not begun, unless it `finishes` all of it."""
        self._is_ending = not finishes
        if self._rehearser is not None:
            self._rehearser.join()
        self._pool.shutdown(cancel_futures=not finishes)
        sys.setswitchinterval(self._usual_switch_seconds)
