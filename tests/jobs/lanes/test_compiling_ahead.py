"""What a lane's rehearsal compiles in the background is what its run goes on to call."""

from contextlib import contextmanager
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

from launcher.child.compiling_ahead import CompilerPool
from launcher.child.ladder import LadderSearch
from launcher.lane import Context
from launcher.plugins import load_lane
from launcher_jobs.runtime.mesh import on_host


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


def test_the_run_compiles_nothing_again(run_lane, model, texts, tmp_path, monkeypatch):
    one = jax.devices()[:1]
    monkeypatch.setattr(jax, "local_devices", lambda **_: one)
    monkeypatch.setattr(jax, "devices", lambda *_: one)
    # A rehearsal takes the weights to be stored in the dtype of the activations.
    with on_host():
        replace(model, decoder=model.decoder.astype(jnp.float32)).save(imported := tmp_path / "float32")
    # No other test has these shapes or this format, so none has compiled these programs.
    given = {"model": imported, "data": texts / "train.txt", "samples": 6, "tokens": 23, "batch_size": 3}
    given |= {"within_groups": False, "symmetric": True, "sketch": "ldlq"}
    lane, pool = load_lane("yaqa.quantize"), CompilerPool()
    settings, context = lane.prepare(lane.settings(**given)), Context(output=tmp_path)
    search = LadderSearch(lane=lane, settings=settings, context=context, devices=jax.devices, pool=pool)
    with jax.set_mesh(None):
        with compilations() as ahead:
            pool.rehearse_in_background(lambda: search.start_compiling({}))
            pool.close(finishes=True)
        with compilations() as later:
            run_lane("yaqa.quantize", **given)
    assert {"run_block", "sketch_block", "round_batch"} <= set(ahead)
    # JAX compiles `stage` to copy a host value to a device.
    assert set(later) <= {"stage"}


@pytest.mark.parametrize("error", [None, ValueError("no shapes")])
def test_a_rehearsal_in_the_background_never_fails_or_outlives_the_lane(capsys, error):
    pool, traced = CompilerPool(), jax.jit(lambda value: value + 1).trace(1.0)

    def rehearse():
        while error is None:
            pool.compile("endless", traced)
        raise error

    pool.rehearse_in_background(rehearse)
    pool.close()
    assert ("no shapes" in capsys.readouterr().out) == (error is not None)
