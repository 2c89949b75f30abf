"""Routed experts, against lalamo's own mixture and against sums over every expert and token."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from balanced_sketch import balanced_factors
from random_model import write_gpt_oss_config
from stock import assert_close

from launcher.lane import Context
from launcher_jobs.distill.moments import add_moments, empty_moments, record_inputs
from launcher_jobs.model.experts import active_parameters
from launcher_jobs.model.forward import Activations, forward_config, keychain, run_block
from launcher_jobs.model.halves import split_layer
from launcher_jobs.model.layers import linear_layers
from launcher_jobs.model.loading import PlaceholderModel, placeholder_model
from launcher_jobs.model.placement import on_devices
from launcher_jobs.runtime.mesh import device_sharding, on_host, put_batch, to_host
from launcher_jobs.sketch import fisher
from launcher_jobs.sketch.blocks import OutputLimits, split_outputs
from launcher_jobs.sketch.fisher import Pass

pytestmark = pytest.mark.slow

EXPERTS, ACTIVE, WIDTH = 16, 2, 64
ROWS, TOKENS = 8, 40
LENGTHS = np.int32([40, 23, 0, 40, 2, 40, 31, 40])
# One expert gets nearly every token, which takes several tiles, and one gets none.
CROWDED, IDLE = 11, 2
UP, DOWN = ((".mlp", ".experts", name, ".weights") for name in (".up_projection", ".down_projection"))


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


HIDDEN, GRADIENT = normal(0, ROWS, TOKENS, WIDTH), normal(1, ROWS, TOKENS, WIDTH)
COUNTED = np.arange(TOKENS) < LENGTHS[:, None] - 1
GRADIENT *= COUNTED[..., None]


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    sizes = {"vocabulary": 64, "hidden": WIDTH, "mlp": 64, "layers": 1, "heads": 2, "groups": 1}
    folder = write_gpt_oss_config(tmp_path_factory.mktemp("experts") / "model", **sizes, experts=EXPERTS, active=ACTIVE)
    shapes = placeholder_model(folder).decoder
    made = jax.tree.map(lambda leaf: normal(leaf.size, *leaf.shape) / (1 if leaf.ndim == 1 else 6), shapes)
    biases = normal(2, EXPERTS)
    biases[[CROWDED, IDLE]] = 4, -100
    return eqx.tree_at(lambda decoder: decoder.transformer.layers[0].mlp.router.biases, made, biases)


def mlp_half(decoder, parallel):
    network = on_devices(PlaceholderModel(decoder), Context(output=None, parallel=parallel))
    return split_layer(network.blocks[0])[1]


@pytest.fixture(params=["data", "tensor", "fsdp", "one device"])
def placed(request, decoder, monkeypatch):
    """The MLP's half of the layer, and a function that puts a batch beside it."""
    is_alone = request.param == "one device"
    if is_alone:
        one = jax.devices()[:1]
        monkeypatch.setattr(jax, "devices", lambda *_: one)
    parallel = "data" if is_alone else request.param
    sharding = device_sharding(parallel)
    # A child with one device runs outside any mesh.
    with jax.set_mesh(None if is_alone else sharding.mesh):
        yield mlp_half(decoder, parallel), lambda array: put_batch(sharding, array, len(array))


def block_output(block, hidden):
    return block(Activations(hidden, {}), None).hidden


def stock_output(layer, hidden):
    config = forward_config().transformer_forward_pass_config
    return layer(hidden, None, forward_pass_config=config, keychain=keychain(layer.sharding_config)).outputs


@partial(jax.jit, static_argnums=0)
def with_gradients(function, module, hidden, gradient):
    output, pull_back = jax.vjp(function, module, hidden)
    of_module, of_hidden = pull_back(gradient)
    return output, of_hidden, [matrix.weights for matrix in linear_layers(of_module).values()]


