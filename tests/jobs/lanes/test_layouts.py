"""Every lane on other architectures than Llama's, against lalamo's own forward pass."""

import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from lalamo.initializer import RandomInitializer
from lalamo.model_import.model_configs.huggingface import gemma3, gemma4, qwen3, qwen3_5
from stock import assert_close, stock_kl, stock_log_probs

from launcher.child.rehearsal import MeasuringRehearsal
from launcher.lane import Context, LaneError
from launcher.plugins import load_lane
from launcher_jobs.data.dataset import Dataset
from launcher_jobs.lanes.quantize.settings import LayerOverride
from launcher_jobs.lanes.quantize.uzu import needed_dtype
from launcher_jobs.model.loading import load_model
from launcher_jobs.model.shapes import other_dtypes
from launcher_jobs.runtime.mesh import on_host
from launcher_jobs.sketch.store import load_sketch
from launcher_jobs.sketch.symmetric import trace

COMMON = {
    "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
    "head_dim": 16, "vocab_size": 384, "max_position_embeddings": 256, "rms_norm_eps": 1e-6, "attention_bias": False,
}  # fmt: skip
QWEN3_5 = {
    "tie_word_embeddings": True, "rope_parameters": qwen3_5.Qwen35RopeParameters(1e4, 0.5), "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 8, "linear_value_head_dim": 4, "linear_num_key_heads": 4, "linear_num_value_heads": 16,
}  # fmt: skip
ROPE = gemma4.RopeParameters(1e4, "default")
LAYOUTS = {
    "qwen3": (qwen3.HFQwen3Config, {
        "model_type": "qwen3", "eos_token_id": 1, "torch_dtype": "bfloat16", "hidden_act": "silu", "max_window_layers": 2,
        "rope_theta": 1e4, "sliding_window": None, "use_sliding_window": False, "tie_word_embeddings": False,
    }),
    "gemma3": (gemma3.HFGemma3TextConfig, {
        "model_type": "gemma3_text", "sliding_window": 8, "sliding_window_pattern": 2, "query_pre_attn_scalar": 16,
    }),
    # With per-layer embeddings, and a layer that uses another's keys and values.
    "gemma4": (gemma4.HFGemma4TextConfig, {
        "model_type": "gemma4_text", "sliding_window": 8, "num_global_key_value_heads": None, "global_head_dim": 16,
        "rope_parameters": gemma4.Gemma4RopeParameters(ROPE, ROPE), "final_logit_softcapping": 30.0,
        "layer_types": ["sliding_attention"] * 2, "hidden_activation": "gelu_pytorch_tanh", "num_kv_shared_layers": 1,
        "hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": 384, "use_double_wide_mlp": False,
        "tie_word_embeddings": True,
    }),
    "qwen3.5": (qwen3_5.HFQwen35Config, {
        **QWEN3_5, "model_type": "qwen3_5", "layer_types": ["linear_attention", "full_attention"],
    }),
    "experts": (qwen3_5.HFQwen35Config, {
        **QWEN3_5, "model_type": "qwen3_5_moe", "layer_types": ["full_attention"] * 2, "num_experts": 3,
        "num_experts_per_tok": 2, "moe_intermediate_size": 128,
    }),
}  # fmt: skip


@pytest.fixture(autouse=True)
def few_devices(layout, monkeypatch):
    """Each device costs another compilation, and other tests cover meshes."""
    one = jax.devices()[:1]
    monkeypatch.setattr(jax, "local_devices", lambda **_: one)
    if layout != "experts":
        monkeypatch.setattr(jax, "devices", lambda *_: one)
    with jax.set_mesh(None):
        yield


