"""Times the phases that a lane cannot mark by itself: imports, the start of JAX's devices, and compilation."""

import sys
import threading
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any

from ..base.phases import COMPILE, START, phase

# JAX reports each of these as a scalar when it begins, and as a duration when it ends.
_COMPILE_EVENTS = frozenset(
    f"/jax/core/compile/{stage}_duration" for stage in ("jaxpr_trace", "jaxpr_to_mlir_module", "backend_compile")
)


def time_imports_and_compilation() -> None:
    """Lanes import their libraries only once they run, so the start of a task is not one stretch of time."""
    _ImportTimer().install()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class _ImportTimer:
    """Wraps the function through which both `import` and `import_module` load a module, or wait for one."""

    def __init__(self) -> None:
        self._bootstrap: Any = import_module("importlib._bootstrap")
        self._find_and_load = self._bootstrap._find_and_load
        self._times_jax = False

    def install(self) -> None:
        self._bootstrap._find_and_load = self._timed

    def _timed(self, *arguments: object) -> object:
        if not _is_main_thread():
            return self._find_and_load(*arguments)
        # Nested imports go straight through, which keeps them quick and their tracebacks plain.
        self._bootstrap._find_and_load = self._find_and_load
        try:
            with phase(START):
                return self._find_and_load(*arguments)
        finally:
            self.install()
            if not self._times_jax and hasattr(sys.modules.get("jax"), "monitoring"):
                self._times_jax = True
                _time_jax()


def _time_jax() -> None:
    # The stages nest, as when tracing one function traces another.
    stages: list[AbstractContextManager[None]] = []

    def begin(event: str, *_: object, **__: object) -> None:
        if event in _COMPILE_EVENTS and _is_main_thread():
            stages.append(phase(COMPILE))
            stages[-1].__enter__()

    def end(event: str, *_: object, **__: object) -> None:
        if event in _COMPILE_EVENTS and _is_main_thread() and stages:
            stages.pop().__exit__(None, None, None)

    monitoring = sys.modules["jax"].monitoring
    monitoring.register_scalar_listener(begin)
    monitoring.register_event_duration_secs_listener(end)
    bridge: Any = sys.modules["jax._src.xla_bridge"]
    bridge.backends = phase(START)(bridge.backends)
    # JAX reports nothing while a call waits for a program that another thread is lowering or compiling.
    for module, name in (("pjit", "_resolve_and_lower"), ("interpreters.pxla", "MeshComputation.compile")):
        _time_as_compiling(sys.modules.get(f"jax._src.{module}"), name)


def _time_as_compiling(owner: object, dotted_name: str) -> None:
    """These names are private to JAX. In a version without them, such waits are counted as other time."""
    *parents, name = dotted_name.split(".")
    for parent in parents:
        owner = getattr(owner, parent, None)
    if function := getattr(owner, name, None):
        setattr(owner, name, phase(COMPILE)(function))