@pytest.fixture(scope="module")
def stock(decoder):
    """lalamo's output and gradients."""
    with jax.set_mesh(device_sharding("replicated").mesh):
        return to_host(with_gradients(stock_output, mlp_half(decoder, "replicated").module, HIDDEN, GRADIENT))


def dense_taps(decoder, hidden):
    """Each matrix's inputs and output gradients as (experts, rows, tokens, channels), and zero where not counted."""
    layer = decoder.transformer.layers[0]
    mlp, config = layer.mlp.experts, layer.mlp.experts.config

    def output(nudges):
        x = hidden / jnp.sqrt((hidden**2).mean(-1, keepdims=True) + 1e-5) * layer.pre_mlp_norm.scales
        logits = x @ layer.mlp.router.weights.weights.T + layer.mlp.router.biases
        chosen = logits >= jnp.sort(logits)[..., -ACTIVE, None]
        shares = jax.nn.softmax(jnp.where(chosen, logits, -jnp.inf))

        def project(linear, vectors, nudge):
            return jnp.einsum("eoi,ebti->ebto", linear.weights.weights, vectors) + linear.biases[:, None, None] + nudge

        x = jnp.broadcast_to(x, (EXPERTS, *x.shape))
        up, gate = jnp.split(project(mlp.up_projection, x, nudges[0]), 2, -1)
        inner = jnp.clip(up, *config.up_clipping) * config.activation(jnp.clip(gate, *config.gate_clipping))
        result = jnp.einsum("bte,ebto->bto", shares, project(mlp.down_projection, inner, nudges[1]))
        return (result * GRADIENT).sum(), ((x, inner), jnp.moveaxis(chosen, -1, 0) & COUNTED)

    zeros = [np.zeros((EXPERTS, ROWS, TOKENS, size), np.float32) for size in (128, WIDTH)]
    with on_host():
        gradients, (inputs, chosen) = to_host(jax.jit(jax.grad(output, has_aux=True))(zeros))
    assert chosen[IDLE].sum() == 0 and chosen[CROWDED].sum() > 0.8 * COUNTED.sum()
    return {path: (x * chosen[..., None], g) for path, x, g in zip((UP, DOWN), inputs, gradients, strict=True)}


@pytest.fixture(scope="module")
def dense(decoder):
    return dense_taps(decoder, HIDDEN)


def products(left, right):
    return np.einsum("ebti,ebtj->eij", left, right, optimize=True)


def in_blocks(matrices, blocks):
    """The entries that a block-diagonal factor keeps, as (experts, blocks, size, size)."""
    rows = split_outputs(np.arange(matrices.shape[-1]), blocks)
    return matrices[:, rows[:, :, None], rows[:, None, :]]


def assert_panels(panels, matrices):
    (panel,) = to_host(panels)
    assert_close(panel, matrices.reshape(panel.shape))


def test_outputs_and_gradients_are_lalamos(placed, stock):
    block, put = placed
    assert_close(to_host(with_gradients(block_output, block, put(HIDDEN), put(GRADIENT))), stock)


# With one row for each device most experts get no token, and only the loop over tiles runs.
@pytest.mark.parametrize("rows", [2, 96])
def test_a_decoding_step_is_lalamos(decoder, stock, rows):
    with jax.set_mesh((sharding := device_sharding("data")).mesh):
        hidden = put_batch(sharding, HIDDEN.reshape(-1, 1, WIDTH)[:rows], rows)
        output = to_host(run_block(mlp_half(decoder, "data"), Activations(hidden, {}), None).hidden)
    assert_close(output, stock[0].reshape(-1, 1, WIDTH)[:rows])


def sketcher(block, put):
    inputs, gradient = (Activations(put(HIDDEN), {}), None), Activations(put(GRADIENT), {})
    return lambda sums, kind: fisher.sketch_block(block, inputs, gradient, sums, put(LENGTHS), kind=kind)[1]


