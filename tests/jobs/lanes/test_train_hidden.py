"""Training with the loss on each layer's output."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from launcher.lane import Context, LaneError
from launcher_jobs.data.dataset import Dataset
from launcher_jobs.distill import updates
from launcher_jobs.distill.hidden_loss import HiddenLoss
from launcher_jobs.distill.loss import top_k_kl
from launcher_jobs.distill.master_weights import Rates
from launcher_jobs.distill.starts import stored_starts
from launcher_jobs.distill.trainer import Trainer
from launcher_jobs.model.forward import log_probabilities
from launcher_jobs.model.loading import load_model


def test_the_gradient_is_that_of_the_whole_loss_however_the_batch_is_split(quantized, network, dataset):
    student, data, rows, rates = load_model(quantized), Dataset(dataset), np.arange(4), Rates(0, 1e-3, 0, 1e-3)
    starts = stored_starts(student.decoder)
    trainer = Trainer(student, starts, Context(output=quantized), rates, 2, 0)
    trainer.start(starts)
    arrays = [
        updates.block_weights(state.masters, frozen)
        for state, frozen in zip(trainer.state, trainer._frozen, strict=True)
    ]
    tokens, targets = jnp.asarray(data.sequences(rows).tokens), data.targets(rows)

    def whole_loss(arrays):
        ours = trainer.network._replace(blocks=list(map(updates.with_arrays, trainer.network.blocks, arrays)))
        (_, *outputs, final), (_, *wanted, _) = (
            [state.hidden for state, _ in each.block_inputs(tokens)] for each in (ours, network)
        )
        kl = top_k_kl(log_probabilities(ours.embeddings, final), targets)[:, :-1].mean()
        errors = jnp.stack(
            [(((a - b) ** 2).sum(-1) / (b**2).sum(-1))[:, :-1].sum() for a, b in zip(outputs, wanted, strict=True)]
        )
        return kl + 3 * (errors * jax.lax.stop_gradient(kl / errors)).mean()

    expected = jax.jit(jax.grad(whole_loss))(arrays)
    with mock.patch.object(updates, "update_block", wraps=updates.update_block) as updating:
        trainer.update(data, rows, rates, HiddenLoss(network, 3))
    actual = [call.args[2] for call in reversed(updating.call_args_list)]
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max())


def test_it_trains_with_no_refit_and_alike_on_devices_that_share_the_work(run_lane, imported, quantized, dataset):
    settings = {"model": quantized, "data": dataset, "steps": 8, "validations": 1}
    hidden = {"original": imported, "refit_samples": 0, "hidden_weight": 3}
    _, metrics = run_lane("qad.train", **settings, **hidden)
    assert "refit_kl" not in metrics and metrics["validation_kl"] < metrics["start_kl"]
    assert metrics["validation_kl"] != run_lane("qad.train", **settings)[1]["validation_kl"]
    assert run_lane("qad.train", {"parallel": "fsdp"}, **settings, **hidden)[1] == pytest.approx(metrics, rel=1e-3)


@pytest.mark.parametrize(
    ("given", "key"),
    [
        ({"hidden_weight": 3, "original": None}, "hidden_weight"),
        ({"refit_samples": 0}, "original"),
        ({"refit_samples": 0, "hidden_weight": 3, "steps": 0}, "steps"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(run_lane, imported, quantized, dataset, given, key):
    with pytest.raises(LaneError) as raised:
        run_lane("qad.train", **{"model": quantized, "data": dataset, "original": imported} | given)
    assert raised.value.key == key