@pytest.mark.filterwarnings("ignore:Pallas DeltaNet recurrence does not support")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_lane(run_lane, model, texts, tmp_path, layout):
    reader, keys = LAYOUTS[layout]
    config = reader(**COMMON, **keys).to_decoder_config({})
    with on_host() as host:
        decoder = config.init(RandomInitializer(jnp.bfloat16, host, key=jax.random.key(0)))
        replace(model, config=replace(model.config, decoder_config=config), decoder=decoder).save(tmp_path / "made")
    original, _ = run_lane("model.import", model=tmp_path / "made")
    # Four experts, the shared one included, are split over the two devices.
    context = {"parallel": "tensor" if layout == "experts" else "replicated"}
    sizes = {"data": texts / "train.txt", "samples": 40, "tokens": 32}
    sketch, _ = run_lane("yaqa.calibrate", context, model=original, **sizes)
    assert all((trace(factors.input) > 0).all() for factors in load_sketch(sketch / "sketch").values())
    # Rounding sees only matrices, and each shape is another compilation. The experts' factors have an axis more.
    rounding = {} if layout == "experts" else {"method": "ldlq", "batch_size": 1}
    nearest, _ = run_lane("quantize", model=original)
    unrounded = {"layers": (LayerOverride(match="*", bits=16),), "keep_sketch": True}
    layerwise, _ = run_lane("yaqa.quantize", context, model=original, **sizes, **unrounded)
    assert_close(load_sketch(layerwise / "sketch"), load_sketch(sketch / "sketch"))
    quantized, stored = run_lane("quantize", model=original, sketch=sketch, embedding_bits=8, **rounding)
    dataset, _ = run_lane("qad.dataset", context, model=original, **sizes, batch_size=4)
    trained, metrics = run_lane("qad.train", context, model=nearest, data=dataset, steps=12, scale_learning_rate=0.002)
    assert metrics["validation_kl"] < metrics["start_kl"]
    refit = {"original": original, "sketch": sketch if layout == "experts" else None}
    metrics = run_lane("qad.train", context, model=quantized, data=dataset, steps=0, **refit)[1]
    assert metrics["refit_kl"] < metrics["start_kl"]

    tokens = np.reshape(model.token_codec.encode_text((texts / "test.txt").read_text())[:256], (8, 32))
    scores = [
        run_lane("eval", context, model=each, original=original, data=texts / "test.txt", samples=8, tokens=32)[1]["kl"]
        for each in (nearest, quantized, trained)
    ]
    assert scores[0] > max(scores[1:])
    assert scores[1:] == pytest.approx([stock_kl(original, each, tokens) for each in (quantized, trained)], rel=2e-3)

    (tmp_path / "prompts.jsonl").write_text('{"prompt": "the old river"}')
    written = {"data": tmp_path / "prompts.jsonl", "samples": 8, "tokens": 32, "top_k": 4}
    answers = Dataset(run_lane("qad.dataset", context, model=original, **written)[0])
    rows, targets = answers.sequences(range(8)), answers.targets(range(8))
    expected = np.take_along_axis(stock_log_probs(original, rows.tokens), targets.top_ids[:, :-1], -1)
    counted = np.arange(31) < rows.lengths[:, None] - 1
    np.testing.assert_allclose(targets.top_log_probs[:, :-1][counted], expected[counted], atol=1e-3)

    # From finished outputs, where test_check.py starts from steps that have yet to run.
    for name, given in {
        "yaqa.calibrate": {"model": original, **sizes},
        "quantize": {"model": original, "sketch": sketch, "embedding_bits": 8, **rounding},
        "yaqa.quantize": {"model": original, **sizes},
        "qad.dataset": {"model": original, **written},
        "qad.train": {"model": quantized, "data": dataset, **refit},
        "eval": {"model": trained, "original": original, "samples": 8, "tokens": 32},
    }.items():
        lane = load_lane(name)
        rehearsal = MeasuringRehearsal(
            Context(output=tmp_path, **context), jax.devices, lambda _: None, compiles=False, has_devices=False
        )
        lane.rehearse(lane.prepare(lane.settings(**given)), rehearsal)
        assert rehearsal.peak_bytes > (original / "model/model.safetensors").stat().st_size / 4 and rehearsal.flops

    # These models' heads are too small for uzu. lalamo stores each of their arrays in the dtype that uzu wants.
    dtypes = other_dtypes(load_model(quantized).decoder)
    assert stored["uzu"] == "no" and dtypes == {name: needed_dtype(name) for name in dtypes}
    if layout == "experts":
        names = json.loads((quantized / "layers.json").read_text())
        assert "layers.1.mlp.experts.up_projection" in names and not any("router" in name for name in names)
        with pytest.raises(LaneError, match="quantized experts"):
            run_lane("quantize", model=original, for_uzu=True)