def test_the_balanced_sketch_has_each_experts_own_tokens(placed, dense):
    sums = sketcher(*placed)(fisher.empty_sums(placed[0], limits=OutputLimits(block=64)), Pass.BALANCED)

    def of_sequence(x, g, expert):
        routed = x.any(-1)
        return balanced_factors(x[expert, routed[expert]], g[expert, routed[expert]], (x[routed], g[routed]))

    for path, (x, g) in dense.items():
        each = [[of_sequence(x[:, row], g[:, row], expert) for row in range(ROWS)] for expert in range(EXPERTS)]
        inputs, outputs = (np.array([sum(row[side] for row in rows) for rows in each]) for side in (0, 1))
        assert_panels(sums[path].input, inputs)
        assert_panels(sums[path].output, in_blocks(outputs, g.shape[-1] // 64))


def test_sketch_b_has_each_experts_gradient_for_each_sequence(placed, dense):
    # The up projection's output factor is in two blocks.
    add, sums = sketcher(*placed), fisher.empty_sums(placed[0], limits=OutputLimits(block=64))
    sums = add(add(sums, Pass.GRADIENTS), Pass.GRADIENTS)
    for path, (x, g) in dense.items():
        each = g.mT @ x
        assert_panels(sums[path].input, 2 * products(each, each))
        assert_panels(sums[path].output, 2 * in_blocks(products(each.mT, each.mT), g.shape[-1] // 64))


@pytest.mark.parametrize("placed", ["tensor", "fsdp"], indirect=True)
def test_sketch_a_iterates_on_each_experts_own_tokens(placed, dense):
    add = sketcher(*placed)
    sums = add(fisher.empty_sums(placed[0], limits=OutputLimits(block=64)), Pass.INPUTS)
    for kind in (Pass.WEIGHTED_OUTPUTS, Pass.WEIGHTED_INPUTS):
        sums = add(fisher.begin_iteration(sums, kind=kind), kind)

    def unit(matrices):
        return matrices / np.maximum(np.linalg.norm(matrices, axis=(1, 2), keepdims=True), 1e-30)

    def step(vectors, others, metric):
        return products(vectors * (others @ metric[:, None] * others).sum(-1, keepdims=True), vectors)

    for path, (x, g) in dense.items():
        block_of = np.arange(g.shape[-1]) // 32 % (blocks := g.shape[-1] // 64)
        outputs = unit(step(g, x, unit(products(x, x))) * (block_of[:, None] == block_of))
        assert_panels(sums[path].output, in_blocks(outputs, blocks))
        assert_panels(sums[path].input, step(x, g, outputs))


def test_the_refit_counts_tokens_that_both_models_send_to_an_expert(placed, decoder, dense):
    (block, put), noisy = placed, HIDDEN + normal(3, *HIDDEN.shape) / 2
    teacher, student = (
        record_inputs(block, (Activations(put(hidden), {}), None), path=DOWN, with_output=False)
        for hidden in (HIDDEN, noisy)
    )
    moments = add_moments(empty_moments(block, path=DOWN, fits_hidden=False), teacher, student, put(LENGTHS))
    (target, _), (x, _) = dense[DOWN], dense_taps(decoder, noisy)[DOWN]
    both = target.any(-1) & x.any(-1)
    assert 0 < both.sum() < x.any(-1).sum()
    weighted = x * (both / np.maximum((target**2).mean(-1), 1e-30))[..., None]
    assert_panels(moments.inputs, products(weighted, x))
    assert_close(to_host(moments.errors), products(weighted, target - x))
    np.testing.assert_array_equal(to_host(moments.tokens), both.sum((1, 2)))


def test_a_token_uses_only_its_active_experts_parameters(decoder):
    per_expert = (WIDTH + 1) * 128 + (64 + 1) * WIDTH
    assert active_parameters(decoder) == PlaceholderModel(decoder).parameters - (EXPERTS - ACTIVE) * per_expert
