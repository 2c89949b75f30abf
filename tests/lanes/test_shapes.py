"""Each lane's step is lowered and compiled from a model's config alone, on every mesh."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from lalamo.utils.sharding import LogicalAxis

from launcher_jobs.core.distill import Batch, Frozen, Master, initial_state, train_step
from launcher_jobs.core.grid import Grid
from launcher_jobs.core.mesh import device_sharding
from launcher_jobs.core.model import abstract_decoder, linear_layers
from launcher_jobs.core.packing import Signs
from launcher_jobs.core.rounding import feedback_matrix, round_with_feedback
from launcher_jobs.core.scoring import hidden_step, score_step
from launcher_jobs.core.sketch import empty_sums, sketch_step
from launcher_jobs.core.teacher import decode_step, empty_cache, target_step


def outputs(step, *arguments, **options):
    assert all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(arguments))
    step.lower(*arguments, **options).compile()
    return step.eval_shape(*arguments, **options)


@pytest.mark.parametrize("parallel", ["replicated", "data", "tensor", "fsdp"])
def test_model_steps(model, parallel):
    sharding = device_sharding(parallel)

    def shape(*sizes, dtype=jnp.int32, first=LogicalAxis.BATCH):
        axes = [first, *[None] * len(sizes)][: len(sizes)]
        return jax.ShapeDtypeStruct(sizes, dtype, sharding=sharding.resolve_sharding(axes))

    def matrix(*sizes):
        return shape(*sizes, dtype=jnp.float32, first=LogicalAxis.MATRIX)

    with jax.set_mesh(sharding.mesh):
        decoder = abstract_decoder(model.config.decoder_config, sharding)
        tokens, column, row = shape(4, 200), shape(4, 1), shape(4)
        sums = outputs(empty_sums, decoder)
        assert jax.tree.structure(outputs(sketch_step, decoder, sums, tokens, row, row, shape())) == jax.tree.structure(
            sums
        )
        cache = outputs(empty_cache, decoder, rows=4, capacity=200)
        assert outputs(decode_step, decoder, cache, column, column, top_k=8)[1].top_ids.shape == (4, 1, 8)
        hidden = outputs(hidden_step, decoder, tokens)
        assert outputs(score_step, decoder, decoder, hidden, hidden, tokens, row, row).kl.shape == ()

        masters, frozen = {}, {}
        for path, layer in linear_layers(decoder).items():
            rows, columns = layer.shape
            scales = matrix(rows, columns // 32)
            masters[path] = Master(matrix(rows, columns // 32, 32), scales)
            frozen[path] = Frozen(
                scales, scales, Signs(shape(rows, first=None), shape(columns, first=None)), Grid(), True
            )
        batch = Batch(tokens, row, outputs(target_step, decoder, tokens, top_k=8))
        assert (
            outputs(train_step, decoder, frozen, outputs(initial_state, masters), batch, matrix(), matrix())[1].shape
            == ()
        )


def test_rounding_steps():
    def shape(*sizes):
        return jax.ShapeDtypeStruct(sizes, jnp.float32)

    inputs, within, _ = outputs(feedback_matrix, shape(14336, 14336), shape(), block_size=32)
    rounded = outputs(
        round_with_feedback, shape(4096, 14336), inputs, shape(4096, 4096), within, grid=Grid(), candidates=8
    )
    assert rounded.codes.shape == (4096, 448, 32)


def test_a_lane_compiles_its_step_once(run_lane, imported, quantized, dataset, caplog):
    jax.clear_caches()
    # Outside a mesh, as a child with one device is.
    with jax.set_mesh(None), mock.patch("jax.devices", return_value=jax.devices()[:1]), jax.log_compiles():
        run_lane("yaqa.calibrate", model=imported, samples=12, tokens=96)
        run_lane("qad.train", model=quantized, data=dataset, steps=3)
    compiled = re.findall(r"Finished XLA compilation of jit\((\w+_step)\)", caplog.text)
    assert compiled == ["decode_step", "sketch_step", "train_step"]
