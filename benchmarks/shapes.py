"""Random models of real shapes, made cheaply."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parent.parent / "tests/support"))
import random_model

__all__ = ["deepened", "random_model"]


def deepened(model: Any, layers: int) -> Any:
    """A model of one layer with that layer repeated, which saves making a billion random numbers."""
    decoder, transformer = model.decoder, model.decoder.transformer
    config = replace(transformer.config, layer_configs=transformer.config.layer_configs * layers)
    transformer = replace(
        transformer, config=config, layers=transformer.layers * layers, rope_indices=transformer.rope_indices * layers
    )
    config = replace(decoder.config, transformer_config=config)
    return replace(model, decoder=replace(decoder, config=config, transformer=transformer))
