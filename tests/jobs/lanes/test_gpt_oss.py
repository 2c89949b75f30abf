"""A mixture of experts, from a Hugging Face folder to its scores. test_experts.py checks the routing itself."""

import jax
import numpy as np
import pytest
from random_model import TINY, write_large_model
from stock import stock_kl, weights

from launcher_jobs.model.loading import load_model


@pytest.fixture(autouse=True)
def one_device(monkeypatch):
    """Each device costs another compilation, and test_layouts.py splits experts over two."""
    one = jax.devices()[:1]
    monkeypatch.setattr(jax, "local_devices", lambda **_: one)
    monkeypatch.setattr(jax, "devices", lambda *_: one)
    with jax.set_mesh(None):
        yield


def test_both_ways_give_one_model_which_beats_nearest(run_lane, texts, tmp_path):
    folder = write_large_model(tmp_path / "source", **TINY | {"mlp": 64, "layers": 1, "experts": 8, "active": 2})
    original, _ = run_lane("model.import", model=folder)
    sizes = {"data": texts / "train.txt", "samples": 64, "tokens": 32}
    at_once, _ = run_lane("yaqa.quantize", model=original, **sizes)
    sketch, _ = run_lane("yaqa.calibrate", model=original, **sizes)
    assert weights(run_lane("quantize", model=original, sketch=sketch)[0]) == weights(at_once)

    nearest, _ = run_lane("quantize", model=original)
    scoring = {"original": folder, "data": texts / "test.txt", "samples": 8, "tokens": 32}
    nearest_kl, kl = (run_lane("eval", model=each, **scoring)[1]["kl"] for each in (nearest, at_once))
    tokens = load_model(original).token_codec.encode_text((texts / "test.txt").read_text())[:256]
    assert kl == pytest.approx(stock_kl(original, at_once, np.reshape(tokens, (8, 32))), rel=2e-3)
    assert kl < 0.8 * nearest_kl
