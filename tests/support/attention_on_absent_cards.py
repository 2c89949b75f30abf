"""Compiles stock lalamo's bfloat16 decoder with each kind of attention, and prints XLA's verdicts as JSON."""

import json
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import lalamo  # noqa: F401 (it has to come before jax)

# isort: split
import jax
import jax.numpy as jnp
from lalamo.modules import DecoderForwardPassConfig, ForwardPassMode
from lalamo.modules.token_mixer import AttentionImplementation
from lalamo.utils.sharding import ShardingConfig

from launcher.child.absent_card import absent_devices
from launcher.hardware.catalog import find_cards
from launcher_jobs.model.forward import keychain
from launcher_jobs.model.loading import abstract_decoder, placeholder_model

# lalamo uses its kernel only where there is this much to do.
ROWS = 32


def verdict(config, card, attention, tokens):
    sharding = ShardingConfig.replicated(absent_devices(find_cards(card)[0].device, 1, 13))
    forward = DecoderForwardPassConfig.for_inference(
        ForwardPassMode.SINGLE_TOKEN if tokens == 1 else ForwardPassMode.MULTI_TOKEN
    )
    layers = forward.transformer_forward_pass_config
    mixers = replace(layers.mixer_forward_pass_config, attention_implementation=AttentionImplementation(attention))
    forward = replace(forward, transformer_forward_pass_config=replace(layers, mixer_forward_pass_config=mixers))

    def logits(decoder, ids):
        state = decoder.init_static_state(ROWS, 1024, jnp.bfloat16)
        return decoder(ids, ids, state=state, forward_pass_config=forward, keychain=keychain(sharding)).logits

    ids = jax.ShapeDtypeStruct((ROWS, tokens), jnp.int32, sharding=sharding.make_sharding((None, None)))
    try:
        with jax.set_mesh(sharding.mesh), warnings.catch_warnings(action="ignore"):
            text = jax.jit(logits).lower(abstract_decoder(config, sharding), ids).compile().as_text()
    except Exception as error:
        frame = error.__traceback__
        while frame.tb_next:
            frame = frame.tb_next
        return f"{type(error).__name__} in {Path(frame.tb_frame.f_code.co_filename).name}: {str(error)[:200]}"
    return "kernel" if "mosaic_gpu" in text else "compiles"


if __name__ == "__main__":
    config = placeholder_model(Path(sys.argv[1])).decoder.config
    print(json.dumps({case: verdict(config, *case.split()[:2], int(case.split()[2])) for case in sys.argv[2:]}))
