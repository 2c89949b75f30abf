"""Each lane's compiled functions are built from a model's config alone. test_check.py has other meshes."""

import re
from collections import Counter
from unittest import mock

import jax
import jax.numpy as jnp
from lalamo.utils.sharding import LogicalAxis

from launcher_jobs.distill import updates
from launcher_jobs.distill.master_weights import Rates
from launcher_jobs.formats import NumberFormat
from launcher_jobs.model import decoding, forward, scoring, targets
from launcher_jobs.model.caches import KeysAndValues
from launcher_jobs.model.layers import linear_layers
from launcher_jobs.model.loading import abstract_decoder
from launcher_jobs.quant import quantizer
from launcher_jobs.quant.packing import Packed
from launcher_jobs.quant.rotation import Signs
from launcher_jobs.runtime.mesh import device_sharding, on_device
from launcher_jobs.sketch import fisher
from launcher_jobs.sketch.blocks import OutputLimits


def outputs(function, *arguments, **options):
    assert all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(arguments))
    function.jitted.lower(*arguments, **options).compile()
    return function.jitted.eval_shape(*arguments, **options)


def test_model_steps(model):
    sharding = device_sharding("fsdp")

    def shape(*sizes, dtype=jnp.int32, first=LogicalAxis.BATCH):
        axes = [first, *[None] * len(sizes)][: len(sizes)]
        return jax.ShapeDtypeStruct(sizes, dtype, sharding=sharding.resolve_sharding(axes))

    def matrix(*sizes, dtype=jnp.uint8):
        return shape(*sizes, dtype=dtype, first=LogicalAxis.MATRIX)

    with jax.set_mesh(sharding.mesh):
        embeddings, (block, *_) = forward.Network.of(abstract_decoder(model.config.decoder_config, sharding))
        tokens, row, number = shape(4, 200), shape(4), shape(dtype=jnp.float32)
        activations = outputs(forward.run_block, block, outputs(forward.embed_tokens, embeddings, tokens)[0], None)
        gradient = outputs(fisher.fisher_gradient, embeddings, activations, row, row, shape(), labels="signs")
        sums = outputs(fisher.empty_sums, block, limits=OutputLimits(128))
        for kind in (fisher.Pass.BALANCED, fisher.Pass.GRADIENTS, fisher.Pass.WEIGHTED_OUTPUTS):
            assert outputs(fisher.sketch_block, block, (activations, None), gradient, sums, row, kind=kind) == (
                gradient,
                sums,
            )
        cache = [KeysAndValues(*[shape(4, 2, 256, 16, dtype=jnp.float32)] * 2)]
        hidden = shape(4, 1, 64, dtype=jnp.float32)
        cache = outputs(decoding.run_stage, [block], hidden, [None], row, cache, {})[1]
        assert outputs(decoding.run_stage, [block], hidden, [None], row, cache, {})[1] == cache
        assert (
            outputs(scoring.token_scores, [embeddings] * 2, [activations.hidden] * 2, tokens).kl.shape == tokens.shape
        )

        starts = {}
        for path, layer in linear_layers(block.module).items():
            (rows, columns), path = layer.shape, (*path, ".weights")
            scales = matrix(rows, columns // 32, dtype=jnp.bfloat16)
            packed = Packed(matrix(rows, columns // 2), scales, matrix(rows, columns // 64))
            signs, seed = Signs(shape(rows, first=None), shape(columns, first=None)), shape(3, first=None)
            starts[path] = updates.PlacedMatrix(packed, signs, seed, NumberFormat())
        state, fixed = outputs(updates.initial_state, starts, rates=Rates(1, 1, 1, 1))
        batch = updates.Batch(tokens, row, outputs(targets.top_k_targets, embeddings, activations.hidden, top_k=8))
        assert outputs(updates.loss_and_gradient, embeddings, activations, batch, number)[1] == gradient
        arrays = outputs(updates.block_weights, state.masters, fixed)
        totals = outputs(updates.empty_gradients, arrays)
        assert outputs(updates.add_gradients, block, arrays, (activations, None), gradient, totals) == (
            gradient,
            totals,
        )
        assert outputs(updates.update_block, state, fixed, totals, Rates(*[number] * 4))[0].masters == state.masters


def test_rounding_steps():
    def shape(*sizes):
        return jax.ShapeDtypeStruct(sizes, jnp.float32)

    def feedback(size, block_size):
        triangle = shape(size * (size + 1) // 2)
        one = outputs(quantizer.factorize, triangle, shape(size), shape(), block_size=block_size, reorder=True)
        return jax.tree.map(lambda array: jax.ShapeDtypeStruct((2, *array.shape), array.dtype), one)

    with on_device(jax.devices()[0]):
        given = (shape(2, 4096, 14336), feedback(14336, 32), feedback(4096, 1)), Signs(shape(4096), shape(14336))
        assert outputs(quantizer.round_batch, *given, format=NumberFormat(), candidates=16).codes.shape == (
            2,
            4096,
            448,
            32,
        )


def test_layers_of_one_kind_compile_once(run_lane, imported, quantized, dataset, caplog):
    jax.clear_caches()
    # Outside a mesh, as a child with one device is.
    with jax.set_mesh(None), mock.patch("jax.devices", return_value=jax.devices()[:1]), jax.log_compiles():
        run_lane("yaqa.calibrate", model=imported, samples=12, tokens=96)
        run_lane("qad.train", model=quantized, data=dataset, steps=3)
    compiled = Counter(re.findall(r"Finished XLA compilation of jit\((\w+)\)", caplog.text))
    names = "sketch_block", "prefill_layer", "add_gradients", "update_block", "loss_and_gradient"
    # The last norm is a block too.
    assert [compiled[name] for name in names] == [1, 1, 2, 2, 1]
