"""YAQA, the refit and training on another engine's grids, judged by the file that the engine would get."""

import gguf
import numpy as np
import pytest
from families import write_family

from launcher_jobs.lanes.quantize.settings import LayerOverride
from launcher_jobs.model.layers import linear_layers, stored_weights
from launcher_jobs.model.loading import load_model


@pytest.fixture(scope="module")
def original(run_lane, tmp_path_factory):
    return run_lane("model.import", model=write_family(tmp_path_factory.mktemp("targets") / "qwen2", "qwen2"))[0]


def test_k_types_stay_on_their_grid_and_gain_at_each_stage(run_lane, original, texts):
    text = {"data": texts / "train.txt", "samples": 48, "tokens": 32, "batch_size": 16}
    types = {"target": "gguf", "type": "q3_k", "layers": (LayerOverride(match="*.mlp.*", type="q2_k"),)}
    nearest, _ = run_lane("quantize", model=original, **types)
    # Only the two square matrices get an output factor, so the others are rounded with LDLQ.
    rounded, _ = run_lane("yaqa.quantize", model=original, **text, **types, widest_output=256, keep_sketch=True)
    dataset, _ = run_lane("qad.dataset", model=original, **text)
    refit = {"original": original, "sketch": rounded}
    trained, metrics = run_lane("qad.train", model=rounded, data=dataset, **refit, steps=12, norm_learning_rate=0.001)
    assert metrics["best_step"] > 0 and metrics["refit_kl"] < metrics["start_kl"]

    scores = [
        run_lane("eval", model=each, original=original, data=texts / "test.txt", tokens=32)[1]["kl"]
        for each in (nearest, rounded, trained)
    ]
    assert 0.5 * scores[0] > scores[1] > scores[2]
    for model in (rounded, trained):
        tensors = {
            tensor.name: tensor for tensor in gguf.GGUFReader(run_lane("export", model=model)[0] / "model.gguf").tensors
        }
        matrices = linear_layers(load_model(model).decoder).values()
        for matrix, name in zip(matrices, ("attn_v", "attn_output", "ffn_gate", "ffn_down"), strict=True):
            tensor = tensors[f"blk.0.{name}.weight"]
            assert tensor.tensor_type.name == ("Q3_K" if "attn" in name else "Q2_K")
            values = gguf.dequantize(tensor.data, tensor.tensor_type)
            np.testing.assert_allclose(values, stored_weights(matrix)[-len(values) :], rtol=0, atol=2e-7)
