"""lalamo's own forward pass, and other things that the lanes' tests check against."""

import json
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from lalamo import LanguageModel
from lalamo.modules import DecoderForwardPassConfig, Keychain
from safetensors.numpy import load_file

from launcher_jobs.runtime.mesh import on_host


@jax.jit
def log_probs_of(decoder, tokens):
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    keychain = Keychain.init(0, sharding_config=decoder.sharding_config)
    config = DecoderForwardPassConfig.for_training()
    return jax.nn.log_softmax(decoder(tokens, positions, forward_pass_config=config, keychain=keychain).logits)


def stock_log_probs(output, tokens):
    """Of the token after each but the last."""
    with on_host() as host:
        return np.asarray(log_probs_of(LanguageModel.load(output / "model", host).decoder, jnp.asarray(tokens)))[:, :-1]


def stock_kl(original, output, tokens):
    expected, actual = stock_log_probs(original, tokens), stock_log_probs(output, tokens)
    return (np.exp(expected) * (expected - actual)).sum(-1).mean()


def weights(output):
    return (output / "model/model.safetensors").read_bytes()


def arrays(output):
    return load_file(output / "model/model.safetensors")


def write_records(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def interrupted_at(count, label):
    """A progress callback that ends the task as a kill would."""

    def progress(shown, done, total):
        if shown == label and done >= count:
            raise SystemExit

    return progress


def assert_close(actual, expected):
    def close(left, right):
        np.testing.assert_allclose(left, right, atol=1e-4 * np.abs(np.asarray(right)).max())

    # A stored sketch is a mapping, but not a tree.
    jax.tree.map(close, *(dict(each) if isinstance(each, Mapping) else each for each in (actual, expected)))
