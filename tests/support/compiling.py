"""Seeing which functions JAX compiles."""

from contextlib import contextmanager

import jax


@contextmanager
def compilations():
    names = []

    def note(event, _seconds, fun_name="", **_):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(fun_name.removeprefix("jit(").removesuffix(")"))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
