"""Rollouts, against lalamo's own forward pass over the finished rows."""

from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from lalamo.initializer import RandomInitializer
from lalamo.model_import.model_configs.huggingface import gemma4, qwen3_5
from lalamo.utils.sharding import ShardingConfig
from stock import stock_log_probs

from launcher.lane import Context
from launcher_jobs.model import attention, caches, decoding, forward
from launcher_jobs.model.generation import Prompt, Rollouts, Sampling, fitting_slots
from launcher_jobs.model.placement import device_bytes, on_devices

TOKENS = 100
SAMPLING = Sampling(top_k=8, temperature=1.0, seed=0)
# Of one token, of exactly one chunk and its last token, and of more than a chunk.
LENGTHS = [5, 1, 65, 70, 99, 30, 2]
PROMPTS = [Prompt(row, np.random.default_rng(row).integers(2, 384, length)) for row, length in enumerate(LENGTHS)]
STOP_IDS = tuple(range(0, 384, 24))


def answered(network, slots, prompts=PROMPTS, stop_ids=STOP_IDS):
    return list(Rollouts(network, slots, TOKENS, SAMPLING, stop_ids).answers(prompts))


def padded(answers):
    return np.array([answer.tokens + [0] * (TOKENS - len(answer.tokens)) for answer in answers], np.int32)


def assert_targets_match(answers, log_probs):
    for answer, expected in zip(answers, log_probs, strict=True):
        ids, found, _ = (np.concatenate(runs) for runs in zip(*answer.targets, strict=True))
        expected = expected[: len(answer.tokens) - 1]
        np.testing.assert_allclose(found, -np.sort(-expected)[:, : SAMPLING.top_k], atol=1e-3)
        np.testing.assert_allclose(found, np.take_along_axis(expected, ids, -1), atol=1e-3)


@pytest.fixture(scope="module")
def answers(network):
    return answered(network, 2)


def test_prompts_of_any_length_share_a_few_slots(answers, imported):
    assert_targets_match(answers, stock_log_probs(imported, padded(answers)))
    for answer, prompt in zip(answers, PROMPTS, strict=True):
        given, (*generated, last) = answer.tokens[: len(prompt.tokens)], answer.tokens[len(prompt.tokens) :]
        assert given == prompt.tokens.tolist() and not set(generated) & set(STOP_IDS)
        assert last in STOP_IDS or len(answer.tokens) == TOKENS


