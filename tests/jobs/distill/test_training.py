"""The loss, the master weights and the order of the data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from launcher.lane import Context
from launcher_jobs.distill.loss import top_k_kl
from launcher_jobs.distill.master_weights import FrozenMatrix, MasterMatrix, Rates, effective_weights, storable_scales
from launcher_jobs.distill.starts import stored_starts
from launcher_jobs.distill.trainer import Trainer, batch_samples
from launcher_jobs.distill.updates import Batch, loss_and_gradient
from launcher_jobs.formats import NumberFormat
from launcher_jobs.model.forward import Activations, log_probabilities
from launcher_jobs.model.generation import Targets
from launcher_jobs.model.loading import load_model
from launcher_jobs.quant.rotation import Signs


def test_the_top_k_loss_is_a_lower_bound_that_reaches_the_full_kl():
    teacher, student = (
        np.asarray(jax.nn.log_softmax(2 * jax.random.normal(jax.random.key(seed), (2, 5, 50)))) for seed in (0, 1)
    )

    def bound(k, student=student):
        ids = np.argsort(-teacher)[..., :k].astype(np.int32)
        top = np.take_along_axis(teacher, ids, -1)
        return np.asarray(top_k_kl(jnp.asarray(student), Targets(ids, top, np.maximum(0, 1 - np.exp(top).sum(-1)))))

    assert (bound(1) > 0).all() and (bound(1) <= bound(10) + 1e-6).all() and (bound(10) < bound(50)).all()
    np.testing.assert_allclose(bound(50), (np.exp(teacher) * (teacher - student)).sum(-1), atol=1e-4)
    np.testing.assert_allclose(bound(10, teacher), 0, atol=1e-5)


def test_every_sample_is_seen_once_an_epoch():
    order = np.concatenate([batch_samples(step, 4, 6, seed=0) for step in range(3)])
    assert sorted(order[:6]) == sorted(order[6:]) == list(range(6))
    assert order[:6].tolist() != order[6:].tolist()


def test_a_zero_point_is_pulled_only_by_weights_beyond_the_grid():
    frozen = FrozenMatrix(
        jnp.ones((1, 2)), jnp.zeros((1, 2), jnp.uint32), Signs(None, None), NumberFormat(group_size=2)
    )
    master = MasterMatrix(jnp.array([[[-8.2, 7.4], [3.0, 7.6]]]), jnp.zeros((1, 2)), jnp.full((1, 2), 8.0))
    assert effective_weights(master, frozen).tolist() == [[-8, 7, 3, 7]]
    assert jax.grad(lambda master: effective_weights(master, frozen).sum())(master).zero_points.tolist() == [[0, -1]]
    assert effective_weights(master._replace(zero_points=jnp.full((1, 2), 7.0)), frozen).tolist() == [[-7, 7, 3, 8]]


def random_batch(tokens):
    generator = np.random.default_rng(0)
    top = generator.integers(384, size=(2, tokens, 1), dtype=np.int32)
    targets = Targets(top, np.full(top.shape, np.log(0.5), np.float32), np.full((2, tokens), 0.5, np.float32))
    return Activations(generator.standard_normal((2, tokens, 64), np.float32), {}), Batch(
        top[..., 0], np.int32([tokens, 9]), targets
    )


def test_the_chunked_loss_is_the_plain_one_and_never_holds_all_the_logits(network):
    activations, batch = random_batch(2048)

    def plain(hidden):
        divergences = top_k_kl(log_probabilities(network.embeddings, hidden), batch.targets)
        return (divergences[0, :-1].sum() + divergences[1, :8].sum()) / 2055

    loss, gradient = loss_and_gradient(network.embeddings, activations, batch, 2055.0)
    expected, expected_gradient = jax.jit(jax.value_and_grad(plain))(activations.hidden)
    assert float(loss) == pytest.approx(float(expected), rel=1e-5)
    np.testing.assert_allclose(gradient.hidden, expected_gradient, atol=1e-8)
    memory = loss_and_gradient.jitted.lower(network.embeddings, activations, batch, 2055.0).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2 * 2048 * 384 * 4


def test_half_precision_logits_at_their_limit_give_finite_gradients(network):
    activations, batch = random_batch(16)
    table = np.asarray(network.embeddings.embedding.embedding.weights)
    hidden = jnp.asarray(activations.hidden * 6e4 / np.abs(activations.hidden @ table.T).max(), jnp.float16)
    loss, gradient = loss_and_gradient(network.embeddings, Activations(hidden, {}), batch, 23.0)
    assert 1e4 < loss < np.inf and np.isfinite(gradient.hidden).all() and np.asarray(gradient.hidden).any()


def test_masters_are_float32(quantized):
    model = load_model(quantized)
    starts = stored_starts(model.decoder)
    trainer = Trainer(model, starts, Context(output=quantized), Rates(1, 1, 1, 1), 4, 0)
    trainer.start(starts)
    assert {leaf.dtype for leaf in jax.tree.leaves([block.masters for block in trainer.state])} == {np.dtype("float32")}


def test_a_change_of_scale_below_the_stored_precision_survives_on_average():
    scales = np.full(100_000, 1.001, np.float32)
    dither = np.random.default_rng(0).integers(2**16, size=scales.shape, dtype=np.uint32)
    stored = np.asarray(storable_scales(scales, FrozenMatrix(scales, dither, Signs(None, None), NumberFormat())))
    assert set(stored.tolist()) == {1.0, 1 + 2**-7}
    assert stored.mean(dtype=np.float64) == pytest.approx(1.001, abs=5e-5)
