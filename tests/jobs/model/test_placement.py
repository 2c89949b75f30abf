from dataclasses import replace

import jax
import numpy as np
import pytest

from launcher.child.rehearsal import MeasuringRehearsal
from launcher.lane import Context
from launcher_jobs.model import placement
from launcher_jobs.model.layers import embedding_layers, linear_layers, stored_weights
from launcher_jobs.model.loading import load_model
from launcher_jobs.model.placement import device_bytes, on_devices
from launcher_jobs.runtime.compiled import rehearsing, size_bytes
from launcher_jobs.runtime.mesh import device_sharding, put_batch

LAYERS = 8


@pytest.fixture
def context(tmp_path):
    return Context(output=tmp_path)


@pytest.fixture(scope="module")
def deep(imported):
    """The tiny model with its two layers repeated."""
    model = load_model(imported)
    transformer, times = model.decoder.transformer, LAYERS // 2
    config = replace(transformer.config, layer_configs=transformer.config.layer_configs * times)
    transformer = replace(
        transformer, config=config, layers=transformer.layers * times, rope_indices=transformer.rope_indices * times
    )
    decoder_config = replace(model.decoder.config, transformer_config=config)
    return replace(model, decoder=replace(model.decoder, config=decoder_config, transformer=transformer))


@pytest.fixture
def sent(monkeypatch):
    """The parts that are sent to the devices."""
    parts, send = [], placement._send
    monkeypatch.setattr(placement, "_send", lambda part: parts.append(part) or send(part))
    return parts


def room_for(blocks, network):
    return size_bytes((network.embeddings, network.blocks[-1])) + blocks * size_bytes(network.blocks[0])


def test_a_streamed_model_computes_what_a_resident_one_does(deep, context):
    resident, streamed = on_devices(deep, context), on_devices(deep, context, budget_bytes=0)
    assert resident.is_resident and not streamed.is_resident
    tokens = put_batch(resident.sharding, np.arange(16, dtype=np.int32).reshape(2, 8), 2)
    np.testing.assert_array_equal(streamed.hidden_states(tokens), resident.hidden_states(tokens))
    for index in (5, -2, 0, 3, 3, 2):
        jax.tree.map(np.testing.assert_array_equal, streamed.blocks[index], resident.blocks[index])
    with pytest.raises(TypeError, match="one at a time"):
        streamed.blocks[:2]


@pytest.mark.parametrize("order", [range(LAYERS), range(LAYERS, -1, -1)], ids=["forwards", "backwards"])
def test_a_pass_sends_once_each_block_that_does_not_fit(deep, context, network, sent, order):
    blocks = on_devices(deep, context, budget_bytes=room_for(5, network)).blocks
    sent.clear()
    for index in order:
        blocks[index]
    # Three of the five places are the window. A backward pass ends by fetching the first block of the next forward one.
    assert len(set(map(id, sent))) == LAYERS - 2 and len(sent) <= LAYERS - 1


def test_the_default_budget_streams_only_a_model_that_would_not_fit(deep, context):
    size = device_bytes(deep, context)
    assert on_devices(deep, replace(context, memory_bytes=int(1.2 * size))).is_resident
    assert not on_devices(deep, replace(context, memory_bytes=size)).is_resident


def test_a_rehearsal_counts_the_window(deep, context, network):
    rehearsal = MeasuringRehearsal(context, lambda: jax.devices()[:1], lambda _: None, compiles=False, has_devices=True)
    with rehearsing(rehearsal):
        streamed = on_devices(deep, context, budget_bytes=room_for(5, network))
        for _ in streamed.blocks:
            pass
    assert rehearsal.peak_bytes == room_for(5, network)


@pytest.mark.parametrize("parallel", ["replicated", "tensor"])
@pytest.mark.parametrize("options", [{}, {"hadamard": True, "symmetric": True}], ids=["plain", "rotated"])
def test_the_devices_dequantize_as_lalamo_does(run_lane, imported, context, options, parallel):
    model = load_model(run_lane("quantize", model=imported, method="rtn", embedding_bits=8, **options)[0])
    with jax.set_mesh(device_sharding(parallel).mesh):
        network = on_devices(model, replace(context, parallel=parallel))
    found = [*linear_layers(network.blocks[0].module).values(), *embedding_layers(network.embeddings).values()]
    stored = [*linear_layers(model.decoder.transformer.layers[0]).values(), *embedding_layers(model.decoder).values()]
    dense = on_devices(load_model(imported), replace(context, parallel=parallel))
    assert jax.tree.map(jax.typeof, network.blocks[0]) == jax.tree.map(jax.typeof, dense.blocks[0])
    for ours, matrix in zip(found, stored, strict=True):
        np.testing.assert_allclose(ours.weights, stored_weights(matrix), atol=1e-6)