def test_a_finished_slot_goes_to_the_next_prompt(network):
    prompts = [Prompt(row, np.full(length, 2)) for row, length in enumerate([2, 99, 99, 99, 99])]
    with mock.patch.object(decoding.Slots, "decode", autospec=True, side_effect=decoding.Slots.decode) as decode:
        answered(network, 2, prompts, stop_ids=())
    # The four short answers take no longer than the long one beside them.
    assert decode.call_count == -(-98 // decoding.STEPS)


def test_the_batch_and_the_order_do_not_change_an_answer(network, answers):
    np.testing.assert_array_equal(padded(answered(network, 4, PROMPTS[::-1]))[::-1], padded(answers))


def test_a_streamed_model_gives_the_same_answers(model, answers, tmp_path):
    streamed = on_devices(model, Context(output=tmp_path), budget_bytes=0)
    assert not streamed.is_resident
    np.testing.assert_array_equal(padded(answered(streamed, 2, PROMPTS[2:5])), padded(answers[2:5]))


def test_tokens_are_drawn_with_the_teachers_probabilities(network):
    prompts = (Prompt(sample, np.full(99, 2)) for sample in range(400))
    drawn = answered(network, 4, prompts)
    ids, log_probs, _ = (array[-1] for array in drawn[0].targets[-1])
    expected = len(drawn) * np.exp(log_probs) / np.exp(log_probs).sum()
    counts = np.array([sum(answer.tokens[-1] == token for answer in drawn) for token in ids])
    # Chi-squared with 7 degrees of freedom exceeds this once in a thousand times.
    assert counts.sum() == len(drawn) and ((counts - expected) ** 2 / expected).sum() < 24.3


def test_the_slots_follow_the_memory(network, model, tmp_path):
    # Two layers, keys and values, 128 positions, 2 groups of 16 channels, in float32.
    slot, weights = 2 * 2 * 128 * 2 * 16 * 4, device_bytes(model, Context(output=tmp_path))
    memories = [weights, weights + 40 * slot, 2**40]
    assert [fitting_slots(network, TOKENS, memory) for memory in memories] == [1, 10, 256]


def test_cudnn_is_given_each_rows_own_length(network, answers):
    """XLA computes what cuDNN is asked for."""

    def through_xla(*arrays, **options):
        return jax.nn.dot_product_attention(*arrays, **options)

    fused = network._replace(blocks=[replace(block, fused_attention=True) for block in network.blocks])
    with (
        mock.patch.object(
            caches, "suits_cudnn", lambda mixer, tokens, _: attention.suits_cudnn(mixer, tokens, jnp.bfloat16)
        ),
        mock.patch.object(caches, "cudnn_attention", side_effect=through_xla) as cudnn,
    ):
        np.testing.assert_array_equal(padded(answered(fused, 2)), padded(answers))
    assert cudnn.called


SIZES = {
    "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8,
    "vocab_size": 384, "max_position_embeddings": 256, "rms_norm_eps": 1e-6, "attention_bias": False,
    "tie_word_embeddings": True,
}  # fmt: skip


def recurrent():
    return qwen3_5.HFQwen35Config(
        **SIZES, model_type="qwen3_5", num_hidden_layers=1, layer_types=["linear_attention"], linear_conv_kernel_dim=4,
        rope_parameters=qwen3_5.Qwen35RopeParameters(1e4, 0.5), linear_key_head_dim=8, linear_value_head_dim=4,
        linear_num_key_heads=2, linear_num_value_heads=4,
    ).to_decoder_config({})  # fmt: skip


def shared_with_sinks():
    """Sliding windows, sinks and capped scores, and keys and values that are reused within a stage and across two."""
    rope = gemma4.RopeParameters(1e4, "default")
    config = gemma4.HFGemma4TextConfig(
        **SIZES, model_type="gemma4_text", num_hidden_layers=3, layer_types=["sliding_attention"] * 3, sliding_window=8,
        num_global_key_value_heads=None, global_head_dim=8, rope_parameters=gemma4.Gemma4RopeParameters(rope, rope),
        final_logit_softcapping=30.0, hidden_activation="gelu_pytorch_tanh", num_kv_shared_layers=2,
        hidden_size_per_layer_input=8, vocab_size_per_layer_input=384, use_double_wide_mlp=False,
    ).to_decoder_config({})  # fmt: skip
    layers = tuple(
        replace(layer, mixer_config=replace(layer.mixer_config, has_sinks=True, logit_soft_cap=2.0))
        for layer in config.transformer_config.layer_configs
    )
    return replace(config, transformer_config=replace(config.transformer_config, layer_configs=layers))


@pytest.mark.filterwarnings("ignore:Pallas DeltaNet recurrence does not support")
@pytest.mark.parametrize("config", [recurrent, shared_with_sinks])
def test_other_layers_in_slots_that_are_used_again(config, monkeypatch):
    monkeypatch.setattr(decoding, "stage_size", lambda network: min(2, len(network.blocks) - 1))
    sharding = ShardingConfig.replicated(jax.devices()[:1])
    with jax.set_mesh(sharding.mesh):
        decoder = config().init(RandomInitializer(jnp.float32, sharding, key=jax.random.key(0)))
        # Sinks begin as zeros, which would hide a mix-up of the heads.
        decoder = jax.tree.map_with_path(
            lambda path, leaf: jnp.arange(4.0) if str(path[-1]) == ".sinks" else leaf, decoder
        )
        # With nine slots, prompts of different lengths are read together.
        answers = answered(forward.Network.of(decoder), 9, PROMPTS * 2)
        tokens, options = jnp.asarray(padded(answers)), {"forward_pass_config": forward.forward_config()}
        result = decoder(tokens, forward.positions_like(tokens), keychain=forward.keychain(sharding), **options)
        assert_targets_match(answers, np.asarray(jax.nn.log_softmax(result.logits)))
