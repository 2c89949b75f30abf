"""Imported models against transformers' own logits, in float32."""

import json
import shutil
import subprocess

import environments
import jax
import jax.numpy as jnp
import numpy as np
import oracle_models
import pytest
from lalamo import LanguageModel
from lalamo.modules import DecoderForwardPassConfig, Keychain
from oracle_models import MODELS, TOKENS

from launcher_jobs.inputs.families import FAMILIES
from launcher_jobs.model.forward import Network, log_probabilities
from launcher_jobs.runtime.mesh import on_host


@pytest.fixture(scope="module")
def saved_by_transformers(tmp_path_factory):
    root = tmp_path_factory.mktemp("oracle")
    subprocess.run([environments.transformers(), oracle_models.__file__, root], check=True)
    return root


@jax.jit
def lalamos_logits(decoder, tokens):
    positions, keychain = jnp.arange(tokens.shape[1])[None], Keychain.init(0, sharding_config=decoder.sharding_config)
    return decoder(
        tokens, positions, forward_pass_config=DecoderForwardPassConfig.for_training(), keychain=keychain
    ).logits


def test_every_accepted_architecture_is_compared():
    assert {model_type for model_type, _, _ in MODELS} == set(FAMILIES)


@pytest.mark.filterwarnings("ignore:Pallas DeltaNet recurrence does not support")
@pytest.mark.parametrize("number", range(len(MODELS)), ids=[f"{name}: {variant}" for name, variant, _ in MODELS])
def test_the_logits_are_those_of_transformers(saved_by_transformers, run_lane, tiny_folder, number):
    folder = saved_by_transformers / str(number)
    for path in tiny_folder.glob("tokenizer*"):
        shutil.copy(path, folder)
    # Or transformers would take the architecture's own class, which is not this tokenizer's.
    settings = json.loads((path := folder / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(settings | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    expected = np.array(json.loads((folder / "logits.txt").read_text()), np.float32)
    assert expected.std() > 0.1
    output, _ = run_lane("model.import", model=folder)
    with on_host() as host:
        decoder, tokens = LanguageModel.load(output / "model", host).decoder, jnp.array(TOKENS)
        np.testing.assert_allclose(lalamos_logits(decoder, tokens), expected, atol=1e-4)
        network = Network.of(decoder)
        ours = jax.jit(log_probabilities)(network.embeddings, network.hidden_states(tokens))
        np.testing.assert_allclose(ours, jax.nn.log_softmax(expected), atol=1e-4)
