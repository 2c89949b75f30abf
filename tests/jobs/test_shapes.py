"""Each lane's steps are lowered and compiled from a model's config alone. test_check.py has other meshes."""

import re
from collections import Counter
from unittest import mock

import jax
import jax.numpy as jnp
from lalamo.utils.sharding import LogicalAxis

from launcher_jobs.core import distill, forward, quantizer, scoring, sketch, teacher
from launcher_jobs.core.grid import Grid, Rounded
from launcher_jobs.core.masters import Rates, initial_master
from launcher_jobs.core.mesh import device_sharding, on_device
from launcher_jobs.core.model import abstract_decoder, linear_layers
from launcher_jobs.core.rotation import Signs


def outputs(step, *arguments, **options):
    assert all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(arguments))
    step.lower(*arguments, **options).compile()
    return step.eval_shape(*arguments, **options)


def test_model_steps(model):
    sharding = device_sharding("fsdp")

    def shape(*sizes, dtype=jnp.int32, first=LogicalAxis.BATCH):
        axes = [first, *[None] * len(sizes)][: len(sizes)]
        return jax.ShapeDtypeStruct(sizes, dtype, sharding=sharding.resolve_sharding(axes))

    def matrix(*sizes, dtype=jnp.uint8):
        return shape(*sizes, dtype=dtype, first=LogicalAxis.MATRIX)

    with jax.set_mesh(sharding.mesh):
        ends, (block, *_) = forward.Network.of(abstract_decoder(model.config.decoder_config, sharding))
        tokens, column, row, number = shape(4, 200), shape(4, 1), shape(4), shape(dtype=jnp.float32)
        carry = outputs(forward.block_step, block, outputs(forward.embed_step, ends, tokens)[0], None)
        gradient = outputs(sketch.fisher_step, ends, carry, row, row, shape(), labels="signs")
        sums = outputs(sketch.empty_sums, block, widest_output=128)
        for kind in (sketch.Pass.GRADIENTS, sketch.Pass.WEIGHTED_OUTPUTS):
            assert outputs(sketch.sketch_step, block, carry, None, gradient, sums, row, kind=kind) == (gradient, sums)
        cache, hidden = outputs(teacher.empty_cache, block, rows=4, capacity=200), shape(4, 1, 64, dtype=jnp.float32)
        assert outputs(teacher.decode_step, block, hidden, column, None, cache, None)[1] == cache
        assert outputs(scoring.score_step, ends, ends, carry.hidden, carry.hidden, tokens, row, row).kl.shape == ()

        masters, fixed, rates = {}, {}, Rates(1, 1, 1, 1)
        for path, layer in linear_layers(block.module).items():
            (rows, columns), path = layer.shape, (*path, ".weights")
            groups = rows, columns // 32
            rounded = Rounded(matrix(*groups, 32), matrix(*groups, dtype=jnp.float32), matrix(*groups))
            signs, seed = Signs(shape(rows, first=None), shape(columns, first=None)), shape(3, first=None)
            masters[path], fixed[path] = initial_master.eval_shape(rounded, signs, seed, grid=Grid(), rates=rates)
        batch = distill.Batch(tokens, row, outputs(teacher.target_step, ends, carry.hidden, top_k=8))
        assert outputs(distill.loss_step, ends, carry, batch, number)[1] == gradient
        arrays, state = outputs(distill.dense_step, masters, fixed), outputs(distill.initial_state, masters)
        totals = outputs(distill.empty_gradients, arrays)
        assert outputs(distill.gradient_step, block, arrays, carry, None, gradient, totals) == (gradient, totals)
        assert outputs(distill.update_step, state, fixed, totals, Rates(*[number] * 4))[0].masters == state.masters


def test_rounding_steps():
    def shape(*sizes):
        return jax.ShapeDtypeStruct(sizes, jnp.float32)

    def feedback(size, block_size):
        triangle = shape(size * (size + 1) // 2)
        one = outputs(quantizer.factor_step, triangle, shape(size), shape(), block_size=block_size, reorder=True)
        return jax.tree.map(lambda array: jax.ShapeDtypeStruct((2, *array.shape), array.dtype), one)

    with on_device(jax.devices()[0]):
        given = shape(2, 4096, 14336), Signs(shape(4096), shape(14336)), feedback(14336, 32), feedback(4096, 1)
        assert outputs(quantizer.round_step, *given, grid=Grid(), candidates=16).codes.shape == (2, 4096, 448, 32)


def test_layers_of_one_kind_compile_once(run_lane, imported, quantized, dataset, caplog):
    jax.clear_caches()
    # Outside a mesh, as a child with one device is.
    with jax.set_mesh(None), mock.patch("jax.devices", return_value=jax.devices()[:1]), jax.log_compiles():
        run_lane("yaqa.calibrate", model=imported, samples=12, tokens=96)
        run_lane("qad.train", model=quantized, data=dataset, steps=3)
    compiled = Counter(re.findall(r"Finished XLA compilation of jit\((\w+_step)\)", caplog.text))
    # The last norm is a block too.
    assert [compiled[f"{name}_step"] for name in ("sketch", "decode", "gradient", "update", "loss")] == [1, 2, 2, 2, 1]
